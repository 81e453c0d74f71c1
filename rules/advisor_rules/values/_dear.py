"""One place at which an operator has a cheaper equal, and what its rewrites share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import libcst as cst

from advisor.analysis import Assumption, CallsTorch, NeverUses, Place, require
from advisor.analysis.recorded_calls import operands
from advisor.analysis.taped import Taped
from advisor.analysis.variables import changed_in, definition, number, only_part, readers
from advisor.engine import Declined, Edit, Evidence, Fix
from advisor.model.tape import TapedCall
from advisor.patching import Source, Statement, edits

LARGE, MANY_TIMES = 100_000, 8
NORMS = ("norm", "linalg_norm", "linalg_vector_norm")
SYNONYMS = {"axis": "dim", "ord": "p"}
FEWEST_CLASSES = 256
NO_AUTOCAST = NeverUses((".autocast",), "would run the new product with fewer bits")


@dataclass
class Rewritten:
    edits: list[Edit]
    assumes: list[Assumption] = field(default_factory=list)
    precautions: list[Edit] = field(default_factory=list)
    frees_memory: bool = False


@dataclass(frozen=True)
class Dear:
    calls: list[TapedCall]
    """The cause comes first."""
    title: str
    seen: str
    advice: str
    rewrite: Callable[[], Rewritten] | None = None


def as_one_fix(evidence: Evidence, found: list[Dear], is_between_steps: bool) -> Fix:
    done, reasons = list[Rewritten](), list[Declined]()
    for each in found:
        try:
            if each.rewrite:
                rewritten = each.rewrite()
                require(evidence.program, rewritten.assumes)
                evidence.project.patched(dict.fromkeys(edit for part in (*done, rewritten) for edit in part.edits))
                done.append(rewritten)
        except Declined as reason:
            reasons.append(reason)
    if not done:
        raise reasons[0]
    return Fix(
        title=found[0].advice.partition(".")[0],
        effect="rounding",
        edits=list(dict.fromkeys(edit for each in done for edit in each.edits)),
        frees_memory=any(each.frees_memory for each in done),
        touches_output=is_between_steps,
        precautions=[edit for each in done for edit in each.precautions],
        assumes=[assumption for each in done for assumption in each.assumes],
    )


def with_helper(source: Source, name: str, template: str) -> tuple[str, list[Edit]]:
    """Defines a helper below the imports. In its template, `{name}` is its own name and `{torch}` is torch's."""
    name, (torch, imports) = source.unused_name(name), edits.reference(source, "torch")
    code = template.format(name=name, torch=torch)
    return name, [*imports, *edits.after_imports(source, f"\n{code}\n")]


def is_made_by(taped: Taped, source: Source, node: cst.CSTNode, call: TapedCall) -> bool:
    """One expression makes a call for each stack that leads to it."""
    made = taped.written_as(source, node)
    return made is not None and (made.site, made.name) == (call.site, call.name)


def axis_of(source: Source, call: cst.Call, reduction: TapedCall, rank: int) -> int:
    """The one axis that the call removes, as it is written. A norm has to be the Euclidean one."""
    first = ["p"] if reduction.name in NORMS else ["x2"] if reduction.name == "cosine_similarity" else []
    options = dict(zip([*first, "dim", "more"], operands(source, call)[1:], strict=False))
    options |= {SYNONYMS.get(a.keyword.value, a.keyword.value): a.value for a in call.args if a.keyword}
    is_cosine = options.pop("x2", None) is not None
    axis = number(source, options.pop("dim")) if "dim" in options else 1 if is_cosine else None
    if "p" in options and number(source, options["p"]) == 2:
        del options["p"]
    if not isinstance(axis, int) or options or axis >= rank:
        raise Declined(f"the reduction at {source.site(call)} is not a plain one along one fixed axis")
    return axis


@dataclass
class Inlining:
    """Looks through variables that serve only the statement which is rewritten."""

    source: Source
    root: cst.BaseExpression
    passed: dict[cst.Assign, set[cst.CSTNode]] = field(default_factory=dict)

    def value(self, node: cst.BaseExpression) -> cst.BaseExpression:
        while isinstance(node, cst.Name) and (assignment := definition(self.source, node)):
            self.passed.setdefault(assignment, set()).add(node)
            node = assignment.value
        return node

    def replace(self, code: str, kept: Sequence[cst.CSTNode]) -> Rewritten:
        """`kept` are the parts of the old code that the new code repeats."""
        source, last = self.source, self.source.statement(self.root)
        removed = [source.statement(each) for each in self.passed]
        for assignment, uses in self.passed.items():
            name = source.code(assignment.targets[0].target)
            if others := [each for each in readers(source, source.statement(assignment), name) if each not in uses]:
                raise Declined(f"`{name}` is also read at {source.site(others[0])}")
        siblings = source.siblings(last)
        for part in kept:
            self._require_the_same_value(part, siblings[siblings.index(source.statement(part)) : siblings.index(last)])
        calls = [call for part in (self.root, *self.passed) for call in source.find(cst.Call, part)]
        replaced = [call for call in calls if not any(call in source.find(cst.Call, each) for each in kept)]
        changes = [*edits.remove_statements(source, removed), *edits.replace(source, self.root, code)]
        return Rewritten(changes, [CallsTorch(Place(source, call)) for call in replaced])

    def _require_the_same_value(self, part: cst.CSTNode, passed: list[Statement]) -> None:
        """The part moves past these statements, and those of them that were looked through go away."""
        source, named = self.source, (self.source.find(kind, part) for kind in (cst.Name, cst.Attribute))
        inputs = {source.code(each) for found in named for each in found}
        staying = (each for each in passed if only_part(each) not in self.passed)
        if changed := inputs & changed_in(source, staying):
            raise Declined(f"`{min(changed)}` changes before {source.site(self.root)}")
        for name in source.find(cst.Name, part):
            if source.mentions(name.value, name) and definition(source, name) in self.passed:
                raise Declined(f"`{name.value}` is also read at {source.site(name)}")
