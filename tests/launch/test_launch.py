"""Scripts as people lay them out and start them, and systems other than Linux."""

import os
import subprocess
import sys

import pytest

from advisor.gather import probing
from advisor.launch import run as running
from advisor.launch.launcher import Launcher
from advisor.model.base import AdvisorError
from advisor.model.job import Job
from advisor.probe.process.streams import LARGEST_INPUT_BYTES
from advisor.testing import write
from harness import advisor, job_in, printed, snapshot

NO_FORK = "import os\ndel os.fork\n"


@pytest.mark.parametrize("tier", ["overlay", "landlock", "mirror"])
def test_workers_of_a_src_layout_see_the_patch_and_stay_isolated(tmp_path, monkeypatch, tier):
    script = """
        import multiprocessing, os, sys
        from . import values

        def work(method):
            with open(sys.argv[1], "a") as log:
                log.write(f"{method}:{values.SIZE} ")

        if __name__ == "__main__":
            os.chdir(os.path.dirname(sys.argv[1]))
            for method in ("fork", "spawn", "forkserver"):
                worker = multiprocessing.get_context(method).Process(target=work, args=(method,))
                worker.start(), worker.join()
            print(open("log.txt").read())
    """
    folder = write(tmp_path / "project", src__lab__train_py=script, src__lab__values_py="SIZE = 1")
    before = snapshot(write(tmp_path, elsewhere__log_txt="old "))
    monkeypatch.setenv("PYTHONPATH", str(folder / "src"), prepend=os.pathsep)
    job = Job("lab.train", (str(tmp_path / "elsewhere/log.txt"),), folder, folder, is_module=True)
    with Launcher(tier, 60) as launcher:
        seen = printed(launcher, job.patched({"src/lab/values.py": b"SIZE = 2"}, {}))
    assert seen == ["old", "fork:2", "spawn:2", "forkserver:2"]
    assert snapshot(tmp_path) == before


def test_every_run_reads_the_piped_input_even_while_the_pipe_stays_open(tmp_path):
    output, pipe = os.pipe()
    with Launcher(None, 60, stdin=output) as launcher:
        assert not launcher.take_input()
        assert printed(launcher, job_in(tmp_path, "import os; os.system('stty size')")) == ["24", "80"]
        os.write(pipe, b"first\n")
        while not launcher.take_input():
            pass
        assert printed(launcher, job_in(tmp_path, "print(input())")) == ["first"]
        os.write(pipe, b"second\n")
        os.close(pipe)
        job = job_in(tmp_path, "import os, sys; print(sys.stdin.read(), *os.get_terminal_size())")
        assert printed(launcher, job) == printed(launcher, job) == ["first", "second", "80", "24"]
    os.close(output)


def test_too_much_input_is_refused_only_if_the_script_reads_it(tmp_path):
    with (tmp_path / "input").open("w+b") as large:
        large.truncate(2 * LARGEST_INPUT_BYTES)
        with Launcher(None, 60, stdin=large.fileno()) as launcher:
            while not launcher.take_input():
                pass
            assert printed(launcher, job_in(tmp_path, "import sys; print(len(sys.stdin.read(5)))")) == ["5"]
            with pytest.raises(AdvisorError, match="more than 64 MB"):
                printed(launcher, job_in(tmp_path, "import sys; sys.stdin.read()"))


def test_the_command_passes_its_input_on_and_does_not_wait_for_a_silent_pipe(tmp_path):
    write(tmp_path, "raise KeyError(input())")
    assert "KeyError: 'piped'" in advisor("check", "train.py", cwd=tmp_path, input="piped\n").stderr
    output, pipe = os.pipe()
    assert "pipe that in" in advisor("check", "train.py", cwd=tmp_path, stdin=output).stderr
    os.close(output), os.close(pipe)


def test_a_slow_set_up_is_announced_and_explained(lab, monkeypatch):
    script = """
        import time, torch
        print("reading the corpus", flush=True)
        time.sleep(1)
        model = torch.nn.Linear(2, 1)
        for step in range(8):
            model(torch.ones(2)).backward()
    """
    lines = []
    monkeypatch.setattr(running, "NOTICE_SECONDS", 0)
    monkeypatch.setattr(probing, "SLOW_SETUP_SECONDS", 0.9)
    monkeypatch.setattr(lab.launcher, "progress", lines.append)
    lab.probe(script)
    assert any("still setting up" in line and line.endswith("reading the corpus") for line in lines)


def test_every_module_imports_without_what_only_unix_has():
    code = """
import importlib, pkgutil, sys
import psutil, torch  # they pick their own code for the system that they are on
sys.modules.update(dict.fromkeys(("fcntl", "resource", "termios", "pty")))
del os.register_at_fork
for package in map(importlib.import_module, ("advisor", "advisor_rules", "advisor_reports")):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not module.name.endswith("__main__") and not module.name.startswith("advisor.demo."):
            print(importlib.import_module(module.name).__name__)
"""
    done = subprocess.run([sys.executable, "-c", NO_FORK + code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {"advisor.probe.process.keeper", "advisor.launch.run", "advisor_rules.kernels.amp"} <= set(
        done.stdout.split()
    )


def test_without_fork_scripts_and_ranks_run_in_the_mirror(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(write(tmp_path / "site", sitecustomize_py=NO_FORK)), prepend=os.pathsep)
    script = """
        import os
        open("kept.txt", "w").close()
        os.write(1, f"{hasattr(os, 'fork')}:{os.environ.get('RANK')} ".encode())
    """
    job = job_in(tmp_path / "project", script, kept_txt="old")
    with Launcher("mirror", 60) as launcher:
        assert printed(launcher, job) == ["False:None"]
        assert sorted(printed(launcher, Job("train.py", (), job.cwd, job.root, ranks=2))) == ["False:0", "False:1"]
    assert (job.cwd / "kept.txt").read_text() == "old"
    assert not launcher.scratch.exists()


@pytest.mark.parametrize("tier", ["overlay", "landlock", "mirror"])
def test_what_a_fork_server_imports_is_isolated(tmp_path, monkeypatch, tier):
    """From Python 3.14 on it is the default, and imports the script itself."""
    logging = "import pathlib\nwith open(pathlib.Path.home() / 'log.txt', 'a') as log:\n    log.write('imported ')\n"
    script = """
if __name__ == "__main__":
    import multiprocessing
    multiprocessing.set_forkserver_preload(["__main__", "logs"])
    child = multiprocessing.get_context("forkserver").Process(target=int)
    child.start(), child.join()
    print(child.exitcode, open(log.name).read())
"""
    monkeypatch.setenv("HOME", str(write(tmp_path / "home", log_txt="old ")))
    job = job_in(tmp_path / "project", logging + script, logs_py=logging)
    with Launcher(tier, 60) as launcher:
        assert printed(launcher, job) == ["0", "old", "imported", "imported", "imported"]
    assert (tmp_path / "home/log.txt").read_text() == "old "
