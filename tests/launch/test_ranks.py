"""Scripts that start their own ranks, and jobs on two nodes."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from advisor.gather.evidence import gather_evidence
from advisor.gather.probing import Prober
from advisor.launch import link
from advisor.launch.follower import Follower
from advisor.launch.launcher import Launcher, free_port
from advisor.launch.leader import Leader
from advisor.launch.nodes import Followers, Joined, meet
from advisor.model.base import AdvisorError
from advisor.model.job import Job, Nodes
from advisor.testing import write
from advisor.trials.search.bench import Bench
from harness import advisor, snapshot

pytestmark = pytest.mark.slow

TRAINING = """
import argparse, os, sys
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

def train(rank, args):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1), find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(3):
        for step in range(args.steps):
            optimizer.zero_grad()
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
            if rank == 1 and step == 5:
                exec(args.mishap)
        torch.save(model.state_dict(), f"rank{rank}.pt")

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--mishap", default="")
    args = parser.parse_args()
"""
PROCESSES = """
    ranks = [mp.Process(target=train, args=(rank, args)) for rank in range(2)]
    [each.start() for each in ranks], [each.join() for each in ranks]
"""
BY_TORCHRUN = TRAINING + "    train(int(os.environ['RANK']), args)\n"
MISHAPS = {"raise KeyError('lost')": "KeyError: 'lost'", "os.kill(os.getpid(), 9)": "died|SIGKILL|closed|reset"}


@pytest.fixture
def starting():
    """A script with a fixed port, which is taken as if the user's own job were running."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        meeting = f"    os.environ.update(MASTER_ADDR='127.0.0.1', MASTER_PORT='{taken.getsockname()[1]}')\n"
        yield TRAINING + meeting


def test_forked_ranks_are_probed_gated_and_timed_side_by_side(lab, starting):
    probe = lab.probe(starting + PROCESSES, arguments=["--steps", "30"])
    assert (probe.evidence.job.ranks, probe.evidence.settings.world_size, probe.summary.steps_per_epoch) == (2, 2, 30)
    assert [option.given for option in probe.evidence.survey.options] == ["30", None]
    fix = probe.fix("ddp-options")
    assert probe.gate(fix).passed
    comparison = probe.bench().comparison([], [fix])
    comparison.alternate = True
    comparison.add_pair()
    assert comparison.logs


@pytest.mark.thorough
def test_ranks_in_fresh_interpreters_are_followed(lab, starting):
    script = starting + "    mp.spawn(train, (args,), nprocs=2)\n"
    before = snapshot(write(lab.folder, script))
    lab.launcher.deadline = None
    lab.launcher.start_forking()
    prober = Prober(lab.launcher, Job("train.py", (), lab.folder, lab.folder), lambda _: None)
    _, plan = prober.scout()
    assert (prober.job.rank_function, prober.job.ranks, plan.steps_per_epoch, plan.epochs) == ("train", 2, 40, 3)
    assert snapshot(lab.folder) == before


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_dead_rank_ends_the_run(lab, starting, mishap):
    with pytest.raises(AdvisorError, match=MISHAPS[mishap]):
        lab.probe(starting + PROCESSES, arguments=["--mishap", mishap])


def test_a_lone_child_that_trains_without_a_process_group_is_followed(lab):
    script = """
        import multiprocessing, torch

        class Trainer(multiprocessing.Process):
            def run(self):
                model = torch.nn.Linear(2, 1)
                for step in range(12):
                    model(torch.ones(2)).backward()

        trainer = Trainer()
        trainer.start()
    """
    probe = lab.probe(script)
    assert (probe.evidence.job.rank_function, probe.evidence.plan.job_steps) == ("Trainer", 12)


def test_a_parent_that_is_a_rank_itself_is_refused_with_the_way_on(lab, starting):
    with pytest.raises(AdvisorError, match="has 2 ranks, but 1 of"):
        lab.probe(starting + "    mp.Process(target=train, args=(1, args)).start()\n    train(0, args)\n")


@pytest.mark.thorough
def test_two_nodes_give_one_report(tmp_path):
    folders = [write(tmp_path / name, BY_TORCHRUN) for name in ("first", "second")]
    before = snapshot(folders[1])
    options = ["--budget", 0, "--nnodes=2", "--master_addr", "127.0.0.1", "--master-port", free_port()]

    def node(rank):
        return advisor("check", *options, "--node_rank", rank, "--fail-on", "any", "train.py", cwd=folders[rank])

    with ThreadPoolExecutor() as pool:
        leader, follower = pool.map(node, range(2))
    assert (leader.returncode, follower.returncode) == (3, 0), leader.stderr + follower.stderr
    report = json.loads(next(folders[0].glob(".advisor/*/report.json")).read_text())
    assert "ddp-options" in [finding["rule"] for finding in report["findings"]]
    assert [each["rank"] for each in report["profile"]["trace"]["ranks"]] == [0, 1]
    assert snapshot(folders[1]) == before


@contextlib.contextmanager
def two_nodes(folders, arguments=()):
    """Node 0's launcher and job, with node 1 served by a thread."""
    port = free_port()
    jobs = [Job("train.py", tuple(arguments), folder, folder) for folder in folders]

    def join(rank):
        return meet(Nodes(2, rank, "127.0.0.1", port), jobs[rank], 60, lambda _: None)

    def follow():
        with Launcher(None, 120) as launcher:
            Follower(join(1), launcher, jobs[1]).serve()

    with ThreadPoolExecutor() as pool:
        following = pool.submit(follow)
        with join(0) as followers, Leader(followers, None, 120) as leader:
            yield leader, Job("train.py", tuple(arguments), folders[0], folders[0], ranks=2)
        following.result()


