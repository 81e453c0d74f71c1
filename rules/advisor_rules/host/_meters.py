"""Feeds a class such as `AverageMeter` tensors, and has it read them only where it is looked at."""

from collections import defaultdict

import libcst as cst

from advisor.analysis import NotChangedInPlace, Place
from advisor.analysis.recorded_calls import RecordedCalls
from advisor.analysis.variables import only_part
from advisor.engine import Declined, Edit
from advisor.patching import edits, method_name
from advisor_rules.host._meter_class import READ_BACK, MeterClass
from advisor_rules.host._meter_readers import MeterInUse
from advisor_rules.host._reads import left_on_device, reads_in, scaled_in, tensor_of


class Meters:
    """Several lines may feed meters of one class, which gets one method for all of them."""

    def __init__(self) -> None:
        self._fed: defaultdict[MeterClass, dict[str, None]] = defaultdict(dict)

    def defer_read(self, calls: RecordedCalls, line: int) -> list[Edit] | None:
        """None if the line has nothing to do with a meter."""
        statement = calls.source.statement_at(line)
        reads, part = reads_in(calls.source, statement), only_part(statement)
        if len(reads) != 1 or not part:
            return None
        if isinstance(part, cst.Expr) and isinstance(part.value, cst.Call):
            kind = _meter_class(calls, part.value)
            meter = MeterInUse(calls.program, kind, calls.source, part.value) if kind else None
            return self._before_the_call(calls, meter) if meter else None
        method = calls.source.scope(statement)
        is_a_method = isinstance(method, cst.FunctionDef) and isinstance(calls.source.scope(method), cst.ClassDef)
        if isinstance(method, cst.FunctionDef) and is_a_method and not calls.source.loops_around(statement):
            return self._in_the_class(calls, MeterClass(calls.source, method), reads[0])
        return None

    def guards_among(self, changes: list[Edit]) -> list[Edit]:
        """They also stand in branches that a proof may not reach."""
        return [edit for edit in changes if edit.text.rstrip().endswith(f".{READ_BACK}()")]

    def new_methods(self) -> list[Edit]:
        return [edit for kind, attributes in self._fed.items() for edit in kind.with_read_back(list(attributes))]

    def _before_the_call(self, calls: RecordedCalls, meter: MeterInUse) -> list[Edit]:
        """For a line such as `losses.update(loss.item(), n)`."""
        source, kind = calls.source, meter.kind
        (read,) = reads_in(source, meter.call)
        argument = source.parent(scaled_in(source, read))
        if not isinstance(argument, cst.Arg) or argument not in meter.call.args or any(a.star for a in meter.call.args):
            raise Declined(f"the value read at {source.site(read)} is not just handed to `{meter.name}`")
        position = 1 + meter.call.args.index(argument)
        parameter = argument.keyword.value if argument.keyword else "".join(kind.parameters[position:][:1])
        if parameter not in kind.parameters:
            raise Declined(f"`{meter.name}` takes any number of values at {source.site(read)}")
        kind.refuse_growth_of(parameter)
        attributes = kind.attributes_fed_by(list(kind.reads_of(parameter)))
        meter.refuse_hidden_uses(attributes)
        changes = _without_the_read(calls, read) + meter.read_back_where_needed()
        return self._noting(kind, attributes, changes)

    def _in_the_class(self, calls: RecordedCalls, kind: MeterClass, read: cst.Call) -> list[Edit]:
        """For a line such as `self.sum += value.item()`, which every caller of the method goes through."""
        attributes, program = kind.attributes_fed_by([read]), calls.program
        if method_name(read) != "item" or kind.update in program.solved.effects.callbacks:
            raise Declined(f"the read at {calls.source.site(read)} may get other things than tensors")
        changes, refusals, callers = _without_the_read(calls, read), [], program.callers(kind.update)
        for at in callers:
            part = only_part(at.source.statement(at.node))
            is_plain = isinstance(part, cst.Expr) and part.value is at.node and method_name(at.node)
            if not (is_plain and isinstance(at.node, cst.Call) and _meter_class(calls, at.node) == kind):
                raise Declined(f"{at.site} does more than update a meter")
            meter = MeterInUse(program, kind, at.source, at.node)
            meter.refuse_hidden_uses(attributes)
            try:
                changes += meter.read_back_where_needed()
            except Declined as reason:
                refusals.append(reason)
                changes += meter.read_back_at_once()
        if len(refusals) == len(callers):
            raise refusals[0] if refusals else Declined(f"no line was found that leads to {calls.source.site(read)}")
        return self._noting(kind, attributes, changes)

    def _noting(self, kind: MeterClass, attributes: list[str], changes: list[Edit]) -> list[Edit]:
        kind.with_read_back(attributes)  # so that a class which cannot take it declines this line alone
        self._fed[kind] |= dict.fromkeys(attributes)
        return changes


def _meter_class(calls: RecordedCalls, call: cst.Call) -> MeterClass | None:
    called = calls.program.things(call.func) if method_name(call) else set()
    functions = {each.node if each.kind == "method" else None for each in called}
    function = functions.pop() if len(functions) == 1 else None
    if not isinstance(function, cst.FunctionDef):
        return None
    return MeterClass(calls.program.solved.functions[function], function)


def _without_the_read(calls: RecordedCalls, read: cst.Call) -> list[Edit]:
    is_safe = NotChangedInPlace(Place(calls.source, tensor_of(calls.source, read))).holds(calls.program)
    return edits.replace(calls.source, read, left_on_device(calls, read)[0] + ".clone()" * (not is_safe))
