"""Lightning, the Hugging Face Trainer and Accelerate, for real. test_frameworks_on_gpu.py has their GPU fixes."""

from dataclasses import replace

import pytest
import torch

from advisor.launch.launcher import PRELOADABLE, Launcher
from advisor.model.base import Site
from advisor.model.device import Preview, WouldBe
from advisor.testing import Lab
from advisor_rules.kernels._mixed_setting import switch_on
from framework_scripts import ACCELERATE, LIGHTNING, SLOW_DATA, TRAINER

pytestmark = pytest.mark.slow

for package in ("lightning", "pytorch_lightning", "transformers", "accelerate"):
    pytest.importorskip(package)


@pytest.fixture(scope="module")
def launcher():
    """The tier that asks most of a framework. Other files run the same frameworks under the default one."""
    with Launcher("landlock", timeout=120) as shared:
        shared.preload([*PRELOADABLE[:3], "lightning", "pytorch_lightning", "transformers.trainer", "accelerate"])
        yield shared


def probed(launcher, folders, script, **options):
    return Lab(launcher, folders.mktemp("script")).probe(script, parts_py=SLOW_DATA, **options)


@pytest.fixture(scope="module")
def lightning(launcher, tmp_path_factory):
    options = "max_epochs=30, check_val_every_n_epoch=10, accumulate_grad_batches=2"
    script = LIGHTNING.format(package="lightning.pytorch", count=4000, options=options, saving='monitor="val"')
    script = script.replace("Task.load_from_checkpoint(best.best_model_path)", "print(best.best_model_path)")
    return probed(launcher, tmp_path_factory, script)


@pytest.fixture(scope="module")
def trainer(launcher, tmp_path_factory):
    arguments = (
        'Arguments("out", max_steps=6000, per_device_train_batch_size=2, gradient_accumulation_steps=2, '
        'eval_strategy="steps", eval_steps=2000, save_steps=2000, optim="adamw_torch", push_to_hub=True, '
        'hub_model_id="nobody/nothing")'
    )
    return probed(launcher, tmp_path_factory, TRAINER.format(arguments=arguments, count=4000))


@pytest.fixture(scope="module")
def accelerate(launcher, tmp_path_factory):
    return probed(launcher, tmp_path_factory, ACCELERATE)


def as_if_on_a_gpu(probe):
    work = WouldBe(site=Site(file="train.py", line=1), name="linear", calls_per_step=1)
    return probe.pretending(preview=Preview(fp32_math=[work]))


def with_a_slow_update(probe):
    """The share of the update in a step, which decides whether fusing is worth a trial, is not left to the clock."""
    steady = [step.model_copy(update={"phases": step.phases | {"update": 1.0}}) for step in probe.evidence.plan.steady]
    live = replace(probe.evidence.live, plan=probe.evidence.plan.model_copy(update={"steady": steady}))
    return replace(probe, evidence=replace(probe.evidence, probed=live))


def passes(probe, fix):
    result = probe.gate(fix)
    assert result.passed, [check for check in result.checks if not check.passed]
    return {check.name: check.detail for check in result.checks}


def test_lightning_has_a_length_and_reaches_validation_saving_and_the_end(lightning):
    plan, survey = lightning.evidence.plan, lightning.evidence.survey
    assert (plan.epochs, plan.steps_per_epoch, plan.job_steps, plan.cycle) == (30, 1000, 30000, 2)
    assert plan.regular_epochs
    assert survey.ended == "completed"
    assert survey.loaders[0].passes > 1 and survey.loaders[1].passes > 1
    assert any("net.body.0.weight" in name for name in survey.checkpoints[0])


def test_the_ledger_counts_what_a_trainer_does_later_than_the_scout_gets(lightning, trainer):
    # The Trainer's script evaluates once more, after training.
    for probe, times in ((lightning, [30000, 3, 3]), (trainer, [6000, 4, 3])):
        rows = {row.part: row for row in probe.evidence.profile.ledger.rows}
        assert [rows[part].times for part in ("steps", "evaluation", "saving")] == times
        assert rows["evaluation"].seconds >= 3 * 8 * 0.005
        assert rows["data"].lines[0].code == "time.sleep(0.005)"


@pytest.mark.thorough
def test_lightning_workers_are_set_where_the_data_module_gets_them(lightning):
    fix = lightning.fix("loader-stall")
    assert f"Data(workers={fix.workers})" in lightning.patched(fix)
    assert "persistent_workers=self.workers > 0" in lightning.patched(fix)
    checks = passes(lightning, fix)
    assert "ran to its end" in checks["Runs"]
    assert "files (0)" not in checks["Output"]


