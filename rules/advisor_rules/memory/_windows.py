"""Finds where overlapping windows are copied into one array, and makes that a view."""

import libcst as cst

from advisor.analysis import Assumption, NotChangedInPlace, Place
from advisor.analysis.memory import Relief
from advisor.engine import Declined, Edit, Evidence, Fix
from advisor.patching import Source, edits, method_name, receiver

OF_TORCH, OF_NUMPY = "torch.stack", ("numpy.stack", "numpy.array", "numpy.asarray")

FOR_TENSORS = '''def {name}(windows):
    """`stack(windows)` without a copy, if they are evenly spaced slices of one tensor."""
    first, starts = windows[0], [each.storage_offset() for each in windows]
    steps = {{after - before for before, after in zip(starts, starts[1:])}}
    forms = {{(each.untyped_storage().data_ptr(), each.shape, each.stride()) for each in windows}}
    if len(steps) != 1 or len(forms) != 1 or min(steps) <= 0 or first.requires_grad:
        return {package}.stack(windows)
    return first.as_strided((len(windows), *first.shape), (min(steps), *first.stride()))'''

FOR_ARRAYS = '''def {name}(windows):
    """`array(windows)` without a copy, if they are evenly spaced slices of one array."""
    if len(windows) < 2 or not all(type(each) is {package}.ndarray and each.base is not None for each in windows):
        return {package}.array(windows)
    first, starts = windows[0], [each.ctypes.data for each in windows]
    steps = {{after - before for before, after in zip(starts, starts[1:])}}
    forms = {{(id(each.base), each.dtype, each.shape, each.strides) for each in windows}}
    if len(steps) != 1 or len(forms) != 1 or min(steps) <= 0:
        return {package}.array(windows)
    return {package}.lib.stride_tricks.as_strided(first, (len(windows), *first.shape), (min(steps), *first.strides))'''


def stacks_behind(evidence: Evidence, name: str) -> list[Place]:
    """The calls that stack slices, and whose result a variable or attribute of this name may hold."""
    program = evidence.program
    held = {each.root.node for write in program.writes if write.name == name for each in write.values}
    calls = (Place(call.source, call.node) for call in program.calls(OF_TORCH, *OF_NUMPY) if call.node in held)
    return [at for at in calls if _sliced(at.source, cst.ensure_type(at.node, cst.Call))]


def as_view(stacks: list[Place], size: int) -> Fix:
    helpers, changes, assumes = dict[Edit, None](), list[Edit](), list[Assumption]()
    for at in stacks:
        source, call = at.source, cst.ensure_type(at.node, cst.Call)
        is_torch = source.qualified(call.func) == OF_TORCH
        if [source.code(each.value) for each in call.args[1:]] not in ([], ["0"]):
            raise Declined(f"{at.site} also converts the windows, or stacks them along another axis")
        name = source.unused_name("stack_without_copy" if is_torch else "array_without_copy")
        package, imports = edits.reference(source, "torch" if is_torch else "numpy")
        code = (FOR_TENSORS if is_torch else FOR_ARRAYS).format(name=name, package=package)
        helpers |= dict.fromkeys([*imports, *edits.after_imports(source, f"\n{code}\n")])
        changes += edits.replace(source, call, f"{name}({source.code(call.args[0].value)})")
        assumes += [NotChangedInPlace(Place(source, node)) for node in (call, *_sliced(source, call))]
    return Fix(
        title="Make the windows a view",
        effect="exact",
        edits=[*helpers, *changes],
        precautions=list(helpers),
        relief=Relief(data_bytes=size),
        assumes=assumes,
    )


def _sliced(source: Source, stack: cst.Call) -> list[cst.BaseExpression]:
    """The series that the windows are cut from. It is empty unless every item of the list is a slice."""
    listed = stack.args[0].value if stack.args else None
    items = [listed.elt] if isinstance(listed, cst.ListComp) else []
    if isinstance(listed, cst.Name):
        appends = (each for each in source.find(cst.Call, source.scope(stack)) if method_name(each) == "append")
        items = [each.args[0].value for each in appends if each.args and source.code(receiver(each)) == listed.value]
    slices = [each for each in items if isinstance(each, cst.Subscript) and source.find(cst.Slice, each.slice[0])]
    return [each.value for each in slices] if len(slices) == len(items) else []
