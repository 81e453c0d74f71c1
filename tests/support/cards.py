"""Fixtures that give child processes a CUDA card: the machine's GPU, or else the stand-in of `stubcuda/`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from advisor.launch.launcher import PRELOADABLE, Launcher
from advisor.testing import Lab

STUBCUDA = Path(__file__).with_name("stubcuda")
PINNED_TORCH = "2.14.1+cu130"
SET_BY_LIGHTNING = "PYTORCH_NVML_BASED_CUDA_CHECK"
"""Another test may have imported it into this process."""
HAS_GPU = torch.cuda.is_available()

needs_a_real_gpu = pytest.mark.skipif(not HAS_GPU, reason="the stand-in card cannot run this, and there is no GPU")


def built_stand_in():
    if sys.platform != "linux" or not (shutil.which("g++") and shutil.which("make")):
        pytest.skip("there is no GPU, and the stand-in card needs Linux, g++ and make")
    if str(torch.__version__) != PINNED_TORCH:
        pytest.skip(f"there is no GPU, and the stand-in card needs torch {PINNED_TORCH}, not {torch.__version__}")
    build = STUBCUDA / "build"
    build.mkdir(exist_ok=True)
    with FileLock(build / "lock"):
        subprocess.run(["make", "--silent", f"PYTHON={sys.executable}"], cwd=STUBCUDA, check=True)
    return {"LD_PRELOAD": str(build / "libstubcuda.so"), "LD_LIBRARY_PATH": str(build)}


@pytest.fixture(scope="session")
def card():
    """The environment of a process that has a card."""
    own = {name: value for name, value in os.environ.items() if name != SET_BY_LIGHTNING}
    return own | ({} if HAS_GPU else built_stand_in())


@pytest.fixture(scope="session")
def stand_in(card):
    """For a test that chooses what kind of card it has."""
    if HAS_GPU:
        pytest.skip("this sets the stand-in card's properties, and the machine has a real GPU")
    return card


def launcher_in(environment, packages=PRELOADABLE[:4]):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", environment)
        launcher = Launcher(None, timeout=120)
        launcher.preload(packages)
    return launcher


@pytest.fixture(scope="session")
def gpu_launcher(card):
    with launcher_in(card) as shared:
        yield shared


@pytest.fixture
def gpu_lab(gpu_launcher, tmp_path):
    return Lab(gpu_launcher, tmp_path)
