import runpy

import pytest

from advisor.engine.discovery import choose
from advisor.engine.outcomes import diagnose
from advisor.trials.search.bundles import as_one_fix
from advisor_rules.data import slow_sample

pytestmark = pytest.mark.slow

TABLE = """
import numpy as np
import pandas as pd
import torch

def table(*names):
    count = np.arange(24)
    columns = {
        "n": count, "x": count / 7, "small": (count / 3).astype("float32"), "word": [f"w{i}" for i in count],
        "day": pd.date_range("2020-01-01", periods=24), "maybe": pd.array(count, dtype="Int64"),
    }
    frame = pd.DataFrame({name: columns[name] for name in names})
    return frame
"""

TRAIN = """
import torch
from torch.utils.data import DataLoader
import parts

class Together(torch.utils.data.Dataset):
    def __init__(self, *members):
        self.members = members

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.tensor([float(len(repr(each[index]))) for each in self.members]).sum(0, keepdim=True) / 100

{members}
loader = DataLoader(Together(*members), batch_size=4, shuffle=True, num_workers={workers})
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range(4):
    for x in loader:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    {each_epoch}
"""


def dataset(name, frame, *lines):
    body = "\n        ".join(lines)
    return f"""
class {name}:
    def __init__(self):
        self.df = {frame}
        self.inputs, self.has_labels = ["x", "n"], False

    def __getitem__(self, i):
        {body}
"""


FORMS = {
    "Numbers": ('table("n", "x", "small")', "row = self.df.iloc[i]", 'return row["n"], row.small, row.x'),
    "Mixed": (
        'table("n", "small", "word")',
        'return self.df.iloc[i]["n"], self.df.iloc[i].small, self.df.iloc[i].word',
    ),
    "Cells": ('table("n", "x")', 'return self.df.iloc[i, 0], self.df["n"].iloc[i], self.df.x[i], self.df.iat[i, 1]'),
    "Shuffled": (
        'table("n", "x").iloc[::-1]',
        "row = self.df.loc[i]",
        'return row["n"], self.df.loc[i, "n"], self.df.at[i, "x"], self.df["x"][i]',
    ),
    "Column": ('table("x")["x"].iloc[::-1]', "return self.df.iloc[i], self.df[i]"),
    "Vectors": (
        'table("n", "x", "small")',
        "row = self.df.iloc[i]",
        "whole = row[self.inputs].to_numpy(dtype=np.float32)",
        "whole += 1",
        "return whole, self.df.iloc[i, 1:].values, torch.tensor(row.values), self.df.loc[i, ['n']].values",
    ),
    "Unlabelled": (
        'table("n", "x")',
        "row = self.df.iloc[i]",
        "i = 0",
        "if self.has_labels:",
        '    return row["x"], row["label"]',
        "return [row[name] for name in self.inputs], row['x']",
    ),
}
TRAPS = {
    "Dates": ("column of type `datetime", 'table("n", "day")', 'return self.df.iloc[i]["day"].year'),
    "Nullable": ("column of type `Int64`", 'table("maybe")', 'return self.df["maybe"].iloc[i]'),
    "Twice": ("labels repeat", 'table("n").set_axis([0, *range(23)])', 'return self.df.loc[i % 20 + 1, "n"]'),
    "Whole": ("as a whole", 'table("n", "x")', "row = self.df.iloc[i]", "return dict(row)"),
    "Named": ("as a whole", 'table("n", "x")', "return self.df.iloc[i].name"),
    "Replaced": ("may replace `df`", 'table("n")', 'return self.df.iloc[i]["n"]'),
    "Written": ("may change the dataset", 'pd.DataFrame({"n": range(24)})', 'return self.df.iloc[i]["n"]'),
    "Sorted": ("may change the table", 'pd.DataFrame({"m": range(24)})', 'return self.df.iloc[i]["m"]'),
}


@pytest.fixture
def any_share(monkeypatch):
    """Many forms share one script, so each is a small part of its time."""
    monkeypatch.setattr(slow_sample, "SMALLEST_SHARE", 0)
    monkeypatch.setattr(slow_sample, "SMALLEST_ROUGH_SHARE", 0)


def probe_of(lab, classes, workers=0, each_epoch=""):
    members = "".join(f"{name.lower()} = parts.{name}()\n" for name in classes)
    members += f"members = [{', '.join(map(str.lower, classes))}]"
    parts = TABLE + "".join(dataset(name, *code) for name, code in classes.items())
    return lab.probe(TRAIN.format(members=members, workers=workers, each_epoch=each_epoch), parts_py=parts)


