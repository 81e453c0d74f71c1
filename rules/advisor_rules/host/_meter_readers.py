"""Finds the code that may look at a meter, and has the meter read its tensors back before that."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import libcst as cst

from advisor.analysis import Period, Place, Program, Thing, callbacks, during, function_of
from advisor.analysis.variables import changed_in, contains, names_in
from advisor.engine import Declined, Edit
from advisor.patching import Source, Statement, edits, receiver
from advisor_rules.host._meter_class import READ_BACK, MeterClass

WAYS_OUT = (cst.Return, cst.Raise, cst.Yield)


@dataclass(frozen=True)
class MeterInUse:
    program: Program
    kind: MeterClass
    source: Source
    call: cst.Call
    """Of the meter's `update`."""

    @cached_property
    def name(self) -> str:
        return self.source.code(receiver(self.call))

    def read_back_where_needed(self) -> list[Edit]:
        """In the branches of its loop that look at it, and after the loop."""
        source, statement = self.source, self.source.statement(self.call)
        loop = next(iter(source.loops_around(statement)), None)
        if not loop or loop.orelse:
            raise Declined(f"`{self.name}` is updated at {source.site(statement)}, outside a plain loop")
        meter = receiver(self.call)
        if source.find(cst.Call, meter) or (names_in(source, meter) | {self.name}) & changed_in(source, [loop]):
            raise Declined(f"`{self.name}` may be another meter in each step")
        if statement not in _statements(loop.body) and not self._is_made_before(loop):
            raise Declined(f"`{self.name}` may not exist where {source.site(statement)} does not run")
        self._refuse_surprises(loop)
        if self._looks(_header(loop)):
            raise Declined(f"`{self.name}` may be read in every step, at {source.site(loop)}")
        guards = (edits.insert_before(source, each, self._read_back) for each in self._lookers(loop.body, False))
        return [*(edit for guard in guards for edit in guard), *edits.insert_after(source, loop, self._read_back)]

    def read_back_at_once(self) -> list[Edit]:
        return edits.insert_after(self.source, self.source.statement(self.call), self._read_back)

    def refuse_hidden_uses(self, attributes: list[str]) -> None:
        """Those behind `update`, and such as `meter.avg.item()`, where the script itself feeds it tensors."""
        kind, meters = self.kind, self.program.things(receiver(self.call))
        if self._is_in_its_class(Place(self.source, self.call)):
            raise Declined(f"the value goes into an object that also runs the loop, at {self.source.site(self.call)}")
        for mention in kind.reads_of(kind.parameters[0]):
            if not _is_only_opened(at := Place(kind.source, mention)):
                raise Declined(f"{at.site} hands on the meter while it updates it")
        updating = during(self.program, [], [kind.update])
        for use in self.program.uses(*attributes, "__dict__"):
            is_direct = function_of(use) is kind.update and use.source.code(use.node) in kind.spelled(attributes)
            if use in updating and use.owners & meters and not is_direct:
                raise Declined(f"{use.site} may read `{self.name}` while it is updated")
            is_ours = isinstance(use.node, cst.Attribute) and Place(use.source, use.node.value) in self._sightings
            if is_ours and isinstance(use.source.parent(use.node), cst.Attribute):
                raise Declined(f"{use.site} may take what `{self.name}` holds for a tensor")

    @property
    def _read_back(self) -> str:
        return f"{self.name}.{READ_BACK}()"

    def _lookers(self, block: cst.BaseSuite, is_in_a_branch: bool) -> Iterator[Statement]:
        is_read = False
        for statement in _statements(block):
            blocks = _blocks(self.source, statement)
            header = _header(statement) if blocks else [statement]
            if not is_read and (self._looks(header) or self._leaves(header)):
                if not is_in_a_branch and self._looks(header):
                    raise Declined(f"`{self.name}` may be read in every step, at {self.source.site(statement)}")
                is_read = True
                yield statement
            updates = self.kind.update in self._period([statement]).functions
            if updates and self._looks(header):
                raise Declined(f"{self.source.site(statement)} both updates a meter and reads one")
            is_read &= not updates
            for inner in () if is_read else blocks:
                yield from self._lookers(inner, is_in_a_branch or self._is_a_branch(inner))

    def _is_a_branch(self, block: cst.CSTNode) -> bool:
        return isinstance(self.source.parent(block), cst.If | cst.Else | cst.ExceptHandler | cst.MatchCase)

    def _leaves(self, nodes: Sequence[cst.CSTNode]) -> bool:
        return any(self.source.find(kind, node) for node in nodes for kind in WAYS_OUT)

    def _period(self, nodes: Sequence[cst.CSTNode]) -> Period:
        return during(self.program, [Place(self.source, node) for node in nodes])

    def _looks(self, nodes: Sequence[cst.CSTNode]) -> bool:
        period = self._period(nodes)
        return any(at in period for at in self._sightings)

    def _refuse_surprises(self, loop: cst.CSTNode) -> None:
        """Code that may run before the loop has ended: a library's callbacks, and what follows an exception."""
        named = (each for each in callbacks(self.program) if not _is_special(each))
        periods = [during(self.program, [], named)]
        for span in self._period([loop]).starts:
            for attempt in span.source.find(cst.Try):
                start, end = span.source.span(attempt.body)
                if start <= span.start < end and function_of(Place(span.source, attempt)) is span.function:
                    periods.append(during(self.program, _after_an_exception(span.source, attempt)))
        for at in self._sightings:
            is_gone = self._is_local and not contains(at.source, self.source.scope(loop), at.node)
            is_made_anew = self._is_local and not any(each.continues_into(at) for each in periods)
            if not (is_gone or is_made_anew) and any(at in each for each in periods):
                raise Declined(f"{at.site} may read `{self.name}` before its loop has ended")

    @cached_property
    def _sightings(self) -> list[Place]:
        """Where the meter is used other than to update it, or something that holds it is used whole."""
        program, meters = self.program, self.program.things(receiver(self.call))
        holders = {thing for thing in self._holders if not meters.isdisjoint(program.inside([thing]))} - meters
        found = [at for at in program.holding(meters) if not (self._only_updates(at) or self._is_another(at))]
        found += [at for at in program.holding(holders) if not _is_only_opened(at)]
        found += [Place(at.source, at.node) for at in program.library_calls if holders & at.arguments.all]
        return [at for at in found if not (at.source is self.kind.source and self._is_in_its_class(at))]

    @property
    def _holders(self) -> set[Thing]:
        things = {thing for held in self.program.solved.values.values() for thing in held}
        return {thing for thing in things if thing.kind in ("instance", "container", "made")}

    def _is_in_its_class(self, at: Place) -> bool:
        return contains(at.source, self.kind.node, at.node)

    def _only_updates(self, at: Place) -> bool:
        parent = at.source.parent(at.node)
        return isinstance(parent, cst.Attribute) and parent.attr.value == self.kind.update.name.value

    def _is_another(self, at: Place) -> bool:
        """The analysis takes all meters of a class for one. Two names that each get a new meter are two meters."""
        own, other = self._creations(Place(self.source, receiver(self.call))), self._creations(at)
        return bool(own and other and own.isdisjoint(other))

    def _creations(self, at: Place) -> set[cst.CSTNode]:
        """The calls that make what a variable or attribute holds. None, if it may get a meter in another way."""
        source, node = at.source, at.node
        if isinstance(node, cst.Attribute):
            owners = self.program.things(node.value)
            writes = [w for w in self.program.writes if w.name == node.attr.value and w.owners & owners]
            targets = [Place(each.source, each.node) for each in writes]
        elif isinstance(node, cst.Name):
            mentions = source.mentions(node.value, source.scope(node))
            if any(isinstance(source.parent(each), cst.Param | cst.NameItem) for each in mentions):
                return set()
            targets = [Place(source, each) for each in mentions if source.is_written(each)]
        else:
            return set()
        values = [_assigned_to(each) for each in targets]
        return {each for each in values if each} if all(map(self._makes_a_meter, values)) else set()

    def _makes_a_meter(self, value: cst.CSTNode | None) -> bool:
        called = self.program.things(value.func) if isinstance(value, cst.Call) else set()
        return bool(called) and all(each.kind == "class" for each in called)

    @cached_property
    def _is_local(self) -> bool:
        """Whether a function makes the meter and hands it to nothing that outlives a call."""
        meter, scope = receiver(self.call), self.source.scope(self.call)
        if not (isinstance(meter, cst.Name) and isinstance(scope, cst.FunctionDef)):
            return False
        mentions = (Place(self.source, each) for each in self.source.mentions(self.name, scope))
        is_kept_close = all(_is_only_opened(at) or at.source.is_written(at.node) for at in mentions)
        return is_kept_close and bool(self._creations(Place(self.source, meter)))

    def _is_made_before(self, loop: cst.CSTNode) -> bool:
        source = self.source
        made = self._creations(Place(source, receiver(self.call))) if self.name.isidentifier() else set()
        blocks = {source.parent(each) for each in (loop, *source.ancestors(loop))}
        statements = (source.statement(each) for each in made)
        return any(source.parent(each) in blocks and source.span(each) < source.span(loop) for each in statements)


