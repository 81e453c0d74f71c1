"""Which framework runs the training, where its settings are given, and what they are."""

from collections.abc import Callable
from typing import Any

from ..faults import hook_library
from ..imports import wrap
from ..sites import Sites
from .lightning import FABRIC_PACKAGES, PACKAGES
from .supply import stack_outside, supply_of

Fact = dict[str, Any]
FULL_PRECISIONS = ("32-true", "32", "no")
WATCHED = (
    *("precision", "mixed_precision", "bf16", "fp16", "tf32", "torch_compile", "optim", "use_cpu"),
    *("benchmark", "deterministic", "detect_anomaly", "strategy", "ddp_find_unused_parameters"),
)
"""The settings that a fix may change. No others are recorded, since some hold tokens."""


class Owners:
    def __init__(self, sites: Sites) -> None:
        self.sites = sites
        self.in_use: list[Fact] = []
        self._built: dict[int, tuple[Any, Fact]] = {}
        for package in PACKAGES:
            hook_library(package, self._watch_lightning)
        for package in FABRIC_PACKAGES:
            hook_library(package, self._watch_fabric)
        hook_library("transformers.trainer", self._watch_trainer)
        hook_library("transformers.training_args", self._watch_arguments)
        hook_library("accelerate.accelerator", self._watch_accelerate)

    def place_of(self, settings: Any) -> Fact:
        """The stack and the supply of the call that made a framework's settings."""
        _, fact = self._built.get(id(settings), (None, {"stack": self.sites.stack(), "supply": {"kind": "library"}}))
        return {"stack": fact["stack"], "supply": fact["supply"]}

    def _watch_lightning(self, package: Any) -> None:
        def describe(trainer: Any) -> tuple[Any, Fact]:
            return trainer, {"precision": trainer.precision, "clips": bool(trainer.gradient_clip_val)}

        self._note_building(package.Trainer, "__init__")
        self._note_use("lightning", package.Trainer, ("fit", "validate", "test", "predict"), describe)

    def _watch_fabric(self, package: Any) -> None:
        def describe(fabric: Any) -> tuple[Any, Fact]:
            return fabric, {"precision": fabric._precision.precision}

        self._note_building(package.Fabric, "__init__")
        self._note_use("fabric", package.Fabric, ("setup", "setup_module"), describe)

    def _watch_arguments(self, module: Any) -> None:
        self._note_building(module.TrainingArguments, "__post_init__")

    def _watch_trainer(self, module: Any) -> None:
        def describe(trainer: Any) -> tuple[Any, Fact]:
            args = trainer.args
            return args, {"precision": "bf16" if args.bf16 else trainer.accelerator.mixed_precision}

        self._note_use("transformers", module.Trainer, ("train", "evaluate", "predict"), describe)

    def _watch_accelerate(self, module: Any) -> None:
        def describe(accelerator: Any) -> tuple[Any, Fact]:
            return accelerator, {"precision": accelerator.mixed_precision}

        self._note_building(module.Accelerator, "__init__")
        self._note_use("accelerate", module.Accelerator, ("prepare_model",), describe)

    def _note_building(self, owner: Any, constructor: str) -> None:
        @wrap(owner, constructor)
        def _(build: Any, settings: Any, *args: Any, **kwargs: Any) -> None:
            given = kwargs if constructor == "__init__" else vars(settings)
            fact = {
                "stack": stack_outside(self.sites, settings),
                "supply": supply_of(self.sites, settings),
                "given": {name: _plain(given[name]) for name in WATCHED if name in given and _is_plain(given[name])},
            }
            self._built[id(settings)] = settings, fact
            build(settings, *args, **kwargs)

    def _note_use(self, name: str, owner: Any, methods: tuple[str, ...], describe: Callable[[Any], Any]) -> None:
        def use(method: Any, subject: Any, *args: Any, **kwargs: Any) -> Any:
            settings, described = describe(subject)
            _, built = self._built.get(id(settings), (None, self.place_of(settings)))
            fact = {"name": name, **built, "mixed": str(described.pop("precision")) not in FULL_PRECISIONS, **described}
            inside_another = name == "accelerate" and any(each["name"] == "transformers" for each in self.in_use)
            if not inside_another and all(each["stack"] != fact["stack"] for each in self.in_use):
                self.in_use.append(fact)
            return method(subject, *args, **kwargs)

        for method in methods:
            wrap(owner, method)(use)


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | str)


def _plain(value: Any) -> Any:
    return getattr(value, "value", value)
