import os
import signal
from collections import Counter

pytest_plugins = ["advisor.testing", "cards"]

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads would starve the other test worker
signal.signal(signal.SIGINT, signal.default_int_handler)  # in a shell's background job, children would ignore Ctrl-C


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the tests that do not fit into CI's time")


def pytest_collection_modifyitems(config, items):
    seen, left_out = Counter(), []
    for item in [] if config.getoption("--thorough") else items:
        if mark := item.get_closest_marker("thorough"):
            seen[item.function] += 1
            left_out += [item] * (seen[item.function] > mark.kwargs.get("after", 0))
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
