"""What a cluster account or a container brings: other groups, automounts, limits, and the `landlock` tier."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from advisor.launch import host
from advisor.launch.launcher import Launcher
from advisor.testing import write
from harness import job_in, printed, snapshot
from ordinary_user import ORDINARY_USER, as_ordinary_user, environment

pytestmark = pytest.mark.slow

LAB_GROUP = 54322
SAVING = """
    import sys, torch
    model = torch.nn.Linear(2, 1)
    for step in range(8):
        model(torch.ones(2)).backward()
        with open(f"{sys.argv[1]}/log.txt", "a") as log:
            log.write("step")
"""
CACHES = """
    import json, os, datasets, tokenizers
    from triton.runtime.build import compile_module_from_src

    with open("rows.json", "w") as file:
        json.dump({"text": "a"}, file)
    print(len(datasets.load_dataset("json", data_files="rows.json")["train"].map(lambda row: {"n": 1})))
    download = os.path.join(datasets.config.HF_CACHE_HOME, "tokenizer.json")
    with open(download, "w") as file:
        file.write(tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, [])).to_str())
    print(tokenizers.Tokenizer.from_file(download).get_vocab_size())
    print(compile_module_from_src(open("stub.c").read(), "stub").__name__)
"""
STUB = """
    #include <Python.h>
    static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "stub", NULL, -1, NULL};
    PyMODINIT_FUNC PyInit_stub(void) { return PyModule_Create(&definition); }
"""


@pytest.mark.parametrize("tier", ["overlay", "landlock", "mirror"])
def test_native_code_reads_the_caches_that_python_has_filled(tmp_path, monkeypatch, tier):
    pytest.importorskip("triton")
    monkeypatch.setenv("HOME", str(write(tmp_path / "home", kept_txt="old")))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in ("HF_HOME", "XDG_CACHE_HOME", "TRITON_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    job = job_in(tmp_path / "project", CACHES, stub_c=STUB)
    before = snapshot(tmp_path)
    with Launcher(tier, 120) as launcher:
        assert printed(launcher, job) == ["1", "1", "stub"]
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("tier", ["overlay", "landlock"])
def test_programs_and_python_see_each_others_writes_outside_the_project(tmp_path, tier):
    script = f"""
        import os, shutil, subprocess
        out = {str(tmp_path / "elsewhere")!r}
        with open(f"{{out}}/python.txt", "w") as file:
            file.write("python ")
        shutil.copy2(file.name, f"{{out}}/copy.txt")
        commands = "mkdir -p $O/a/b; cp $O/copy.txt $O/a/b/c; echo shell >> $O/old.txt; mv $O/a $O/d; rm $O/gone.txt"
        commands += "; test ! -e $O/gone.txt; cat $O/d/b/c; ls $O"
        subprocess.run(["sh", "-ec", commands], env=os.environ | dict(O=out), check=True)
        print(open(f"{{out}}/old.txt").read())
    """
    job = job_in(tmp_path / "project", script)
    before = snapshot(write(tmp_path, elsewhere__old_txt="old ", elsewhere__gone_txt="old"))
    with Launcher(tier, 60) as launcher:
        assert printed(launcher, job) == ["python", "copy.txt", "d", "old.txt", "python.txt", "old", "shell"]
    assert snapshot(tmp_path) == before


@pytest.fixture
def account():
    """A home and a project of an ordinary user, with a folder on a shared disk."""
    near, far = (Path(tempfile.mkdtemp(dir=top)).resolve() for top in ("/tmp", "/var/tmp"))
    for folder in ("home", "scratch"):
        (near / folder).mkdir()
    write(near / "project", SAVING, log_txt="old"), write(far, shared__log_txt="old")
    python, options = as_ordinary_user([near, far])

    def check(*arguments):
        before = snapshot(near / "project") | snapshot(far)
        command = [python, "-m", "advisor", "check", "--budget=0", "--out", near / "out", *arguments]
        given = options | {"extra_groups": [LAB_GROUP], "env": environment(near), "stdin": subprocess.DEVNULL}
        done = subprocess.run(command, cwd=near / "project", capture_output=True, text=True, **given)
        assert snapshot(near / "project") | snapshot(far) == before
        if done.returncode:
            return done.stderr
        return json.loads((near / "out/report.json").read_text())["environment"]["isolation"]

    yield near / "project", far / "shared", check
    shutil.rmtree(near), shutil.rmtree(far)


def give_to_the_lab(folder):
    for path in (folder, *folder.iterdir()):
        os.chown(path, ORDINARY_USER, LAB_GROUP)


@pytest.mark.parametrize("tier", ["overlay", "landlock", "mirror"])
@pytest.mark.thorough(after=1)
def test_an_ordinary_user_gets_a_report_on_each_tier(account, tier):
    _, shared, check = account
    assert check("--isolation", tier, "train.py", shared) == tier


def test_a_project_of_another_group_gets_a_tier_that_works(account):
    project, _, check = account
    give_to_the_lab(project)
    assert check("train.py", ".") == "landlock"
    said = check("--isolation", "overlay", "train.py", ".")
    assert "belongs to another group" in said and "`--isolation landlock`" in said and "Fix that" not in said


def test_so_does_output_in_a_folder_of_another_group(account):
    _, shared, check = account
    give_to_the_lab(shared)
    assert check("train.py", shared) == "landlock"


def test_a_folder_that_cannot_be_listed_can_still_be_passed_through(account):
    _, shared, check = account
    os.chown(shared.parent, 0, 0), shared.parent.chmod(0o711)
    assert check("--isolation", "landlock", "train.py", shared) == "landlock"


LATE_MOUNT = """
import os, subprocess, sys, time
from pathlib import Path
from advisor.launch.launcher import Launcher
from advisor.model.job import Job
from advisor.probe.orders import BareOrders

