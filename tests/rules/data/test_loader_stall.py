import json

import pytest
import yaml

pytestmark = pytest.mark.slow

SCRIPT = """
import random, time
import numpy as np, torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

class Slow(Dataset):
    def __init__(self):
        {init}

    def __len__(self):
        return 64

    def __getitem__(self, index):
        time.sleep(0.001)
        return torch.full((4,), {value})

class Stream(IterableDataset):
    def __iter__(self):
        for index in range(64):
            time.sleep(0.001)
            yield torch.full((4,), index / 64)

{guard}:
    data = {dataset}
    {loader}
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(4):
        {each_epoch}
        for batch in loader:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
"""
DEFAULTS = {
    "init": "self.level = 1",
    "value": "self.level * index / 64",
    "guard": 'if __name__ == "__main__"',
    "dataset": "Slow()",
    "loader": "loader = DataLoader(data, batch_size=4)",
    "each_epoch": "pass",
}


def script(**parts):
    return SCRIPT.format(**DEFAULTS | parts)


def test_io_wait_is_named_and_gets_persistent_workers(lab):
    probe = lab.probe(script())
    assert "I/O wait" in " ".join(probe.findings("loader-stall")[0].evidence)
    fix = probe.fix("loader-stall")
    assert f"num_workers={fix.workers}, persistent_workers=True" in probe.patched(fix)
    assert probe.gate(fix).effect == "exact"
    assert probe.state("repeated-transform") == "passed"


@pytest.mark.parametrize("change", ["data.level = epoch", "if epoch == 3: data.level = 2"])
def test_workers_do_not_persist_if_the_dataset_changes_between_epochs(lab, change):
    probe = lab.probe(script(each_epoch=change))
    fix = probe.fix("loader-stall")
    assert "persistent" not in probe.patched(fix)
    assert probe.gate(fix).passed


@pytest.mark.parametrize("generator", ["np.random.default_rng(0)", "random.Random(0)"])
@pytest.mark.thorough(after=1)
def test_a_generator_deep_in_the_dataset_is_reseeded(lab, generator):
    probe = lab.probe(script(init=f"self.steps = [{{'rng': {generator}}}]", value="self.steps[0]['rng'].random()"))
    fix = probe.fix("loader-stall")
    assert "info.dataset.steps[0]['rng']" in probe.patched(fix)
    assert probe.gate(fix).passed


def test_a_stream_that_does_not_shard_gets_one_worker(lab):
    candidate = lab.probe(script(dataset="Stream()")).diagnose("loader-stall").candidates[0]
    assert {fix.workers for fix in candidate.alternatives} == {1}


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"init": "self.level, self.file = 1, open(__file__)"}, "open handle `dataset.file`"),
        ({"init": "self.cache = {}", "value": "self.cache.setdefault(index, 0.5)"}, "fetching changes `dataset.cache"),
    ],
)
def test_unsafe_datasets_are_declined(lab, parts, reason):
    assert reason in lab.probe(script(**parts)).findings("loader-stall")[0].declined


def test_without_a_main_guard_workers_are_used_only_where_they_fork(lab):
    probe = lab.probe(script(guard="if True"))
    fix = probe.fix("loader-stall")
    assert 'get_all_start_methods()[0] == "fork" else 0' in probe.patched(fix).replace("'", '"')
    assert probe.gate(fix).passed


def test_a_keyword_never_clashes_with_options_that_only_a_gpu_gets(lab):
    loader = "extra = {'num_workers': 1} if torch.cuda.is_available() else {}; loader = DataLoader(data, 4, **extra)"
    probe = lab.probe(script(loader=loader))
    fix = probe.fix("loader-stall")
    assert f"'num_workers': {fix.workers}, **extra}}" in probe.patched(fix).replace('"', "'")


def test_a_call_that_also_builds_an_unsafe_loader_is_declined(lab):
    loader = "held = Slow(); held.file = open(__file__); loader, _ = [DataLoader(each, 4) for each in (data, held)]"
    assert "open handle" in lab.probe(script(loader=loader)).findings("loader-stall")[0].declined


SECTIONS = {"train": {"batch_size": 4, "num_workers": 0}, "test": {"batch_size": 8, "num_workers": 0}}


@pytest.mark.parametrize(
    ("form", "call", "extra"),
    [
        ("yaml", 'DataLoader(data, **settings["train"])', {}),
        ("json", "DataLoader(data, **options)", {"persistent_workers": False, "pin_memory": False}),
        ("yaml", 'DataLoader(data, **{**options, "drop_last": True})', {}),
        ("json", "DataLoader(data, **dict(options))", {}),
    ],
)
@pytest.mark.thorough(after=1)
def test_workers_are_set_in_the_scripts_own_settings_file(lab, form, call, extra):
    text = (json.dumps if form == "json" else yaml.safe_dump)(SECTIONS | {"train": SECTIONS["train"] | extra})
    reading = f'import yaml; settings = yaml.safe_load(open("settings.{form}")); options = settings["train"]'
    probe = lab.probe(script(loader=f"{reading}; loader = {call}"), **{f"settings_{form}": text})
    workers = probe.fix("loader-stall").workers
    settings = yaml.safe_load(probe.proven("loader-stall", f"settings.{form}"))
    assert (settings["train"]["num_workers"], settings["test"]["num_workers"]) == (workers, 0)
