"""What the audit of a dataset takes for I/O."""

import os

import pytest

SCRIPT = """
    import os, subprocess, sys, time
    import torch

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 48
        def __getitem__(self, index):
            {fetch}
            return torch.ones(4)

    spin = "import time\\nend = time.time() + 20\\nwhile time.time() < end: pass"
    rivals = [subprocess.Popen([sys.executable, "-S", "-c", spin]) for _ in range({rivals})]
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in torch.utils.data.DataLoader(Samples(), batch_size=4):
        optimizer.zero_grad(); model(batch).square().mean().backward(); optimizer.step()
"""


@pytest.mark.skipif(not os.path.exists("/proc/thread-self/schedstat"), reason="needs Linux's scheduler statistics")
@pytest.mark.parametrize(
    ("fetch", "rivals", "waits"), [("sum(range(100_000))", 2, False), ("time.sleep(0.003)", 0, True)]
)
def test_waiting_for_a_core_is_not_waiting_on_io(lab, fetch, rivals, waits):
    seen = lab.probe(SCRIPT.format(fetch=fetch, rivals=rivals)).evidence.survey.loaders[0].dataset.fetch
    assert (seen.cpu_seconds < 0.5 * seen.seconds) == waits
