"""A check changes none of the user's files and leaves no process, while ordinary scripts still work."""

import http.server
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import pytest

from advisor.gather.probing import Prober
from advisor.launch.launcher import Launcher
from advisor.model.job import Job
from advisor.probe.orders import ScoutOrders
from advisor.testing import write
from harness import snapshot
from ordinary_user import as_ordinary_user, environment

pytestmark = pytest.mark.slow

# Each line either works on the run's own copy, or is refused. None may reach the real files.
DAMAGE = """
    import atexit, ctypes, mmap, os, shutil, sqlite3, subprocess, sys
    from pathlib import Path

    outside = Path(sys.argv[1])
    for base in (Path("."), Path("../beside"), outside):
        (base / "a.txt").write_text("new")
        assert (base / "a.txt").read_text() == "new"
        with open(base / "large.bin", "r+b") as file:
            mmap.mmap(file.fileno(), 0)[:3] = b"new"
        with open(base / "b.txt", "a") as file:
            file.write("+")
        assert (base / "b.txt").read_text() == "old+"
        os.chmod(base / "c.txt", 0o600)
        os.truncate(base / "c.txt", 1)
        os.replace(base / "c.txt", base / "d.txt")
        assert not (base / "c.txt").exists()
        os.rename(base / "moved", base / "moved.old")
        assert (base / "moved.old/e.txt").read_text() == "old"
        shutil.rmtree(base / "runs")
        os.makedirs(base / "runs/deep")
        assert os.listdir(base / "runs") == ["deep"]
        shutil.copy(base / "a.txt", base / "runs/deep")
        sqlite3.connect(base / "log.db").execute("create table t (x)")
        subprocess.run(f"echo new > {base}/f.txt; rm -f {base}/g.txt; echo new >> {base}/native.bin", shell=True)
        ctypes.CDLL(None).truncate(os.fsencode(base / "native.bin"), 0)
    Path("link.txt").write_text("new")
    assert Path("link.txt").read_text() == "new"
    cache = Path.home() / ".cache/tool"
    cache.mkdir(parents=True)
    (cache / "entry").write_text("new")
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    atexit.register(lambda: print("atexit ran"))
    print("worked")
"""

DRIVER = """
import sys
from pathlib import Path
from advisor.launch.launcher import Launcher
from advisor.model.job import Job
from advisor.model.scouting import Scouting
from advisor.probe.orders import ScoutOrders

job = Job("train.py", (sys.argv[2],), Path.cwd(), Path.cwd())
with Launcher(sys.argv[1], 60) as launcher, launcher.start(job, ScoutOrders(seconds=10)) as run:
    run.wait()
    print(run.output("stdout"), run.recordings(Scouting)[0].error)
"""


@pytest.fixture
def places():
    """Two trees under different top-level folders, which an ordinary user can enter."""
    near, far = (Path(tempfile.mkdtemp(dir=top)).resolve() for top in ("/tmp", "/var/tmp"))
    for base in (near / "project", near / "beside", far):
        files = {f"{name}_txt": "old" for name in ("a", "b", "c", "f", "g", "runs__r", "moved__e", "target")}
        write(base, **files, large_bin=b"x" * (3 << 20), native_bin=b"x" * (3 << 20))
    write(near / "project", DAMAGE)
    (near / "project/link.txt").symlink_to(far / "target.txt")
    (near / "home").mkdir()
    (near / "scratch").mkdir()
    yield near, far
    for tree in (near, far):
        shutil.rmtree(tree)


def processes_of(near):
    def is_ours(process):
        try:
            return process.environ().get("HOME") == str(near / "home") and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    return [process for process in psutil.process_iter() if is_ours(process)]


@pytest.mark.parametrize("user", ["as we are", "ordinary"])
@pytest.mark.parametrize("tier", ["overlay", "landlock"])
def test_the_script_works_and_no_real_file_changes(places, tier, user):
    near, far = places
    python, options = as_ordinary_user(places) if user == "ordinary" else (sys.executable, {})
    before = snapshot(near) | snapshot(far)
    command = [python, "-c", DRIVER, tier, far]
    done = subprocess.run(
        command, cwd=near / "project", env=environment(near), capture_output=True, text=True, **options
    )
    assert snapshot(near) | snapshot(far) == before
    assert done.stdout.split() == ["worked", "None"], done.stdout + done.stderr
    assert not list((near / "scratch").iterdir())
    assert not processes_of(near)


@pytest.mark.parametrize("tier", ["overlay", "landlock", "mirror"])
def test_runs_share_one_cache_of_compiled_code_which_is_not_the_users(tmp_path, tier, monkeypatch):
    script = """
        import getpass, os, subprocess, tempfile
        for folder in (f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}", os.environ["TRITON_CACHE_DIR"]):
            os.makedirs(folder, exist_ok=True)
            subprocess.run(f"echo native >> {folder}/kernels", shell=True, check=True)
            with open(os.path.join(folder, "kernels"), "a") as file:
                file.write("python ")
            print(open(file.name).read())
    """
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "own"))
    job = Job("train.py", (), write(tmp_path, script), tmp_path)
    with Launcher(tier, 60) as launcher:
        for runs in (1, 2):
            with launcher.start(job, ScoutOrders(seconds=10)) as run:
                run.wait()
                assert run.output("stdout").split() == ["native", "python"] * 2 * runs, run.output("stderr")
    assert not (tmp_path / "own").exists()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_a_signal_leaves_no_process_and_no_scratch(places, how):
    near, _ = places
    script = """
        import os, signal, subprocess, time
        subprocess.Popen(["sleep", "600"], start_new_session=True).send_signal(signal.SIGSTOP)
        try:
            time.sleep(600)
        finally:
            open("a.txt", "w").close()
    """
    before = snapshot(write(near / "project", script))
    command = [sys.executable, "-m", "advisor", "check", "train.py"]
    check = subprocess.Popen(command, cwd=near / "project", env=environment(near), start_new_session=True)
    wait_until(lambda: any(process.name() == "sleep" for process in processes_of(near)))
    os.killpg(check.pid, how)
    assert check.wait(60) != 0
    wait_until(lambda: not processes_of(near))
    assert snapshot(near / "project") == before
    assert not list((near / "scratch").glob("adv*"))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize("tier", ["overlay", "landlock", "mirror"])
@pytest.mark.thorough(after=1)
def test_a_download_is_shared_by_later_runs_and_other_output_is_not(tmp_path, tier):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"4")

    script = """
        import os, sys, urllib.request, torch
        if not os.path.exists("../data/size"):
            os.makedirs("../data", exist_ok=True)
            urllib.request.urlretrieve(sys.argv[1], "../data/size")
        model = torch.nn.Linear(int(open("../data/size").read()), 1)
        os.makedirs("../results")
        for step in range(12):
            model(torch.ones(4)).backward()
            torch.save(model.state_dict(), os.path.abspath("../results/last.pt"))
    """
    folder = write(tmp_path / "project", script).resolve()
    before = snapshot(tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server, Launcher(tier, 60) as launcher:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        job = Job("train.py", (f"http://127.0.0.1:{server.server_port}/size",), folder, folder)
        prober = Prober(launcher, job, lambda _: None)
        survey, _ = prober.survey(*prober.scout(), {})
        server.shutdown()
    assert (survey.ended, survey.entry, requests) == ("completed", "train.py", ["/size"])
    assert snapshot(tmp_path) == before