def test_the_gate_sees_gradients_made_in_lightnings_closure(lightning):
    run = lightning.bench().gate.run(lightning.evidence.job)
    assert run.parameters and all(moved.gradient.norm for moved in run.updates[1].parameters.values())


@pytest.mark.thorough
def test_the_older_import_with_max_steps_and_a_checkpoint_that_was_not_due(lab):
    options, saving = "max_steps=2500, detect_anomaly=True", "every_n_train_steps=2000"
    script = LIGHTNING.format(package="pytorch_lightning", count=2000, options=options, saving=saving)
    probe = lab.probe(script, parts_py=SLOW_DATA)
    plan = probe.evidence.plan
    assert (plan.job_steps, plan.loops["trainer|validation"].role, plan.uncut_loops) == (2500, "beside", [])
    assert probe.evidence.survey.ended == "completed"
    fix = probe.fix("debug-left-on")
    assert "detect_anomaly=False" in probe.patched(fix)
    passes(probe, fix)
    comparison = probe.bench().comparison([], [fix])
    comparison.add_pair()
    assert comparison.measurement().unit == "epoch"


def test_the_trainer_has_a_length_and_reaches_evaluation_and_saving_before_they_are_due(trainer):
    plan, survey = trainer.evidence.plan, trainer.evidence.survey
    assert (plan.epochs, plan.steps_per_epoch, plan.job_steps) == (6, 1000, 6000)
    assert survey.ended == "completed"
    assert any("/body.0.weight" in name for saved in survey.checkpoints for name in saved)
    assert sum(loader.passes for loader in survey.loaders if not loader.in_step) >= 3


@pytest.mark.thorough
def test_trainer_workers_and_optimizer_go_into_the_arguments(trainer):
    fix = trainer.fix("loader-stall")
    assert f"dataloader_num_workers={fix.workers}" in trainer.patched(fix)
    assert "dataloader_persistent_workers=True" in trainer.patched(fix)
    passes(trainer, fix)
    fused = with_a_slow_update(trainer).fix("unfused-optimizer")
    assert 'optim="adamw_torch_fused"' in trainer.patched(fused)
    passes(trainer, fused)


@pytest.mark.thorough
def test_parsed_arguments_get_a_changed_command(lab):
    script = TRAINER.format(arguments="HfArgumentParser(Arguments).parse_args_into_dataclasses()[0]", count=32)
    probe = lab.probe(script, ["--output_dir", "out", "--dataloader_num_workers", "0"], parts_py=SLOW_DATA)
    fix = probe.fix("loader-stall")
    assert not fix.edits
    assert fix.options == {"--dataloader_num_workers": str(fix.workers), "--dataloader_persistent_workers": "True"}
    passes(probe, fix)
    assert as_if_on_a_gpu(probe).fix("amp").options == {"--bf16": "True"}


def test_arguments_from_a_file_are_changed_in_it(lab):
    script = TRAINER.format(arguments='HfArgumentParser(Arguments).parse_json_file("run.json")[0]', count=32)
    probe = lab.probe(script, parts_py=SLOW_DATA, run_json='{\n  "output_dir": "out"\n}\n')
    fix = probe.fix("loader-stall")
    assert f'"out",\n  "dataloader_num_workers": {fix.workers},\n' in probe.patched(fix, "run.json")
    assert "run.json cannot say" in as_if_on_a_gpu(probe).findings("amp")[0].declined


def test_a_prepared_loader_is_changed_where_the_script_built_it(accelerate):
    assert len(accelerate.evidence.survey.loaders) == 1
    fix = accelerate.fix("loader-stall")
    patched = "".join(accelerate.patched(fix).split())
    assert f"shuffle=True,num_workers={fix.workers},persistent_workers=True" in patched, patched
    assert "files (0)" not in passes(accelerate, fix)["Output"]


@pytest.mark.parametrize("name", ["accelerate", "lightning"])
@pytest.mark.thorough(after=1)
def test_the_gate_sees_the_frameworks_bf16_and_it_is_not_proposed_again(request, launcher, name):
    probe = request.getfixturevalue(name)
    fix = switch_on(probe.evidence, probe.evidence.framework, "cpu", "bfloat16")
    bench = probe.bench()
    result = bench.check([], fix)
    assert (result.passed, result.effect) == (True, "precision"), [each for each in result.checks if not each.passed]
    after = bench.gate.run(bench.job([fix])).frameworks
    assert as_if_on_a_gpu(probe.pretending(frameworks=after)).state("amp") == "passed"


