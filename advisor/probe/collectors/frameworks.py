"""Which framework runs the training, where its settings are given, and what they are."""

from collections.abc import Callable
from typing import Any

from ...model.recording import Built, Framework, Supply
from ..collector import Collector
from ..frameworks.lightning import FABRIC_PACKAGES, PACKAGES
from ..frameworks.supply import built_by_trainer, stack_outside, supply_of
from ..hooks.imports import wrap
from ..hooks.sites import identity

Given = dict[str, bool | int | str | None]
Described = tuple[Any, object, bool]
"""The object that holds a framework's settings, its precision, and whether it clips gradients."""
FULL_PRECISIONS = ("32-true", "32", "no")
WATCHED = (
    *("precision", "mixed_precision", "bf16", "fp16", "tf32", "torch_compile", "optim", "use_cpu"),
    *("benchmark", "deterministic", "detect_anomaly", "strategy", "ddp_find_unused_parameters"),
    *("gradient_checkpointing", "activation_checkpointing"),
)
"""The settings that a fix may change. No others are recorded, since some hold tokens."""


class Frameworks(Collector[list[Framework]]):
    name = "frameworks"

    def start(self) -> None:
        self._in_use: list[Framework] = []
        self._built: dict[int, tuple[Any, Built, Given]] = {}
        for package in PACKAGES:
            self.when_imported(package, self._watch_lightning)
        for package in FABRIC_PACKAGES:
            self.when_imported(package, self._watch_fabric)
        self.when_imported("transformers.trainer", self._watch_trainer)
        self.when_imported("transformers.training_args", self._watch_arguments)
        self.when_imported("accelerate.accelerator", self._watch_accelerate)

    def result(self) -> list[Framework]:
        return self._in_use

    def where_built(self, built: Any) -> Built:
        """For a loader or an optimizer whose constructor is running."""
        if trainer := built_by_trainer(self.run.sites, built):
            place, _ = self._origin_of(trainer.args)
            return Built(stack=place.stack, supply=place.supply, by_trainer=True)
        supply = supply_of(self.run.sites, built)
        # A library's function, such as `create_loader`, may hand keywords on. The gate sees whether it did.
        return Built(stack=self.stack(), supply=Supply() if supply.kind == "library" else supply)

    def _origin_of(self, settings: Any) -> tuple[Built, Given]:
        """The call that made a framework's settings."""
        if id(settings) in self._built:
            return self._built[id(settings)][1:]
        return Built(stack=self.stack(), supply=Supply(kind="library")), {}

    def _watch_lightning(self, package: Any) -> None:
        def describe(trainer: Any) -> Described:
            return trainer, trainer.precision, bool(trainer.gradient_clip_val)

        self._note_building(package.Trainer, "__init__")
        self._note_use("lightning", package.Trainer, ("fit", "validate", "test", "predict"), describe)

    def _watch_fabric(self, package: Any) -> None:
        def describe(fabric: Any) -> Described:
            return fabric, fabric._precision.precision, False

        self._note_building(package.Fabric, "__init__")
        self._note_use("fabric", package.Fabric, ("setup", "setup_module"), describe)

    def _watch_arguments(self, module: Any) -> None:
        self._note_building(module.TrainingArguments, "__post_init__")

    def _watch_trainer(self, module: Any) -> None:
        def describe(trainer: Any) -> Described:
            args = trainer.args
            return args, "bf16" if args.bf16 else trainer.accelerator.mixed_precision, False

        self._note_use("transformers", module.Trainer, ("train", "evaluate", "predict"), describe)

    def _watch_accelerate(self, module: Any) -> None:
        def describe(accelerator: Any) -> Described:
            return accelerator, accelerator.mixed_precision, False

        self._note_building(module.Accelerator, "__init__")
        self._note_use("accelerate", module.Accelerator, ("prepare_model",), describe)

    def _note_building(self, owner: Any, constructor: str) -> None:
        @wrap(owner, constructor)
        def _(build: Any, settings: Any, *args: Any, **kwargs: Any) -> None:
            given = kwargs if constructor == "__init__" else vars(settings)
            place = Built(stack=stack_outside(self.run.sites, settings), supply=supply_of(self.run.sites, settings))
            watched = {name: _plain(given[name]) for name in WATCHED if name in given and _is_plain(given[name])}
            self._built[id(settings)] = settings, place, watched
            build(settings, *args, **kwargs)

    def _note_use(self, name: Any, owner: Any, methods: tuple[str, ...], describe: Callable[[Any], Described]) -> None:
        def note(subject: Any) -> None:
            settings, precision, clips = describe(subject)
            (place, given), mixed = self._origin_of(settings), str(precision) not in FULL_PRECISIONS
            inside_another = name == "accelerate" and any(each.name == "transformers" for each in self._in_use)
            if not inside_another and all(identity(each.stack) != identity(place.stack) for each in self._in_use):
                self._in_use.append(Framework(**vars(place), name=name, mixed=mixed, clips=clips, given=given))

        def use(method: Any, subject: Any, *args: Any, **kwargs: Any) -> Any:
            self.safely(note, subject)
            return method(subject, *args, **kwargs)

        for method in methods:
            wrap(owner, method)(use)


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | str)


def _plain(value: Any) -> Any:
    return getattr(value, "value", value)
