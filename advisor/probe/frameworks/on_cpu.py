"""Lets a trainer that demands a GPU start in a preview, with the preview's device as its own."""

import sys
from functools import partial
from typing import Any

from ..hooks.imports import when_imported, wrap
from .lightning import PACKAGES

AUTOCASTERS = (*PACKAGES, "accelerate")
"""They leave all casting to autocast, so their models still run when it is off. Fabric casts inputs itself."""


def install(device: Any, ranks: int) -> None:
    for package in PACKAGES:
        when_imported(f"{package}.trainer.connectors.accelerator_connector", partial(_lightning, device, ranks))
    when_imported("transformers.training_args", partial(_training_arguments, device))
    when_imported("accelerate.accelerator", partial(_accelerator, device))


def is_a_trainers_autocast() -> bool:
    """Call from the replacement of autocast's constructor."""
    return bool(sys._getframe(3).f_globals.get("__name__", "").startswith(AUTOCASTERS))


def _lightning(device: Any, ranks: int, module: Any) -> None:
    @wrap(module._AcceleratorConnector, "__init__")
    def _(init: Any, connector: Any, **options: Any) -> None:
        if options.get("accelerator") == "cpu":
            init(connector, **options)
            return
        init(connector, **options | {"accelerator": "cpu", "devices": ranks, "sync_batchnorm": False})
        if hasattr(connector.strategy, "_root_device"):
            connector.strategy._root_device = device
        else:
            connector.strategy.parallel_devices = [device] * ranks


def _training_arguments(device: Any, module: Any) -> None:
    module.is_torch_bf16_gpu_available = module.is_torch_tf32_available = lambda: True
    _answer_with(device, module.TrainingArguments)


def _accelerator(device: Any, module: Any) -> None:
    _answer_with(device, module.Accelerator)

    @wrap(module.Accelerator, "__init__")
    def _(init: Any, *args: Any, **options: Any) -> None:
        # On a CPU, Accelerate opens an autocast only for bf16.
        init(*args, **options | ({"mixed_precision": "bf16"} if options.get("mixed_precision") == "fp16" else {}))


def _answer_with(device: Any, owner: Any) -> None:
    real = owner.device.fget
    owner.device = property(lambda self: device if real(self).type == "cpu" else real(self))
