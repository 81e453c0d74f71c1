"""Each fix that makes a job fit, and the scripts that it would ruin. The limit is always far too low."""

import pytest

LIMIT = 100 * 10**6

SCRIPT = """
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.extra = nn.Conv1d(8, 8, 1), {extra}

    def forward(self, x):
        {in_block}
        return x + torch.tanh(self.extra(self.mix(torch.sin(x)))).square()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(6)), nn.Linear(8, 3)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(dim=2))


model = {model}
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
batches = list(zip(torch.randn(21, 8, 400).split(8), torch.randint(3, (21,)).split(8)))
for epoch in range(3):
    total = right = 0
    for x, y in batches:
        out = model(x)
        # How far off it is.
        loss = {loss}
        right += (out.argmax(1) == y).sum().item()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        total += loss.item()
    print(f"{{total:.4f}}", right)
    {later}
"""
PLAIN = {
    "extra": "nn.Identity()",
    "in_block": "pass",
    "model": "Net()",
    "loss": "F.cross_entropy(out, y)",
    "later": "pass",
}


def probed(lab, **changes):
    return lab.probe(SCRIPT.format(**PLAIN | changes), memory_bytes=LIMIT)


def passes(probe, rule, alternative=0):
    assert probe.diagnose(rule).candidates, [each.declined for each in probe.findings(rule)]
    fix = probe.diagnose(rule).candidates[0].alternatives[alternative]
    result = probe.gate(fix)
    assert result.passed, ([check for check in result.checks if not check.passed], probe.patched(fix))
    return probe.patched(fix)


def declined(probe, rule):
    (finding,) = probe.findings(rule)
    return finding.declined


def test_the_peak_is_booked_to_its_moment_kinds_and_lines_and_the_batch_is_split(lab):
    probe = probed(lab)
    (use,) = probe.evidence.profile.memory_use
    peak, one = use.peaks[0], 8 * 8 * 400 * 4
    assert peak.moment == "backward" and use.reached_end
    assert 17 * one <= peak.kinds["activations"] <= 19 * one and peak.kinds["data"] == 21 * 8 * 400 * 4
    largest = peak.holders[0]
    assert (largest.kind, largest.shape, largest.site.line) == ("activations", [8, 8, 400], 15)
    assert [moment for moment, _ in use.step[:: len(use.step) - 1]] == ["forward", "backward"]

    patched = passes(probe, "micro-batches")
    assert "        optimizer.zero_grad()\n        # The batch" in patched and "            # How far off" in patched
    assert "out = model(x[rows])" in patched and "out = torch.cat(out_parts)" in patched
    assert "for block in self.blocks[:2]:" in passes(probe, "checkpoint-blocks", 1), "only as many as it takes"


@pytest.mark.thorough
def test_a_step_in_one_line_is_split_and_a_block_whose_second_output_is_dropped_is_checkpointed(lab):
    script = SCRIPT.format(**PLAIN | {"in_block": "wide = (x[:, :1].mT * x[:, :1]).softmax(-1); x = x @ wide"})
    script = script.replace(".square()", ".square(), wide").replace("x = block(x)", "x, _ = block(x)")
    script = script.replace(
        "zero_grad()\n        loss.backward()", "zero_grad(); loss.backward(); print(f'{loss:.3f}')"
    )
    probe = lab.probe(script, memory_bytes=LIMIT)
    assert "(share * loss).backward()\n" in passes(probe, "micro-batches")
    assert "checkpoint" in passes(probe, "checkpoint-blocks")


def test_batch_norm_rules_out_parts_and_keeps_its_statistics_under_checkpointing(lab):
    probe = probed(lab, extra="nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.1))")
    assert "BatchNorm" in declined(probe, "micro-batches")
    assert "buffers_kept" in passes(probe, "checkpoint-blocks", -1)


def test_a_flat_sequence_is_cut_where_no_layer_overwrites_its_input(lab):
    layers = "(nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8), nn.ReLU(inplace=True))"
    model = f"nn.Sequential(*(a for _ in range(8) for a in {layers}), nn.Flatten(), nn.Linear(3200, 3))"
    assert "functools.partial(in_segments, model, 6)" in passes(probed(lab, model=model), "checkpoint-blocks")


@pytest.mark.parametrize(
    "loss",
    [
        "F.cross_entropy(out, y, weight=torch.tensor([1.0, 2, 3]))",
        "F.cross_entropy(out, y).sqrt()",
        "out[y >= 0].square().mean()",
        "out.square().sum() / (out > 0).sum().float()",
    ],
)
@pytest.mark.thorough(after=2)
def test_a_loss_that_is_no_plain_mean_is_not_split(lab, loss):
    assert "no plain mean" in declined(probed(lab, loss=loss), "micro-batches")


