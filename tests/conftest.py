import os
import signal

pytest_plugins = ["advisor.testing", "cards"]

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads would starve the other test worker
signal.signal(signal.SIGINT, signal.default_int_handler)  # in a shell's background job, children would ignore Ctrl-C
