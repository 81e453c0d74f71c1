"""Reads work, and nothing else reaches a server. Every server here is a mock on the loopback."""

import json
import shutil
import socket

import pytest

from advisor.launch.launcher import Launcher
from advisor.launch.traffic import is_a_read
from advisor.testing import write
from harness import advisor, job_in, printed
from mock_services import serving

pytestmark = pytest.mark.slow

CLIENTS = """
    import asyncio, contextlib, http.client, multiprocessing, os, subprocess, sys, urllib.request
    import aiohttp, httpx, requests

    url = os.environ["MOCK"]

    async def with_asyncio():
        async with aiohttp.ClientSession() as session:
            print((await (await session.get(url)).json())["width"])
            with contextlib.suppress(aiohttp.ClientError):
                await session.post(f"{url}/aiohttp", data="x")

    if __name__ == "__main__":
        for client in (requests.Session(), httpx.Client()):
            for _ in range(2):
                print(client.get(url).json()["width"])
                client.put(f"{url}/large", **{"content" if type(client) is httpx.Client else "data": b"x" * 10**6})
                client.delete(f"{url}/kept-alive").raise_for_status()
            print(len(client.post(f"{url}/graphql", json={"query": "query { viewer }"}).json()))
        urllib.request.urlopen(f"{url}/hooks/T0123456789abcdefSECRET?token=SECRET", b"done")
        asyncio.run(with_asyncio())
        child = multiprocessing.get_context("spawn").Process(target=requests.post, args=(f"{url}/spawned",))
        child.start(), child.join()
        code = f"import requests; requests.post('{url}/python'); print(requests.get('{url}').json()['width'])"
        sys.stdout.flush()
        subprocess.run([sys.executable, "-c", code], env=dict(os.environ), check=True)
        assert "https_proxy" not in os.environ
"""
TRAINING = """
    import torch
    model = torch.nn.Linear(2, 1)
    for step in range(8):
        model(torch.ones(2)).backward()
"""


@pytest.fixture(params=["http"])
def server(request, tmp_path, monkeypatch):
    certificates = tmp_path / "mock.pem" if request.param == "https" else None
    with serving(certificates) as mock:
        variables = dict.fromkeys(("MOCK", "HF_ENDPOINT", "WANDB_BASE_URL"), mock.url)
        variables |= {"HF_TOKEN": "none", "WANDB_API_KEY": "0" * 40, "HF_HOME": tmp_path / "hub"}
        variables |= dict.fromkeys(("MLFLOW_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"), "true")
        variables |= dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE") if certificates else (), certificates)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        for name in ("http_proxy", "https_proxy", "all_proxy"):
            monkeypatch.delenv(name, raising=False), monkeypatch.delenv(name.upper(), raising=False)
        yield mock


def run(folder, script, allowed=()):
    with Launcher(None, 120, allowed_hosts=allowed) as launcher:
        return printed(launcher, job_in(folder / "project", script)), {e.request for e in launcher.traffic.held_back}


@pytest.mark.parametrize("server", ["http", "https"], indirect=True)
def test_any_client_can_read_and_none_can_write(server, tmp_path):
    said, held = run(tmp_path, CLIENTS)
    assert said == ["4", "4", "1", "4", "4", "1", "4", "4"]
    assert server.writes == [] and server.reads.count("POST /graphql") == 2
    others = {f"POST /{path}" for path in ("hooks/***", "aiohttp", "spawned", "python")}
    assert held == {"PUT /large", "DELETE /kept-alive", *others}


@pytest.mark.parametrize("server", ["http", "https"], indirect=True)
def test_a_named_host_is_let_through(server, tmp_path):
    assert run(tmp_path, CLIENTS, [server.host])[1] == set()
    assert len(server.writes) == 12


@pytest.mark.parametrize("server", ["http", "https"], indirect=True)
@pytest.mark.parametrize("program", ["curl -sf", "wget -qO-"])
def test_other_programs_can_read_and_not_write(server, tmp_path, program):
    if not shutil.which(program.split()[0]):
        pytest.skip("it is not installed")
    posting = "--data" if "curl" in program else "--post-data"
    script = f"import os\nassert not os.system('{program} $MOCK && {program} {posting} x $MOCK/note')"
    assert run(tmp_path, script) == (['{"width":', "4}{}"], {"POST /note"})
    assert server.writes == []


def test_other_protocols_reach_only_a_server_of_the_scripts_own(tmp_path):
    script = """
        import socket, threading, urllib.request, http.server
        with socket.create_server(("127.0.0.1", 0)) as own:
            socket.create_connection(own.getsockname()).sendall(b"mine")
            print(own.accept()[0].recv(9).decode())
        try:
            socket.create_connection({address}).sendall(b"FLUSHALL\\r\\n")
        except PermissionError:
            print("held")
    """
    with socket.create_server(("127.0.0.1", 0)) as database:
        said, held = run(tmp_path, script.format(address=database.getsockname()))
        assert said == ["mine", "held"] and database.accept()[0].recv(9) == b""
    assert held == {"a connection that does not speak HTTP/1"}