def _assigned_to(target: Place) -> cst.CSTNode | None:
    """The value in `a = value` or `a, b = value, other`."""
    assignment = target.statement
    if not isinstance(assignment, cst.Assign) or len(assignment.targets) > 1:
        return None
    left, right = assignment.targets[0].target, assignment.value
    if isinstance(left, cst.Tuple) and isinstance(right, cst.Tuple) and len(left.elements) == len(right.elements):
        return next(
            (b.value for a, b in zip(left.elements, right.elements, strict=True) if a.value is target.node), None
        )
    return right if left is target.node else None


def _is_only_opened(at: Place) -> bool:
    parent = at.source.parent(at.node)
    return isinstance(parent, cst.Attribute | cst.Subscript) and parent.value is at.node


def _is_special(function: cst.CSTNode) -> bool:
    """Such as `__str__`, which runs where its object is used whole."""
    return isinstance(function, cst.FunctionDef) and function.name.value.startswith("__")


def _after_an_exception(source: Source, attempt: cst.Try) -> list[Place]:
    nodes: list[cst.CSTNode] = [*attempt.handlers, *filter(None, [attempt.finalbody])]
    if attempt.handlers:
        nodes += source.loops_around(attempt)
        later = source.find(cst.SimpleStatementLine, source.scope(attempt))
        nodes += [each for each in later if source.span(each)[0] >= source.span(attempt)[1]]
    return [Place(source, node) for node in nodes]


def _statements(block: cst.BaseSuite) -> list[Statement]:
    return [each for each in block.body if isinstance(each, Statement)]


def _blocks(source: Source, statement: Statement) -> list[cst.BaseSuite]:
    """Those directly under a statement. None, if one of them shares its line with its header."""
    suites = [each for each in source.find(cst.BaseSuite, statement) if source.statement(each) is statement]
    is_plain = all(isinstance(each, cst.IndentedBlock) for each in suites)
    return suites if is_plain and not isinstance(statement, cst.FunctionDef | cst.ClassDef) else []


def _header(statement: cst.CSTNode) -> list[cst.CSTNode]:
    """All of a compound statement but its blocks."""
    parts = [child for child in statement.children if not isinstance(child, cst.BaseSuite)]
    nested = (cst.If, cst.Else, cst.ExceptHandler, cst.Finally, cst.MatchCase)
    own = [part for part in parts if isinstance(part, cst.BaseExpression | cst.WithItem)]
    return own + [each for part in parts if isinstance(part, nested) for each in _header(part)]