@pytest.mark.parametrize(
    ("loss", "written"),
    [
        ("(out.square().sum(1) * (y < 2)).sum() / (y < 2).sum().clamp(min=1)", "divisor = (y < 2).sum().clamp(min=1)"),
        ("F.cross_entropy(out, y, reduction='sum') / len(x)", "divisor = len(x)"),
        ("0.1 * F.cross_entropy(out, y, reduction='sum')", "            loss.backward()"),
        ("F.cross_entropy(out, y) + out.square().sum() / out.size(0)", "(share * loss).backward()"),
        (
            "0\n        mask = y.ne(2).float()\n        cost = F.cross_entropy(out, y, reduction='none')\n"
            "        loss = (cost * mask).sum() / mask.sum()",
            "cost * mask[rows]",
        ),
    ],
)
@pytest.mark.thorough(after=1)
def test_a_sum_is_split_and_divided_by_the_count_of_the_whole_batch(lab, loss, written):
    probe = lab.probe(SCRIPT.format(**PLAIN | {"loss": loss}).replace("loss = 0\n", "\n"), memory_bytes=LIMIT)
    assert written in passes(probe, "micro-batches")


def test_samples_that_meet_only_in_a_late_epoch_fail_the_gate_and_a_block_that_counts_is_not_run_twice(lab):
    probe = probed(lab, in_block="x = x - x.mean(0) if epoch == 2 else x")
    assert not probe.gate(probe.fix("micro-batches")).passed
    probe = probed(lab, in_block="self.calls = 1")
    assert all("changes `self.calls`" in declined(probe, rule) for rule in ("checkpoint-blocks", "micro-batches"))


def test_labels_that_a_rare_batch_may_ignore_and_a_model_that_is_saved_whole_are_left_alone(lab):
    model = "nn.Sequential(*(Block() for _ in range(6)), nn.Flatten(), nn.Linear(3200, 3))"
    probe = probed(lab, model=model, later="if epoch == 9: y[0] = -100; torch.save(model, 'all.pt')")
    assert "may mark labels as ignored" in declined(probe, "micro-batches")
    assert "saves the whole model" in declined(probe, "checkpoint-blocks")


LANGUAGE = """
import torch
from torch import nn

torch.manual_seed(0)
tokens = torch.randint(1, 900, (12, 21))
tokens[torch.arange(21) >= torch.randint(5, 21, (12, 1))] = 0
tokens[:2] = 0
embed, head = nn.Embedding(900, 8), nn.Linear(8, 900)
criterion = nn.CrossEntropyLoss(ignore_index=0, label_smoothing={smoothing})
optimizer = torch.optim.Adam([*embed.parameters(), *head.parameters()])
for epoch in range(2):
    for batch in tokens.split(4):
        logits = head(embed(batch[:, :-1]))
        loss = criterion(logits.view(-1, logits.size(-1)), batch[:, 1:].reshape(-1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"{{loss:.4f}}"{also})
"""


def test_ignored_labels_are_counted_over_the_whole_batch(lab):
    probe = lab.probe(LANGUAGE.format(smoothing=0, also=""), memory_bytes=LIMIT)
    update = next(peak for peak in probe.evidence.overweight.peaks if peak.moment == "update")
    logits = [each for each in update.holders if each.kind == "activations" and each.shape[-1] == 900]
    assert [each.count for each in logits] == [1], "no earlier step's logits are kept"
    assert "(batch[rows][:, 1:] != 0).sum() / (batch[:, 1:] != 0).sum()" in passes(probe, "micro-batches")
    patched = passes(probe, "loss-in-chunks", -1)
    assert "embed(batch[:, :-1]).flatten(0, -2)," in patched and "M_MMAP_THRESHOLD" in patched


def test_logits_that_are_read_elsewhere_stay_whole(lab):
    probe = lab.probe(LANGUAGE.format(smoothing=0.1, also=", logits.max()"), memory_bytes=LIMIT)
    assert "reads the logits too" in declined(probe, "loss-in-chunks")


EVALUATION = """
if epoch == 2:
        {mode}
        with torch.no_grad():
            print(model(torch.randn(600, 8, 400)).argmax(1).sum())
""".strip()