def mount(*words):
    subprocess.run(["mount", *words], check=True)

homes = sys.argv[1]
mount("-t", "tmpfs", "homes", homes), mount("--make-shared", homes), os.mkdir(f"{homes}/ada")
job = Job("train.py", (f"{homes}/ada/notes.txt",), Path.cwd(), Path.cwd())
with Launcher("overlay", 60) as launcher, launcher.start(job, BareOrders()) as run:
    while "waiting" not in run.output("stdout"):
        run.poll()
    mount("-t", "tmpfs", "ada", f"{homes}/ada"), Path(job.arguments[0]).write_text("old")
    run.wait()
    print(run.output("stdout"), Path(job.arguments[0]).read_text())
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting takes root")
def test_what_is_mounted_during_a_run_can_be_read_and_is_protected(tmp_path):
    script = """
        import pathlib, sys, time
        notes = pathlib.Path(sys.argv[1])
        print("waiting", flush=True)
        while not (notes.exists() and notes.read_text()):
            time.sleep(0.05)
        notes.write_text(notes.read_text() + "+new")
        print(notes.read_text())
    """
    with tempfile.TemporaryDirectory(dir="/var/tmp") as homes:
        command = ["unshare", "--mount", sys.executable, "-c", LATE_MOUNT, homes]
        done = subprocess.run(command, cwd=write(tmp_path, script), capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["waiting", "old+new", "old"], done.stderr


def machine(root, monkeypatch, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    monkeypatch.setattr(host, "ROOT", root)


@pytest.mark.parametrize(("point", "first"), [("/home", "landlock"), ("/proc/sys/fs/binfmt_misc", "overlay")])
def test_landlock_comes_first_beside_an_automounter(tmp_path, monkeypatch, point, first):
    machine(tmp_path, monkeypatch, {"proc/self/mounts": f"auto.map {point} autofs rw 0 0\n"})
    assert host.tiers()[0] == first


@pytest.mark.parametrize(
    ("line", "job", "names"),
    [
        ("0::/job/step/task", "job", ("memory.max", "memory.current", "inactive_file")),
        ("0::/", "", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/job/step", "memory/job", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
    ids=["slurm", "docker", "version 1"],
)
def test_a_jobs_memory_limit_counts(tmp_path, monkeypatch, line, job, names):
    files = {names[0]: "5000\n", names[1]: "3000\n", "memory.stat": f"anon 1\n{names[2]} 1000\n"}
    files |= {"step/memory.max": "max\n", "step/memory.stat": ""}
    in_place = {f"sys/fs/cgroup/{job}/{name}": text for name, text in files.items()}
    machine(tmp_path, monkeypatch, in_place | {"proc/self/cgroup": f"{line}\n"})
    assert (host.total_memory(), host.available_memory()) == (5000, 3000)


def test_missing_nvidia_devices_are_made_before_any_isolation(tmp_path, monkeypatch):
    files = {"proc/driver/nvidia/gpus/a/information": "Device Minor: \t 3\n", "dev/nvidiactl": ""}
    machine(tmp_path, monkeypatch, files | {"bin/nvidia-modprobe": f'#!/bin/sh\necho "$@" >> "{tmp_path}/calls"\n'})
    (tmp_path / "bin/nvidia-modprobe").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    with Launcher("landlock", 60):
        assert (tmp_path / "calls").read_text().splitlines() == ["-u -c=0", "-c=3"]
