import os

pytest_plugins = ["advisor.testing"]

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads would starve the other test worker
