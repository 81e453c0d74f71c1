"""Writes autocast around model calls, and keeps in fp32 what cannot take a half type."""

from dataclasses import dataclass

import libcst as cst

from advisor.engine import Declined, Edit, Evidence, Site
from advisor.model.device import Cast, FragileModule, HalfRun, HalfType, Outputs
from advisor.patching import Source, edits, method_name, receiver

CONVERSIONS = {
    "half": "{name}.float()",
    "tuple of half": "tuple(part.float() for part in {name})",
    "list of half": "[part.float() for part in {name}]",
}
CALLER = """
def {name}(model, /, *args, **kwargs):
    with {context}:
        return model(*args, **kwargs)
"""
DEFERRED = (cst.IfExp, cst.BooleanOperation, cst.Lambda, cst.BaseComp)


@dataclass(frozen=True)
class Autocast:
    evidence: Evidence
    device: str
    dtype: HalfType

    def write(self, calls: list[tuple[Site, HalfRun]]) -> list[Edit]:
        outputs = dict[Site, Outputs]()
        for site, run in calls:
            if outputs.setdefault(site, run.outputs) != run.outputs:
                raise Declined(f"the models called at {site} return different things")
        found = {self.evidence.source(site).call_at(site): site for site in outputs}
        statements: dict[cst.CSTNode, list[cst.Call]] = {}
        for call, site in found.items():
            source = self.evidence.source(site)
            if not _is_argument_of(source, call, found):
                statements.setdefault(source.statement(call), []).append(call)
        changes = []
        for group in statements.values():
            changes += self._around(self.evidence.source(found[group[0]]), {c: outputs[found[c]] for c in group})
        changes = _without_repeats(changes)
        for cast in {cast.site: cast for _, run in calls for cast in run.casts}.values():
            changes += self._widen(cast)
        kept = [self._keep_in_fp32(module) for _, run in calls for module in run.fragile]
        return changes + list(dict.fromkeys(edit for each in kept for edit in each))

    def _context(self, source: Source, enabled: bool = True) -> tuple[str, list[Edit]]:
        autocast, imports = edits.reference(source, "torch.autocast")
        option = f"dtype={edits.reference(source, f'torch.{self.dtype}')[0]}" if enabled else "enabled=False"
        return f"{autocast}({source.quoted(self.device)}, {option})", imports

    def _around(self, source: Source, calls: dict[cst.Call, Outputs]) -> list[Edit]:
        first = next(iter(calls))
        statement, (context, changes) = source.statement(first), self._context(source)
        if not isinstance(statement, cst.SimpleStatementLine) or len(statement.body) > 1:
            return changes + self._in_place(source, calls)
        action = statement.body[0]
        if isinstance(action, cst.Assign) and action.value is first and calls[first] not in ("half", "clean"):
            changes += _convert_targets(source, action, calls[first])
        elif unclear := [call for call, form in calls.items() if form not in ("half", "clean")]:
            raise Declined(f"what the model returns at {source.site(unclear[0])} cannot be cast back to fp32")
        elif len(calls) > 1 or getattr(action, "value", None) is not first:
            return changes + self._hoisted(source, statement, calls, context)
        elif calls[first] == "half":
            changes += edits.call_method(source, first, "float()")
        return changes + edits.wrap_in_with(source, statement, statement, context)

    def _hoisted(
        self, source: Source, statement: cst.SimpleStatementLine, calls: dict[cst.Call, Outputs], context: str
    ) -> list[Edit]:
        """Take the calls out of their statement, whose rest may be a `BCELoss` or a backward pass."""
        lines, changes = [f"with {context}:"], []
        for index, call in enumerate(sorted(calls, key=source.span), start=1):
            others = [each for each in source.find(cst.Call, statement) if not _is_within(source, each, calls)]
            runs_earlier = any(
                source.span(each)[1] <= source.span(call)[0] and not _builds_a_loss(source, each) for each in others
            )
            if runs_earlier or len(source.lines(call)) > 1 or _is_deferred(source, call):
                return self._in_place(source, calls)
            name = source.unused_name(f"output{index}" if len(calls) > 1 else "output")
            lines.append(f"    {name} = {source.code(call)}{'.float()' * (calls[call] == 'half')}")
            changes += edits.replace(source, call, name)
        return edits.insert_before(source, statement, "\n".join(lines)) + changes

    def _in_place(self, source: Source, calls: dict[cst.Call, Outputs]) -> list[Edit]:
        """For calls that can get no line of their own, as in a comprehension."""
        name = source.unused_name("with_autocast")
        changes = edits.after_imports(source, CALLER.format(name=name, context=self._context(source)[0]))
        for call, outputs in calls.items():
            if outputs not in ("half", "clean") or not call.args:
                raise Declined(f"what the model returns at {source.site(call)} cannot be cast back to fp32")
            start, end = source.span(call)[0], source.span(call.args[0])[0]
            changes += edits.splice(source, start, end, f"{name}({source.code(call.func)}, ")
            changes += edits.call_method(source, call, "float()") if outputs == "half" else []
        return changes

    def _widen(self, cast: Cast) -> list[Edit]:
        source = self.evidence.source(cast.site)
        operands = _operands(source, cast)
        if not all(index < len(operands) for index in cast.operands):
            raise Declined(f"`{cast.name}` at {cast.site} {cast.reason}, and its operands cannot be cast")
        return [edit for index in cast.operands for edit in edits.call_method(source, operands[index], "float()")]

    def _keep_in_fp32(self, module: FragileModule) -> list[Edit]:
        if module.float_arguments is not None:
            if module.forward_at:
                return self._in_own_forward(module, module.forward_at)
            if module.built_at:
                return self._in_subclass(module, module.built_at)
        raise Declined(f"`{module.name}` {module.reason}, and no place was found to keep it in fp32")

    def _in_own_forward(self, module: FragileModule, site: Site) -> list[Edit]:
        source = self.evidence.source(site)
        forward = next((each for each in source.find(cst.FunctionDef) if source.lines(each).start == site.line), None)
        if not forward or not isinstance(forward.body, cst.IndentedBlock):
            raise Declined(f"`{module.name}` {module.reason}, and its `forward` is decorated or on one line")
        optional = {each.name.value for each in source.find(cst.Param, forward.params) if each.default}
        casts = [
            f"{name} = {name}.float()" + f" if {name} is not None else None" * (name in optional)
            for name in module.float_arguments or ()
        ]
        context, changes = self._context(source, enabled=False)
        first = source.statement(forward.body.body[forward.get_docstring() is not None])
        changes += edits.decorate(source, forward, context)
        return changes + (edits.insert_before(source, first, "\n".join(casts)) if casts else [])

    def _in_subclass(self, module: FragileModule, site: Site) -> list[Edit]:
        source, kind = self.evidence.source(site), module.type.rpartition(".")[2]
        built = source.call_at(site)
        base = source.qualified(built.func) or ""
        if base != f"torch.nn.{kind}" or module.float_arguments not in (["input"], ["input", "target"]):
            raise Declined(f"`{module.name}` {module.reason}, and it is built where it cannot be kept in fp32")
        name, names = source.unused_name(f"Fp32{kind}"), module.float_arguments or []
        context, changes = self._context(source, enabled=False)
        definition = (
            f"class {name}({edits.reference(source, base)[0]}):\n"
            f"    @{context}\n"
            f"    def forward(self, {', '.join(names)}):\n"
            f"        return super().forward({', '.join(f'{each}.float()' for each in names)})"
        )
        # Above the file's first use of the class, so that every module of this kind shares one definition.
        first_use = source.calls_to(base)[0]
        return changes + edits.define_before(source, first_use, definition) + edits.replace(source, built.func, name)


