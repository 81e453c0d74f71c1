"""How torch is set up at the first backward pass, or at the first call of a model if there is none."""

import os
import sys

from ...model.recording import Gpu, Settings
from ..collector import Collector, Event
from ..hooks import machine


class TorchSettings(Collector[Settings | None]):
    name = "settings"
    at_first_call: Settings | None = None
    _at_first_backward: Settings | None = None

    @property
    def training_has_begun(self) -> bool:
        return self._at_first_backward is not None

    def before(self, event: Event) -> None:
        if event.kind == "forward":
            # A pass on the CPU, as to size a layer, may come before the model is moved.
            if not self.at_first_call or (not self.at_first_call.gpu and machine.used_gpus()):
                self.at_first_call = self._read()
        elif event.kind == "backward":
            self._at_first_backward = self._at_first_backward or self._read()

    def result(self) -> Settings | None:
        return self._at_first_backward or self.at_first_call

    def _read(self) -> Settings:
        torch, multiprocessing = self.run.work.torch, sys.modules["multiprocessing"]
        gpu = next((torch.cuda.get_device_properties(index) for index in machine.used_gpus()), None)
        try:
            tf32 = torch.backends.cuda.matmul.allow_tf32
        except RuntimeError:  # the script uses `fp32_precision`, which the older flag cannot express
            tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        return Settings(
            torch=torch.__version__,
            threads=torch.get_num_threads(),
            anomaly=torch.is_anomaly_enabled(),
            cudnn_enabled=torch.backends.cudnn.enabled,
            cudnn_benchmark=torch.backends.cudnn.benchmark,
            deterministic=torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled(),
            tf32=tf32,
            launch_blocking=os.environ.get("CUDA_LAUNCH_BLOCKING") == "1",
            validates_distributions=torch.distributions.Distribution._validate_args,
            start_method=multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0],
            cpu_bf16=bool(torch.backends.mkldnn.is_available() and _has_bf16_units()),
            gpu_available=bool(gpu or torch.cuda.is_available()),
            gpu=gpu and Gpu(name=gpu.name, capability=(gpu.major, gpu.minor), bytes=gpu.total_memory),
            rocm=bool(torch.version.hip),
            world_size=torch.distributed.get_world_size() if distributed else 1,
            backend=str(torch.distributed.get_backend()) if distributed else None,
        )


def _has_bf16_units() -> bool:
    if sys.platform != "linux":
        return False
    with open("/proc/cpuinfo") as cpus:
        return any(word.endswith("bf16") for word in cpus.read(8192).split())
