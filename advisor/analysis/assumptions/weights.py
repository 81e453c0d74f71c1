"""Assumptions about who trains some weights, and who sees their gradients."""

from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from advisor.analysis.assumptions.assumption import Assumption
from advisor.analysis.flow.library import is_layer, is_optimizer, last_part
from advisor.analysis.flow.periods import Period, function_of, is_conditional
from advisor.analysis.flow.program import Program, is_within
from advisor.analysis.flow.things import NONE, LibraryCall, Place, Thing, Things, Use, Write

GRADIENT_ATTRIBUTES = ("grad", "_grad", "register_hook", "register_post_accumulate_grad_hook")
LOADS_WEIGHTS = ("load_state_dict", "update_parameters", "reset_parameters", "apply")
BACKWARD_HOOKS = ("register_backward_hook", "register_full_backward_hook", "register_full_backward_pre_hook")


@dataclass(frozen=True)
class AboutWeights(Assumption):
    name: str
    weights: Things
    """The modules that hold them. With none, any weights are meant."""

    def _may_be(self, program: Program, things: Things) -> bool:
        if program.is_foreign(self.weights):
            return any(each.kind != "none" for each in things)
        return program.overlap(things, self.weights) or (bool(things) and program.is_foreign(things))


class InNoOptimizer(AboutWeights):
    def breaches(self, program: Program) -> Iterator[str]:
        places: list[Place] = [
            call for call in program.library_calls if _trains(program, call) and self._may_be(program, _trained(call))
        ]
        places += [
            write
            for write in program.writes
            if any(is_optimizer(each.root.name) for each in write.owners)
            and program.overlap(write.values, self.weights)
        ]
        return (f"{at.site} may give `{self.name}` to an optimizer" for at in places)


@dataclass(frozen=True)
class GradientsUnread(AboutWeights):
    """Other than by an optimizer."""

    or_clipped: bool = True

    def breaches(self, program: Program) -> Iterator[str]:
        uses = program.uses(*GRADIENT_ATTRIBUTES, *BACKWARD_HOOKS)
        places: list[Place] = [use for use in uses if self._may_be(program, use.owners)]
        for call in program.library_calls:
            clips = self.or_clipped and last_part(call.name).startswith("clip_grad")
            if (clips and self._may_be(program, call.arguments.at(0, "parameters"))) or (
                call.name == "torch.autograd.grad" and self._may_be(program, call.arguments.at(1, "inputs"))
            ):
                places.append(call)
        return (f"{at.site} may use the gradients of `{self.name}`" for at in places)


@dataclass(frozen=True)
class NotSwitched(AboutWeights):
    """Nobody freezes or thaws them, or asks which they are."""

    period: Period | None = None
    """By default, the whole job."""
    or_asked: bool = False

    def breaches(self, program: Program) -> Iterator[str]:
        writes = (each for each in program.writes if each.name == "requires_grad")
        uses = program.uses("requires_grad_", *["requires_grad"] * self.or_asked)
        places: list[Write | Use] = [*writes, *uses]
        for at in places:
            if (self.period is None or at in self.period) and self._may_be(program, at.owners):
                yield f"{at.site} may change or depend on whether `{self.name}` is frozen"


@dataclass(frozen=True)
class WeightsKept(Assumption):
    """Nothing writes into these modules or tensors, or loads other values into them."""

    name: str
    weights: Things
    period: Period

    def breaches(self, program: Program) -> Iterator[str]:
        zone = program.inside(self.weights)
        writes = (each for each in program.writes if each.name != "requires_grad" and is_within(each.owners, zone))
        loads = (each for each in program.uses(*LOADS_WEIGHTS) if program.overlap(each.owners, self.weights))
        places: list[Place] = [*writes, *loads]
        return (f"{at.site} may change the weights of `{self.name}`" for at in places if at in self.period)


@dataclass(frozen=True)
class TensorsKept(Assumption):
    """No weight or gradient is swapped for another tensor, which may lie otherwise in memory."""

    why: str
    attributes: tuple[str, ...] = ("grad", "data")

    def breaches(self, program: Program) -> Iterator[str]:
        for write in program.writes:
            is_of_a_tensor = any(each.kind in ("part", "unknown") or "Parameter" in each.name for each in write.owners)
            is_update = isinstance(write.source.parent(write.node), cst.AugAssign)
            if write.name in self.attributes and write.values != {NONE} and is_of_a_tensor and not is_update:
                yield f"{write.site} sets `.{write.name}`, which {self.why}"


@dataclass(frozen=True)
class AllLayersUsed(Assumption):
    """No layer or parameter is used only in lines that did not run, and so gets its first gradient late."""

    in_every_step: bool = False
    """Nor only under a condition, which may later fail."""

    def breaches(self, program: Program) -> Iterator[str]:
        solved, seen, unseen = program.solved, set[Thing](), dict[Thing, Place]()
        for node, things in solved.values.items():
            at, parent = Place(solved.source_of[node], node), solved.source_of[node].parent(node)
            function = function_of(at)
            if isinstance(function, cst.FunctionDef) and function.name.value == "__init__":
                continue
            is_called = isinstance(parent, cst.Call) and parent.func is node
            is_read = isinstance(node, cst.Attribute)
            used = {e for e in things if (is_called and _is_a_layer(e)) or (is_read and e.name == "torch.nn.Parameter")}
            if used and program.ran(at) and not (self.in_every_step and is_conditional(at)):
                seen |= used
            else:
                unseen |= dict.fromkeys(used, at)
        return (
            f"{at.site} uses weights that some steps may leave without a gradient"
            for e, at in unseen.items()
            if e not in seen
        )


def _is_a_layer(thing: Thing) -> bool:
    is_torchs = thing.kind == "made" and is_layer(thing.name) and not thing.name.endswith("Loss")
    return thing.kind == "instance" or is_torchs


def _trains(program: Program, call: LibraryCall) -> bool:
    """torch's optimizers, and whatever another library builds from weights."""
    if is_optimizer(call.name) or call.name == ".add_param_group":
        return True
    if call.name in (".__init__", ".__call__"):
        bases = program.solved.heap.classes.library_bases
        roots = [each.root for each in call.owners]
        names = [name for each in roots for name in (bases(each.node) if each.kind == "instance" else [each.name])]
        return any(map(is_optimizer, names)) or (call.name == ".__call__" and _takes_weights(program, call))
    is_unknown = call.name.partition(".")[0] not in ("torch", "torchvision", "numpy", "copy", "itertools", "tqdm")
    is_builder = is_unknown and "." in call.name[1:]
    return (is_builder and (_takes_weights(program, call) or "optim" in call.name.lower())) or (
        call.name.startswith(".") and program.is_foreign(call.owners) and _takes_weights(program, call)
    )


def _takes_weights(program: Program, call: LibraryCall) -> bool:
    """Whether an argument is, or holds, what `parameters()` gave."""
    sources = {each.node for each in program.calls(".parameters", ".named_parameters")}
    lists = program.inside(each for each in call.arguments.all if each.kind == "container")
    weights = {weight for node in sources for weight in program.inside(program.things(node)) if weight.kind == "part"}
    return not weights.isdisjoint(lists)


def _trained(call: LibraryCall) -> Things:
    return call.arguments.at(0, "params") if is_optimizer(call.name) else call.arguments.all