def test_a_late_evaluation_is_split_unless_its_rows_depend_on_each_other(lab):
    probe = probed(lab, extra="nn.BatchNorm1d(8)", later=EVALUATION.format(mode="model.eval()"))
    assert probe.evidence.profile.memory_use[0].peaks[0].moment == "evaluation"
    assert "torch.cat([model(part).argmax(1) for part in " in passes(probe, "evaluation-in-chunks")
    probe = probed(lab, extra="nn.BatchNorm1d(8)", later=EVALUATION.format(mode="pass"))
    assert "another result" in declined(probe, "evaluation-in-chunks")


@pytest.mark.thorough
def test_an_evaluation_that_returns_a_tuple_and_builds_a_graph_is_split_too(lab):
    later = "model.eval(); scores, means = model(torch.randn(600, 8, 400)); print(scores[7], means[9]); model.train()"
    script = SCRIPT.format(**PLAIN | {"later": later}).replace("out = model(x)", "out, _ = model(x)")
    probe = lab.probe(script.replace("x.mean(dim=2))", "x.mean(dim=2)), x.mean((1, 2))"), memory_bytes=LIMIT)
    assert "tuple(map(torch.cat, zip(*[model(part) for" in passes(probe, "evaluation-in-chunks")


DATA = """
import torch
from torch import nn

torch.manual_seed(0)
series = torch.randint(255, (30_000, 4), dtype=torch.uint8){widened}
data = {made}
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
for epoch in range(2):
    for step in range(4):
        loss = model(data[torch.randint(len(data), (8,))]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"{{loss:.4f}}")
    {later}
"""
WINDOWS = {"widened": ".float()", "made": "torch.stack([series[i : i + 250] for i in range(len(series) - 250)])"}


def test_windows_become_a_view_unless_something_writes_into_them(lab):
    probe = lab.probe(DATA.format(**WINDOWS, later="pass"), memory_bytes=LIMIT)
    assert "data = stack_without_copy([series[i" in passes(probe, "lean-dataset")
    probe = lab.probe(DATA.format(**WINDOWS, later="if epoch == 9: data[0] += 1"), memory_bytes=LIMIT)
    assert "in place" in declined(probe, "lean-dataset")


CUT = """
import numpy as np
def cut(values):
    windows = []
    for start in {starts}:
        windows.append(values[start : start + 500])
    return torch.from_numpy(np.array(windows))
"""


@pytest.mark.parametrize("starts", ["range(0, 29_500, 2)", "[*range(9_000), *range(9_005, 15_000)]"])
@pytest.mark.thorough(after=1)
def test_windows_from_a_loop_become_a_view_if_they_are_evenly_spaced(lab, starts):
    script = CUT.format(starts=starts) + DATA.format(widened=".float()", made="cut(series.numpy())", later="pass")
    assert "array_without_copy(windows)" in passes(lab.probe(script, memory_bytes=LIMIT), "lean-dataset")


@pytest.mark.thorough
def test_bytes_in_a_tensor_dataset_are_converted_by_a_subclass(lab):
    made = "series.float() / 255\nsamples = torch.utils.data.TensorDataset(series, data)"
    script = DATA.format(widened=".repeat(250, 1)", made=made, later="print(samples[epoch][1].sum())")
    assert "sample[1] = sample[1].float() / 255" in passes(lab.probe(script, memory_bytes=LIMIT), "lean-dataset")


def test_bytes_are_converted_when_they_are_fetched(lab):
    probe = lab.probe(
        DATA.format(widened=".repeat(250, 1)", made="series.float() / 255", later="pass"), memory_bytes=LIMIT
    )
    assert "model(data[torch.randint(len(data), (8,))].float() / 255)" in passes(probe, "lean-dataset")


TRAINER = """
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(0)
tokens = torch.randint(1, 900, (20, 21))
labels = tokens.masked_fill(torch.arange(21) >= torch.randint(2, 21, (20, 1)), -100)
config = GPT2Config(vocab_size=900, n_embd=8, n_layer=1, n_head=1, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
arguments = TrainingArguments("out", per_device_train_batch_size=8, num_train_epochs=2, logging_steps=1, report_to=[])
rows = [{"input_ids": each, "labels": own} for each, own in zip(tokens, labels)]
trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows)
trainer.train()
"""


@pytest.mark.thorough
def test_the_trainer_splits_batches_with_unequal_labels_and_a_short_last_one(lab):
    assert "trainer = TrainerInParts(GPT2" in passes(lab.probe(TRAINER, memory_bytes=LIMIT), "micro-batches", 1)
