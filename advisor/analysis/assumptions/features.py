"""Assumptions that the project does not use some feature at all."""

from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from advisor.analysis.assumptions.assumption import Assumption
from advisor.analysis.flow.library import is_optimizer, last_part
from advisor.analysis.flow.program import Program
from advisor.analysis.flow.things import Place, Things
from advisor.patching.source import argument, is_constant

SECOND_ORDER = (
    *(f"torch.autograd.functional.{name}" for name in ("hessian", "hvp", "vhp", "jvp")),
    *(f"torch.func.{name}" for name in ("hessian", "jvp", "jacfwd", "jacrev", "grad", "grad_and_value", "vjp")),
    *("torch.autograd.forward_ad", "torch.autograd.gradgradcheck", "functorch", "higher"),
)
CREATE_GRAPH_POSITIONS = {"torch.autograd.grad": 4, "torch.autograd.backward": 3, ".backward": 2}
RESUMING_KEYWORDS = ("ckpt_path", "resume_from_checkpoint")


@dataclass(frozen=True)
class NeverUses(Assumption):
    names: tuple[str, ...]
    """As `Program.mentions` takes them."""
    why: str
    """Completes "train.py:3 uses `name`, which"."""

    def breaches(self, program: Program) -> Iterator[str]:
        for name in self.names:
            yield from (f"{at.site} uses `{name.lstrip('.')}`, which {self.why}" for at in program.mentions(name))


@dataclass(frozen=True)
class NeverPasses(Assumption):
    """The keyword is never given, other than as `False` or `None`."""

    keyword: str
    why: str

    def breaches(self, program: Program) -> Iterator[str]:
        return (f"{at.site} passes `{self.keyword}`, which {self.why}" for at in program.switched_on(self.keyword))


@dataclass(frozen=True)
class NeverSets(Assumption):
    """No line assigns one of a library's flags, such as `torch.backends.cudnn.benchmark`."""

    flags: tuple[str, ...]
    why: str
    """Comes before "at train.py:3"."""
    but_to: tuple[str, ...] = ()
    """Constants that do no harm."""

    def breaches(self, program: Program) -> Iterator[str]:
        for write in program.writes:
            names = {f"{each.name}.{write.name}" for each in write.owners if each.kind == "library"}
            assignment = write.source.enclosing(write.node, cst.Assign)
            if names.intersection(self.flags) and not (assignment and is_constant(assignment.value, *self.but_to)):
                yield f"{self.why} at {write.site}"


@dataclass(frozen=True)
class DifferentiatedOnce(Assumption):
    why: str

    def breaches(self, program: Program) -> Iterator[str]:
        places = [*program.switched_on("create_graph"), *program.mentions(*SECOND_ORDER)]
        for call in program.calls(*CREATE_GRAPH_POSITIONS):
            position = CREATE_GRAPH_POSITIONS[call.name]
            given = argument(call.node, "create_graph", position) if isinstance(call.node, cst.Call) else None
            places += [call] if given and not is_constant(given.value, "False", "None") else []
        return (f"{at.site} may differentiate twice, which {self.why}" for at in places)


@dataclass(frozen=True)
class NoOptimizerStateLoaded(Assumption):
    why: str

    def breaches(self, program: Program) -> Iterator[str]:
        loads = program.uses("load_state_dict", "__setstate__")
        places: list[Place] = [use for use in loads if _may_be_an_optimizer(program, use.owners)]
        places += program.mentions(".load_state", ".LightningCLI", ".set_optimizer_state_dict", ".set_state_dict")
        places += [at for keyword in RESUMING_KEYWORDS for at in program.switched_on(keyword)]
        places += [call for call in program.calls(".step") if any(_is_unpickled(e.root.name) for e in call.owners)]
        for write in program.writes:
            parts = (part for owner in write.owners if is_optimizer(owner.root.name) for part in owner.lineage)
            names = {part.name for part in parts}
            places += [write] if "state" in names or (names and write.name == "state") else []
        return (f"{at.site} may load an optimizer's state, which {self.why}" for at in places)


def _may_be_an_optimizer(program: Program, things: Things) -> bool:
    classes = program.solved.heap.classes
    bases = [base for each in things if each.kind == "instance" for base in classes.library_bases(each.node)]
    return program.is_foreign(things) or any(map(is_optimizer, [*bases, *(each.root.name for each in things)]))


def _is_unpickled(name: str) -> bool:
    return last_part(name) in ("load", "loads")
