"""The GPU fixes that go through the settings of Lightning, the Hugging Face Trainer and Accelerate."""

import pytest

from advisor.launch.launcher import PRELOADABLE
from advisor.testing import Lab
from cards import launcher_in
from framework_scripts import ACCELERATE, LIGHTNING, SLOW_DATA, TRAINER

for package in ("lightning", "transformers", "accelerate"):
    pytest.importorskip(package)

pytestmark = pytest.mark.slow

PARTS = SLOW_DATA.replace("time.sleep(0.005)", "pass")
WITH_A_CONVOLUTION = PARTS.replace(
    "torch.nn.Linear(8, 16),", "torch.nn.Unflatten(1, (1, 8)), torch.nn.Conv1d(1, 2, 1), torch.nn.Flatten(),"
)
SCRIPTS = {
    "lightning": LIGHTNING.format(
        package="lightning.pytorch", count=32, options="max_epochs=2", saving='monitor="val"'
    ).replace('accelerator="cpu"', 'accelerator="auto"'),
    "trainer": TRAINER.format(
        arguments='Arguments("out", max_steps=16, per_device_train_batch_size=4, report_to=[])', count=32
    ).replace("self.use_cpu = ", ""),
    "accelerate": ACCELERATE,
}


@pytest.fixture(scope="module")
def gpu_launcher(stand_in):
    with launcher_in(stand_in, [*PRELOADABLE[:3], "lightning", "transformers.trainer", "accelerate"]) as shared:
        yield shared


@pytest.fixture(autouse=True)
def any_kernel_counts(monkeypatch):
    for name in (
        "amp.SMALLEST_KERNEL_SHARE",
        *(f"{rule}.SMALLEST_SHARE" for rule in ("amp", "tf32", "cudnn_benchmark")),
    ):
        monkeypatch.setattr(f"advisor_rules.kernels.{name}", 1e-9)


@pytest.mark.parametrize(
    ("name", "capability", "setting"),
    [
        ("lightning", 80, 'precision="bf16-mixed" if torch.cuda.is_available() else "32-true"'),
        ("lightning", 75, 'precision="16-mixed" if torch.cuda.is_available() else "32-true"'),
        ("trainer", 80, "bf16=torch.cuda.is_available()"),
        ("trainer", 75, "fp16=torch.cuda.is_available()"),
        ("accelerate", 80, 'mixed_precision="bf16" if torch.cuda.is_available() else None'),
        ("accelerate", 75, 'mixed_precision="fp16" if torch.cuda.is_available() else None'),
    ],
)
@pytest.mark.thorough(after=1)
def test_mixed_precision_is_the_frameworks_setting(gpu_lab, name, capability, setting):
    card = f"\n    import os; os.environ['STUBCUDA_SM'] = '{capability}'"
    probe = gpu_lab.probe(card + SCRIPTS[name], parts_py=PARTS)
    assert not probe.evidence.on_cpu and not probe.evidence.survey.faults
    patched = probe.proven("amp")
    assert setting in patched and "autocast" not in patched


@pytest.mark.thorough
def test_the_trainers_patches_also_run_without_a_gpu(gpu_lab, launcher):
    probe = gpu_lab.probe(SCRIPTS["trainer"], parts_py=PARTS)
    fixes = [probe.fix("tf32"), probe.fix("amp")]
    assert "tf32=transformers.utils.is_torch_tf32_available()" in probe.patched(fixes[0])
    assert probe.gate(fixes[0]).passed
    patched = probe.evidence.project.patched([edit for fix in fixes for edit in fix.edits])["train.py"]
    on_cpu = Lab(launcher, gpu_lab.folder).probe(train_py=patched)
    assert on_cpu.evidence.on_cpu and not on_cpu.evidence.survey.preview


def test_lightning_switches_benchmark_mode_on_itself(gpu_lab):
    patched = gpu_lab.probe(SCRIPTS["lightning"], parts_py=WITH_A_CONVOLUTION).proven("cudnn-benchmark")
    assert "benchmark=True" in patched and "cudnn" not in patched