def test_the_hub_can_be_read_and_not_changed(server, tmp_path):
    script = """
        import huggingface_hub as hub
        print(open(hub.hf_hub_download("lab/model", "config.json")).read())
        print(hub.get_paths_info("lab/data", ["rows.json"], repo_type="dataset")[0].path)
        hub.super_squash_history("lab/model", branch="main")
        hub.HfApi().delete_branch("lab/model", branch="old")
        hub.delete_bucket("lab/bucket")
        hub.create_repo("lab/new").repo_id
        hub.upload_file(path_or_fileobj=b"x", path_in_repo="x", repo_id="lab/model")
    """
    said, held = run(tmp_path, script)
    assert said == ['{"width":', "4}", "rows.json"] and server.writes == []
    assert {"DELETE /api/models/lab/model/branch/old", "DELETE /api/buckets/lab/bucket", "upload_file"} < held


def test_wandb_logs_nothing_makes_no_sweep_and_takes_no_trial(server, tmp_path):
    script = """
        import contextlib, wandb
        wandb.login()
        wandb.init(project="p", mode="online").log({"loss": 1})
        wandb.finish()
        with contextlib.suppress(Exception):
            wandb.sweep({"method": "grid", "parameters": {"lr": {"values": [1]}}}, project="p")
        with contextlib.suppress(Exception):
            wandb.agent("lab/p/sweep1", lambda: None, count=1)
    """
    assert run(tmp_path, script)[1] == {"wandb.init", "POST /graphql"}
    assert server.reads and server.writes == []


@pytest.mark.parametrize("naming", ["os.environ['MLFLOW_TRACKING_URI'] = url", "mlflow.set_tracking_uri(url)"])
def test_mlflow_logs_to_scratch_and_reads_an_earlier_run_from_its_server(server, tmp_path, naming):
    script = f"""
        import os, mlflow
        url = os.environ["MOCK"]
        {naming}
        mlflow.set_experiment("new")
        with mlflow.start_run() as run:
            mlflow.log_metric("loss", 0.5)
            mlflow.log_text("note", "note.txt")
        print(mlflow.get_run(run.info.run_id).data.metrics["loss"], mlflow.get_run("a" * 32).data.params["lr"])
        mlflow.MlflowClient(url).delete_run("a" * 32)
    """
    assert run(tmp_path, script) == (["0.5", "0.25"], {"MLflow's logging", "POST /api/2.0/mlflow/runs/delete"})
    assert server.writes == []


def test_the_report_lists_what_was_held_back(server, tmp_path):
    write(tmp_path, "    import os, requests; requests.post(os.environ['MOCK'] + '/started')" + TRAINING)
    done = advisor("check", "--budget", 0, "--out", "out", "train.py", cwd=tmp_path)
    (held,) = json.loads((tmp_path / "out/report.json").read_text())["held_back"]
    assert (held["host"], held["request"], server.writes) == (server.host, "POST /started", [])
    pages = [done.stdout, *((tmp_path / "out" / name).read_text() for name in ("report.md", "report.html"))]
    assert all("/started" in page for page in pages)


def test_a_script_that_needs_the_answer_is_told_of_the_option(server, tmp_path):
    write(tmp_path, "    import os, requests; requests.post(os.environ['MOCK']).json()['width']" + TRAINING)
    said = advisor("check", "train.py", cwd=tmp_path).stderr
    assert f"`--allow-host {server.host}`" in said and "Fix that" not in said and not server.writes
    assert advisor("check", "--budget", 0, "--allow-host", server.host, "train.py", cwd=tmp_path).returncode == 0
    assert "takes HOST" in advisor("check", "--allow-host", "a b", "train.py", cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("path", "body", "reads"),
    [
        ("/lab/code.git/git-upload-pack", b"", True),
        ("/lab/code.git/git-receive-pack", b"", False),
        ("/lab/code.git/info/lfs/objects/batch", b'{"operation": "download"}', True),
        ("/lab/code.git/info/lfs/objects/batch", b'{"operation": "upload"}', False),
        ("/graphql", b'{"query": "query A { a } mutation B { b }"}', False),
        ("/graphql", b'[{"query": "mutation { b }"}]', False),
        ("/graphql", b"\xff", False),
        ("/sql", b'{"query": "drop table runs"}', False),
    ],
)
def test_a_post_is_a_read_only_where_its_protocol_says_so(path, body, reads):
    assert is_a_read("POST", path, body) == reads


def test_wandb_reaches_a_server_that_is_let_through(server, tmp_path):
    script = 'import wandb; wandb.sweep({"method": "grid", "parameters": {"lr": {"values": [1]}}}, project="p")'
    run(tmp_path, script, [server.host])
    assert server.writes == ["POST /graphql"]
