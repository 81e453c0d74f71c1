SCRIPT = """
    import gc
    from gc import collect as sweep

    import torch
    from torch import nn
    {imports}

    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    gc.collect()
    for step in range(16):
        optimizer.zero_grad()
        try:
            model(torch.randn(4, 8)).square().mean().backward()
        except MemoryError:
            torch.cuda.empty_cache()
        optimizer.step()
        {body}
"""
HELPERS = """
    import gc

    import torch


    def tidy():
        gc.collect()
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
"""


def test_calls_in_the_loop_go_and_the_others_stay(lab):
    body = "helpers.tidy()\n        if torch.cuda.is_available(): torch.cuda.empty_cache()"
    probe = lab.probe(SCRIPT.format(imports="import helpers", body=body), helpers_py=HELPERS)
    assert probe.findings("forced-cleanup")[0].cost.share > 0.5
    patched = probe.proven("forced-cleanup")
    assert patched.endswith("optimizer.step()\n")
    assert "gc.collect()\nfor" in patched and "MemoryError:\n        torch.cuda.empty_cache()" in patched


def test_a_periodic_call_is_found_although_it_was_not_timed(lab):
    probe = lab.probe(SCRIPT.format(imports="EVERY = 15", body="if (step + 1) % EVERY == 0:\n            sweep()"))
    assert "every 15 steps" in probe.findings("forced-cleanup")[0].evidence[0]
    assert probe.patched(probe.fix("forced-cleanup")).endswith("optimizer.step()\n")


def test_a_helper_that_is_no_longer_called_goes_too(lab):
    helper = "def free():\n        gc.collect(); torch.cuda.empty_cache()"
    probe = lab.probe(SCRIPT.format(imports=helper, body="# keep memory low\n        free()"))
    patched = probe.patched(probe.fix("forced-cleanup"))
    assert "free" not in patched and "keep memory low" not in patched


def test_it_stays_where_automatic_collection_is_off(lab):
    probe = lab.probe(SCRIPT.format(imports="gc.disable()", body="if step % 8 == 0: sweep()"))
    assert "automatic collection" in probe.findings("forced-cleanup")[0].declined