def _without_repeats(changes: list[Edit]) -> list[Edit]:
    """Two calls may assign to one name, whose fields are then cast for both, or may share a helper."""
    are_shared = [edit.text == ".float()" or "def with_autocast" in edit.text for edit in changes]
    return [edit for index, edit in enumerate(changes) if not (are_shared[index] and edit in changes[:index])]


def _is_within(source: Source, node: cst.CSTNode, calls: dict[cst.Call, Outputs]) -> bool:
    return any(each in calls for each in (node, *source.ancestors(node)))


def _is_argument_of(source: Source, call: cst.Call, models: dict[cst.Call, Site]) -> bool:
    """As in `critic(generator(noise))`, where the outer call's autocast covers both."""
    return any(each in models for each in source.ancestors(call))


def _is_deferred(source: Source, call: cst.Call) -> bool:
    return any(isinstance(each, DEFERRED) for each in source.ancestors(call))


def _builds_a_loss(source: Source, call: cst.Call) -> bool:
    """As in `nn.MSELoss()(model(x), y)`, where the order makes no difference."""
    return (source.qualified(call.func) or "").startswith("torch.nn.")


def _convert_targets(source: Source, assignment: cst.Assign, outputs: Outputs) -> list[Edit]:
    target = assignment.targets[0].target
    if isinstance(outputs, dict):
        return _convert_fields(source, assignment, outputs)
    pairs: list[tuple[cst.BaseExpression, str | list[str]]] = [(target, outputs)]
    if isinstance(outputs, list) and isinstance(target, cst.Tuple | cst.List):
        plain = [each.value for each in target.elements if isinstance(each, cst.Element)]
        pairs = list(zip(plain, outputs, strict=True)) if len(plain) == len(outputs) else pairs
    elif isinstance(outputs, list) and len(set(outputs)) == 1:
        pairs = [(target, "clean" if outputs[0] == "clean" else f"tuple of {outputs[0]}")]
    lines = []
    for node, form in pairs:
        if form == "clean" or _is_never_read(source, node):
            continue
        if (
            isinstance(form, list)
            or form not in CONVERSIONS
            or len(assignment.targets) > 1
            or source.find(cst.Tuple, node)
        ):
            raise Declined(f"what the model returns at {source.site(assignment)} cannot be cast back to fp32")
        lines.append(f"{source.code(node)} = {CONVERSIONS[form].format(name=source.code(node))}")
    return edits.insert_after(source, source.statement(assignment), "\n".join(lines)) if lines else []