def test_rows_become_arrays_of_the_same_values_and_types_also_behind_workers(lab, any_share):
    probe = probe_of(lab, FORMS, workers=1)
    diagnosis = probe.diagnose("slow-sample")
    assert [each.declined for each in diagnosis.findings] == [None] * len(FORMS)
    fix = as_one_fix([each.alternatives[0] for each in diagnosis.candidates])
    patched = probe.patched(fix, "parts.py")
    assert "iloc[i" not in patched and ".loc[i" not in patched
    (lab.folder / "after.py").write_text(patched)
    before, after = (runpy.run_path(str(lab.folder / name)) for name in ("parts.py", "after.py"))
    for name in FORMS:
        old, new = before[name](), after[name]()
        assert [repr(new[i]) for i in (0, 5, 5, 23)] == [repr(old[i]) for i in (0, 5, 5, 23)], name
    assert probe.gate(fix).effect == "exact"


def test_tables_that_arrays_cannot_stand_in_for_get_advice(lab, any_share):
    late = 'replaced.df = parts.table("n")[::-1]; written.df.loc[0, "n"] = 9; sorted.df.sort_index(inplace=True)'
    probe = probe_of(lab, {name: trap[1:] for name, trap in TRAPS.items()}, each_epoch=f"if epoch == 3: {late}")
    findings = sorted(probe.findings("slow-sample"), key=lambda each: each.line)
    assert len(findings) == len(TRAPS)
    for finding, (reason, *_) in zip(findings, TRAPS.values(), strict=True):
        assert reason in (finding.declined or "") and finding.advice


def test_the_cause_ranks_before_the_stall(lab):
    slow = ('table("n", "word")', 'return [self.df.iloc[i]["n"] for _ in range(60)][0]')
    rules = choose(["loader-stall", "repeated-transform", "slow-sample"], [])
    diagnosis = diagnose(rules, probe_of(lab, {"Slow": slow}).evidence)
    assert diagnosis.findings[0].rule == diagnosis.candidates[0].rule == "slow-sample"
    assert "loader-stall" in [each.rule for each in diagnosis.findings]


OTHER_KINDS = """
import json, pathlib, random
import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader

def encode(text):
    return [len(word) for word in text.split()]

def noisy(text):
    return [len(text), random.randrange(9)]

def tensor_of(items):
    return torch.tensor(items)  # either

class Items(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, i):
        with open("all.json") as file:  # reopened
            number = json.load(file)[i]
        own = np.loadtxt(f"rows/{i}.txt")  # reparsed
        pathlib.Path(f"rows/{i}.txt").read_bytes()
        tokens = encode(f"the text of sample {i}")  # text
        noisy(f"the text of sample {i}")
        return np.full(8, number + own.sum() + sum(tokens), "float32") / 100

def collate(samples):
    return torch.tensor(samples) + torch.FloatTensor([each * 2.0 for each in samples])  # arrays

loader = DataLoader(Items(), batch_size=4, collate_fn=collate)
frame = pd.DataFrame({"n": range(300)})
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for epoch in range(3):
    others = []
    for user in range(2000):
        others.append(random.randrange(100))  # sampling
    total = sum([row.n for _, row in frame.iterrows()])  # rows
    for x in loader:
        shift = tensor_of([np.ones(8, "float32")] * 4) + tensor_of([0.5])
        optimizer.zero_grad()
        model(x + shift).square().mean().backward()
        optimizer.step()
    pathlib.Path("state.json").write_text(str(epoch))
    pathlib.Path("state.json").read_text()
"""


def test_each_other_kind_is_named_at_its_line_and_work_that_is_needed_is_not(lab, any_share):
    files = {f"rows__{i}_txt": f"{i} 1" for i in range(24)}
    probe = lab.probe(OTHER_KINDS, all_json=str(list(range(24))), **files)
    lines = OTHER_KINDS.lstrip().splitlines()
    found = {lines[each.line - 1].partition("  # ")[2]: each for each in probe.findings("slow-sample")}
    assert "different types" in found.pop("either").declined
    assert {kind: each.title for kind, each in found.items()} == slow_sample.TITLES
    fix = probe.fix("slow-sample")
    assert "torch.tensor(np.array(samples)) + torch.FloatTensor(np.array([each" in probe.patched(fix)
    assert probe.gate(fix).effect == "exact"
