"""Line tracing sits out long calls into data libraries, and misses none of the user's lines around them."""

SCRIPT = """
    import itertools, sys
    import numpy as np
    import torch

    def load():
        # Notes whether tracing is on at each row, without running a line of the user's.
        tracers = map(traced.append, itertools.starmap(sys.gettrace, itertools.repeat(())))
        table = np.genfromtxt(itertools.compress(["1 2 3 4"] * 20_000, map([].__ne__, tracers)))
        return torch.tensor(table[:8]).float()

    traced = []
    batch = load()
    assert traced[-1] is None
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(20):
        optimizer.zero_grad(); model(batch).square().mean().backward(); optimizer.step()
"""


def test_a_long_read_is_not_traced_and_what_follows_it_is(lab):
    executed = lab.probe(SCRIPT).evidence.survey.executed["train.py"]
    assert {8, 9, 13, 14, 15, 17} <= set(executed)