def _is_never_read(source: Source, target: cst.BaseExpression) -> bool:
    is_shared = bool(source.find(cst.Global)) or bool(source.find(cst.Nonlocal))
    if is_shared or not isinstance(target, cst.Name):
        return source.code(target) == "_"
    scope = source.scope(target)
    mentions = source.mentions(target.value, scope)
    written = [node for node in mentions if source.is_written(node) and not source.enclosing(node, cst.AugAssign)]
    with_their_own = {source.scope(node) for node in written} - {scope}
    return all(node in written or source.scope(node) in with_their_own for node in mentions)


def _convert_fields(source: Source, assignment: cst.Assign, fields: dict[str, str]) -> list[Edit]:
    """Cast each field where it is read. That takes a result which is never passed on whole."""
    target, changes = assignment.targets[0].target, []
    for node in source.mentions(source.code(target), source.scope(assignment)):
        if source.is_written(node) and isinstance(node, cst.Name) and len(assignment.targets) == 1:
            continue
        read = source.parent(node)
        is_field = isinstance(read, cst.Attribute | cst.Subscript) and not source.is_written(read)
        form = (
            fields.get(source.code(read).removeprefix(source.code(node)).strip(".[]'\"")) if read and is_field else None
        )
        if form not in ("half", "clean") or not isinstance(read, cst.BaseExpression):
            break
        changes += edits.call_method(source, read, "float()") if form == "half" else []
    else:
        if isinstance(target, cst.Name):
            return changes
    raise Declined(f"what the model returns at {source.site(assignment)} cannot be cast back to fp32")


def _operands(source: Source, cast: Cast) -> list[cst.BaseExpression]:
    """The expressions behind a call's positional arguments, as torch received them."""
    nodes = source.expressions_at(cast.site)
    if cast.name == "__setitem__":
        targets = [node for node in nodes if isinstance(node, cst.Subscript)]
        assignment = source.enclosing(targets[0], cst.Assign) if targets else None
        if assignment and [each.target for each in assignment.targets] == targets[:1]:
            return [targets[0].value, targets[0], assignment.value]
        return []
    call = next((node for node in nodes if isinstance(node, cst.Call)), None)
    if not call or (method_name(call) or source.code(call.func)) != cast.name or any(arg.star for arg in call.args):
        return []
    positional = [arg.value for arg in call.args if not arg.keyword]
    is_function = (source.qualified(call.func) or "").startswith("torch.") or not method_name(call)
    return positional if is_function else [receiver(call), *positional]
