import os

import pytest

from advisor.launch.launcher import PRELOADABLE, Launcher
from harness import Lab

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads would starve the other test worker


@pytest.fixture(scope="session")
def launcher():
    """One parent with torch imported, so that each run of each test starts in a moment."""
    with Launcher(None, timeout=120) as shared:
        shared.preload(PRELOADABLE[:4])
        yield shared


@pytest.fixture
def lab(launcher, tmp_path):
    return Lab(launcher, tmp_path)