@pytest.mark.parametrize("name", ["lightning", "trainer", "accelerate"])
def test_the_frameworks_own_work_is_no_finding(request, launcher, name):
    probe = request.getfixturevalue(name)
    for rule in ("needless-grad", "retained-graph", "rnn-history", "forced-cleanup", "debug-left-on", "legacy-api"):
        assert not probe.findings(rule)
    assert probe.evidence.survey.faults == []


def as_if_distributed(probe, **given):
    options = {"find_unused_parameters": True, "gradient_as_bucket_view": False}
    survey, framework = probe.evidence.survey, probe.evidence.framework
    models = [each.model_copy(update={"ddp": options, "layers": ["DistributedDataParallel"]}) for each in survey.models]
    frameworks = [framework.model_copy(update={"given": framework.given | given})]
    return probe.pretending({"world_size": 2}, models=models, frameworks=frameworks)


@pytest.mark.parametrize("name", ["lightning", "trainer", "accelerate"])
def test_a_framework_that_accumulates_needs_no_no_sync(request, launcher, name):
    assert as_if_distributed(request.getfixturevalue(name)).state("ddp-no-sync") == "passed"


def test_the_search_for_unused_parameters_is_a_strategy_in_lightning(lightning):
    fix = as_if_distributed(lightning, strategy="ddp_find_unused_parameters_true").fix("ddp-options")
    assert 'strategy="ddp"' in lightning.patched(fix)


def test_trackers_that_cannot_be_switched_off_are_left_out(lab):
    script = """
        from accelerate import Accelerator
        from accelerate.utils import LoggerType
        from parts import Net, Slow
        from transformers import Trainer, TrainingArguments
        from transformers.integrations import TrackioCallback

        class Remote(TrackioCallback):
            def __init__(self):
                pass

            def on_train_begin(self, *args, **kwargs):
                raise RuntimeError("it would have connected")

        args = TrainingArguments("out", use_cpu=True)
        Trainer(Net(), args, train_dataset=Slow(16), callbacks=[Remote()]).train()
        accelerator = Accelerator()
        accelerator.log_with = [LoggerType.AIM]
        accelerator.init_trackers("run")
        assert not accelerator.trackers
    """
    assert lab.probe(script, parts_py=SLOW_DATA).evidence.survey.ended == "completed"


DEMANDS_LIGHTNING = """
    import lightning, torch
    from parts import Net, Slow

    class Model(Net, lightning.LightningModule):
        def training_step(self, batch, index):
            return self(**batch)["loss"] * batch["x"].max().item()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    trainer = lightning.Trainer({options}, max_epochs=2, logger=False)
    trainer.fit(Model(), torch.utils.data.DataLoader(Slow(12)))
"""
DEMANDS_TRAINER = """
    import transformers
    from parts import Net, Slow

    class Model(Net):
        def forward(self, x, labels):
            return super().forward(x * x.max().item(), labels)

    arguments = transformers.TrainingArguments("out", {options}, per_device_train_batch_size=1, num_train_epochs=2)
    transformers.Trainer(Model(), arguments, train_dataset=Slow(12)).train()
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="a preview needs a machine without a GPU")
@pytest.mark.parametrize(
    ("script", "options", "found"),
    [
        (DEMANDS_LIGHTNING, 'accelerator="gpu", devices=[0], precision="16-mixed"', {"pin-memory"}),
        (DEMANDS_TRAINER, "bf16=True, tf32=True", set()),
    ],
    ids=["lightning", "trainer"],
)
def test_a_trainer_that_demands_a_gpu_is_previewed(lab, script, options, found):
    probe = lab.probe(script.format(options=options), parts_py=SLOW_DATA)
    assert [(sync.site.line, sync.name) for sync in probe.evidence.survey.preview.syncs] == [(6, "item")]
    assert {rule for rule in ("amp", "tf32", "pin-memory") if probe.findings(rule)} == found


@pytest.mark.thorough
def test_lightning_with_two_devices_is_run_as_two_ranks(lab):
    script = LIGHTNING.format(package="lightning.pytorch", count=64, options="max_epochs=3, devices=2", saving="")
    evidence = lab.probe(script, parts_py=SLOW_DATA).evidence
    assert (evidence.job.ranks, evidence.settings.world_size, evidence.plan.epochs) == (2, 2, 3)
    assert evidence.survey.ended == "completed"


@pytest.mark.parametrize("name", ["lightning", "trainer", "accelerate"])
def test_time_inside_a_framework_is_shown_by_module_and_phase(request, launcher, name):
    profile = request.getfixturevalue(name).evidence.profile
    (layer,) = (module for module in profile.modules if module.name.endswith("body.0"))
    assert 0 < layer.forward_ms < profile.phases.forward_ms
    assert 0 < layer.backward_ms < profile.phases.backward_ms
