"""Padding, logits and checkpointing, in the terms of Hugging Face's libraries."""

from dataclasses import replace

import pytest

from advisor.launch.launcher import PRELOADABLE, Launcher
from text_scripts import ANSWERS_BY_HAND, ANSWERS_BY_TRAINER, CLASSIFIER, PARTS

RULES = ("padding", "unlabelled-logits", "needless-checkpointing")


@pytest.fixture(scope="module")
def launcher():
    """Importing `transformers` would take most of each run."""
    with Launcher(None, timeout=120) as shared:
        shared.preload([*PRELOADABLE[:4], "transformers.trainer", "transformers.models.gpt2.modeling_gpt2"])
        yield shared


def test_a_trainer_gets_all_three_fixes(lab):
    probe = lab.probe(ANSWERS_BY_TRAINER, parts_py=PARTS)
    fixes = [probe.fix(rule) for rule in RULES]
    together = replace(fixes[0], edits=[edit for fix in fixes for edit in fix.edits])
    code = probe.patched(together)
    assert 'padding="max_length"' in code, "the labels were lined up with the padded rows"
    assert "data_collator=collate_without_padding" in code and "gradient_checkpointing=False" in code
    assert "trainer = LabelledLogitsTrainer(" in code
    result = probe.gate(together)
    assert result.passed, result.checks


def test_padding_moves_from_a_mapped_tokenizer_to_the_collator(lab):
    probe = lab.probe(CLASSIFIER, parts_py=PARTS)
    fix = probe.fix("padding")
    code = probe.patched(fix)
    assert probe.findings("padding")[0].line == 6 and fix.effect == "random-stream"
    assert "padding=" not in code and "data_collator=DataCollatorWithPadding(tokenizer)" in code


def test_a_loop_of_the_scripts_own_keeps_logits_that_a_later_line_may_read(lab):
    probe = lab.probe(ANSWERS_BY_HAND, parts_py=PARTS)
    assert 'padding="longest"' in probe.patched(probe.fix("padding"))
    assert "checkpointing" not in probe.patched(probe.fix("needless-checkpointing"))
    assert "train.py:24 may read more" in probe.findings("unlabelled-logits")[0].declined
