"""Moves a constant slice into a function of its own, with a cache on what it reads."""

from collections.abc import Iterator

import libcst as cst

from advisor.analysis import (
    Assumption,
    InNoOptimizer,
    NotChangedInPlace,
    NotSwitched,
    Place,
    Unhooked,
    WeightsKept,
    after,
)
from advisor.analysis.taped import PRODUCTS, Taped
from advisor.analysis.variables import readers
from advisor.engine import Declined, Edit, Fix
from advisor.model.tape import TapedCall
from advisor.patching import edits
from advisor_rules.values import _caching
from advisor_rules.values._constant_slice import ConstantSlice, require_movable, slice_around
from advisor_rules.values._slice_inputs import SliceInputs

CHANGE_A_LIST = ("append", "extend", "insert", "pop", "remove", "clear", "reverse", "update")

REMEMBERED = '''def {name}(function):
    """Gives the last results again, until an argument is another one, or something writes into it or the result."""
    known = {{}}

    def marks(value):
        if isinstance(value, {torch}.nn.Module) and not any(each.training for each in value.modules()):
            return [id(value), *marks((*value.parameters(), *value.buffers()))]
        if isinstance(value, tuple):
            return [len(value), *(mark for each in value for mark in marks(each))]
        if not isinstance(value, {torch}.Tensor):
            is_plain = isinstance(value, (int, float, str, type(None), {torch}.device, {torch}.dtype))
            return [(type(value), value) if is_plain else None]
        if value.is_inference() or (value.requires_grad and {torch}.is_grad_enabled()):
            return [None]
        return [(value.device, value.dtype, value.numel() and (id(value), value._version))]

    def call(*given):
        modes = {torch}.is_autocast_enabled("cuda"), {torch}.is_autocast_enabled("cpu"), {torch}.is_grad_enabled()
        key = (*marks(given), *modes)
        if None in key or {torch}.is_inference_mode_enabled():
            return function(*given)
        if key not in known or marks(known[key][0]) != known[key][1]:
            if len(known) > 7:
                known.clear()
            result = function(*given)
            known[key] = result, marks(result), given
        return known[key][0]

    return call'''


def remember(taped: Taped, call: TapedCall, suffix: str = "") -> Fix:
    """`suffix` keeps the new function's name apart from those of other fixes."""
    cut = slice_around(taped, call)
    require_movable(cut)
    source, inputs = cut.source, SliceInputs(taped, cut)
    for part in cut.parts:
        _caching.refuse_draws_and_files(source, part)
        inputs.find_in(part)
    calls = [each for part in cut.parts for each in taped.within(source, part)]
    if not (cut.expression or cut.outputs):
        raise Declined("nothing reads the value")
    name = source.unused_name(f"constant_{cut.outputs[0] if cut.outputs else 'part'}{suffix}")
    if any(len(source.lines(each)) > 1 for part in cut.parts for each in source.find(cst.BaseString, part)):
        raise Declined("moving the code would change a string that spans lines")
    takes_tensors = any(each.is_kept and call.calls > 1 for call in calls for each in call.inputs)
    is_plain = not takes_tensors and all(map(inputs.is_a_number, inputs.objects))
    decorator, definitions = _decorator(cut, is_plain and not any(call.name in PRODUCTS for call in calls))
    lines = [line for each in cut.statements for line in inputs.code(each, source.indent(each)).split("\n")]
    result = inputs.code(cut.expression, source.indent(cut.last)) if cut.expression else ", ".join(cut.outputs)
    lines += (f"return ({result})" if "\n" in result else f"return {result}").split("\n")
    function = "\n".join([decorator, f"def {name}({', '.join(inputs.names.values())}):", *(f"    {e}" for e in lines)])
    calling, definition = f"{name}({', '.join(inputs.names)})", edits.after_imports(source, f"\n{function}\n")
    if cut.expression:
        changes = [*edits.remove_statements(source, cut.statements), *edits.replace(source, cut.expression, calling)]
    else:
        changes = edits.remove_statements(source, cut.statements[:-1])
        changes += edits.replace_statements(source, cut.last, cut.last, f"{result} = {calling}")
    return Fix(
        title="Compute the constant once",
        effect="exact",
        edits=[*definitions, *definition, *changes],
        precautions=[each for each in definitions if each.kind != "import"],
        assumes=[*inputs.assumes, *_about_objects(taped, inputs, calls), *_about_results(cut)],
    )


def _decorator(cut: ConstantSlice, is_plain: bool) -> tuple[str, list[Edit]]:
    """Autocast changes a product's type, and `lru_cache` would not notice."""
    source = cut.source
    if is_plain:
        cache, imports = edits.reference(source, "functools.lru_cache")
        mode, more = edits.reference(source, "torch.inference_mode")
        return f"@{cache}(maxsize=16, typed=True)\n@{mode}(False)", [*imports, *more]
    name, (torch, imports) = source.unused_name("remembered"), edits.reference(source, "torch")
    helper = edits.after_imports(source, f"\n{REMEMBERED.format(name=name, torch=torch)}")
    return f"@{name}", [*imports, *helper]


def _about_objects(taped: Taped, inputs: SliceInputs, calls: list[TapedCall]) -> Iterator[Assumption]:
    """What changes a tensor without a trace on its version: a fused optimizer, or a write through `.data`."""
    program, source = taped.evidence.program, inputs.cut.source
    lasting = [each for call in calls for each in call.inputs if each.is_kept and call.calls > 1]
    later = after(program, calls[0].stack)
    for node in inputs.objects if lasting else ():
        name, things = source.code(node), program.things(node)
        yield from (WeightsKept(name, things, later), Unhooked(name, things))
        is_trainable = any(each.requires_grad for each in lasting)
        yield InNoOptimizer(name, things) if is_trainable else NotSwitched(name, things, later)


def _about_results(cut: ConstantSlice) -> Iterator[Assumption]:
    source = cut.source
    yield _caching.SAME_EVERYWHERE
    reads = [each for name in cut.outputs for each in readers(source, cut.last, name) if not cut.holds(each)]
    if written := next((each for each in reads if _is_written_into(cut, each)), None):
        raise Declined(f"{source.site(written)} changes the value in place")
    for node in [cut.expression] if cut.expression else reads:
        yield NotChangedInPlace(Place(source, node), but_for=tuple(cut.statements))


def _is_written_into(cut: ConstantSlice, read: cst.BaseExpression) -> bool:
    """Also as a list, which the analysis of tensors leaves out."""
    parent = cut.source.parent(read)
    is_an_item_set = isinstance(parent, cst.Subscript) and parent.value is read and cut.source.is_written(parent)
    changes_a_list = isinstance(parent, cst.Attribute) and parent.attr.value in CHANGE_A_LIST
    return cut.source.is_written(read) or is_an_item_set or changes_a_list