@pytest.mark.thorough
def test_both_nodes_run_the_patch_and_pause_together(tmp_path):
    # Rank 1 sends its own setting to rank 0, which fails if only one of them was patched.
    agreeing = "flag = torch.tensor(int(model.find_unused_parameters)); dist.all_reduce(flag); assert flag != 1\n    "
    script = BY_TORCHRUN.replace("optimizer = ", agreeing + "optimizer = ")
    folders = [write(tmp_path / name, script, notes_py=name) for name in ("first", "second")]
    with two_nodes(folders) as (leader, job):
        evidence, _ = gather_evidence(Prober(leader, job, lambda _: None), tmp_path / "trace")
        patched = job.patched({"train.py": script.replace("parameters=True", "parameters=False").encode()}, {})
        comparison = Bench(leader, evidence.live).comparison([], [])
        comparison.after, comparison.alternate = replace(comparison.after, job=patched), True
        comparison.add_pair()
        assert comparison.logs

        leader.require_same_files(evidence.project.digests())
        with pytest.raises(AdvisorError, match=r"Node 1: Its notes\.py is not the same"):
            leader.require_same_files({"notes.py": "0" * 64})
        for mishap, said in MISHAPS.items():
            with pytest.raises(AdvisorError, match=said):
                Prober(leader, job.patched({}, {"--mishap": mishap}), lambda _: None).scout()


def test_nodes_with_different_scripts_are_both_told(tmp_path):
    port = free_port()

    def node(name):
        options = ["--nnodes", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}"]
        return advisor("check", *options, "train.py", cwd=write(tmp_path / name, f"print({name!r})"))

    with ThreadPoolExecutor() as pool:
        for done in pool.map(node, "ab"):
            assert done.returncode == 1 and "Node 1 has another script than node 0" in done.stderr


@pytest.mark.parametrize("victim", [0, 1])
def test_a_dead_node_ends_the_other(tmp_path, victim):
    write(tmp_path, "import time; time.sleep(600)")
    options = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "train.py"]
    commands = [[sys.executable, "-m", "advisor", "check", f"--node-rank={rank}", *options] for rank in range(2)]
    nodes = [subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) for command in commands]
    try:
        next(line for line in nodes[0].stderr if "Running the script" in line)
        nodes[victim].kill()
        assert f"Node {victim} is gone" in nodes[1 - victim].communicate(timeout=120)[1]
        assert nodes[1 - victim].returncode == 1
    finally:
        for node in nodes:
            node.kill()
            node.communicate()


def test_a_node_that_falls_silent_is_given_up(monkeypatch):
    monkeypatch.setattr(link, "SILENCE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        node = link.Link(socket.create_connection(frozen.getsockname()), "Node 1", "", "leader")
        with Followers(None, {1: node}), pytest.raises(link.NodeLost, match="Node 1 has been silent"):
            node.receive()


def test_only_a_node_with_the_secret_can_join(tmp_path):
    options = ["--budget", 0, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = BY_TORCHRUN + "    assert 'ADVISOR_SECRET' not in os.environ\n"

    def node(rank, secret, *own):
        folder, env = write(tmp_path / f"{rank}{secret}", script), os.environ | {"ADVISOR_SECRET": secret}
        return advisor("check", *options, "--node-rank", rank, *own, "train.py", cwd=folder, env=env)

    with ThreadPoolExecutor() as pool:
        leader = pool.submit(node, 0, "right")
        wrong, without = node(1, "wrong"), node(1, "")
        assert wrong.returncode == without.returncode == 1 and "Is ADVISOR_SECRET the same" in wrong.stderr
        assert "Warning" in without.stderr and "Warning" not in wrong.stderr
        assert node(1, "right", "--isolation", "landlock").returncode == leader.result().returncode == 0


@pytest.mark.parametrize("forgery", ["another secret", "played again", "sent back"])
def test_a_forged_line_is_never_taken(forgery):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        follower = link.Link(socket.create_connection(listener.getsockname()), "Node 0", "right", "follower")
        secret, role = {"another secret": ("wrong", "leader"), "sent back": ("right", "follower")}.get(
            forgery, ("right", "leader")
        )
        leader = link.Link(listener.accept()[0], "Node 1", secret, role)
    if forgery == "played again":
        leader.send("start")
        assert follower.receive()["kind"] == "start"
        leader._sent = iter([0])
    leader.send("start")
    with pytest.raises(link.NodeLost, match="has another ADVISOR_SECRET"):
        follower.receive()
    leader.close(), follower.close()


def test_node_0_cannot_choose_a_followers_isolation(tmp_path):
    job = Job("train.py", (), write(tmp_path, "pass"), tmp_path)
    request = {"run": "0", "files": {}, "arguments": [], "preview": False, "writable": [], "forks": False}
    with Launcher("landlock", 60) as launcher:
        follower = Follower(Joined(None, 1), launcher, job)
        request |= {"orders": {"mode": "bare"}, "override_seeds": False, "tier": "mirror"}
        with pytest.raises(TypeError):
            follower._on_start(request | {"among": {"master_port": 1, "tier": "mirror"}})
        follower._on_start(request | {"among": {"master_port": 1}})
        with follower.runs["0"] as run:
            assert json.loads((run.folder / "spec.json").read_text())["tier"] == "landlock"


def test_a_lone_rank_gets_torchruns_variables_when_asked_for(tmp_path):
    write(tmp_path, BY_TORCHRUN.replace("world_size=2", "world_size=1"))
    done = advisor("check", "--budget", 0, "--nproc-per-node", 1, "train.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
