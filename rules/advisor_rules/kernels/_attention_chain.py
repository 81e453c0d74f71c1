"""Follows a product of queries and keys through scale, mask, softmax and dropout to the product with the values."""

from dataclasses import dataclass, field

import libcst as cst

from advisor.analysis.recorded_calls import RecordedCalls, called_name, operands
from advisor.analysis.variables import assigned_name, contains, number, only_part, readers
from advisor.model.recording import Operation
from advisor.patching import Source, Statement, argument

PRODUCTS = ("matmul", "bmm", "einsum")
CASTS = ("float", "type_as", "to", "type", "contiguous")
MOST_LINKS = 32


@dataclass(frozen=True)
class Product:
    node: cst.BaseExpression
    left: cst.BaseExpression
    right: cst.BaseExpression
    equation: str | None
    made: Operation


@dataclass(frozen=True)
class ChainLink:
    """One thing that is done to the scores."""

    kind: str
    """`multiply`, `divide`, `add`, `fill`, `keep` (the `where` form of a mask), `softmax`, `dropout` or `cast`."""
    node: cst.CSTNode
    arguments: list[cst.BaseExpression]
    made: Operation | None
    guard: cst.If | None = None


@dataclass
class Chain:
    scores: Product
    links: list[ChainLink] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    """Those that only pass the scores on."""
    mix: Product | None = None
    strays: list[cst.BaseExpression] = field(default_factory=list)
    """Other mentions of the scores or weights."""


def product_at(calls: RecordedCalls, node: cst.CSTNode) -> Product | None:
    source, made = calls.source, calls.of(node)
    if not made or made.name not in PRODUCTS or len(made.inputs) != 2:
        return None
    if isinstance(node, cst.BinaryOperation):
        return Product(node, node.left, node.right, None, made)
    assert isinstance(node, cst.Call)
    given, equation = operands(source, node), None
    if made.name == "einsum":
        if not isinstance(given[0], cst.SimpleString):
            return None
        equation, given = given[0].raw_value.replace(" ", "").replace("...", "."), given[1:]
        if isinstance(given[0], cst.List | cst.Tuple):
            given = [element.value for element in given[0].elements]
    return Product(node, given[0], given[1], equation, made) if len(given) == 2 else None


def follow(calls: RecordedCalls, scores: Product) -> Chain | None:
    """None unless the scores go through a softmax into a second product."""
    source, chain = calls.source, Chain(scores)
    node: cst.CSTNode = scores.node
    for _ in range(MOST_LINKS):
        user = _user(source, node)
        if user and (mix := product_at(calls, user)):
            chain.mix = mix
            return chain if mix.left is node and any(link.kind == "softmax" for link in chain.links) else None
        if user and (link := _link(calls, user, node, source.statement(scores.node))):
            chain.links.append(link)
            node = user
        elif following := _next_mention(calls, chain, node):
            node = following
        else:
            return None
    return None


def _user(source: Source, node: cst.CSTNode) -> cst.CSTNode | None:
    parent = source.parent(node)
    user = source.parent(parent) if isinstance(parent, cst.Arg | cst.Attribute) else parent
    return user if isinstance(user, cst.Call | cst.BinaryOperation | cst.AugAssign) else None


def _next_mention(calls: RecordedCalls, chain: Chain, node: cst.CSTNode) -> cst.BaseExpression | None:
    """Where the chain goes on once a statement has left the value in a variable."""
    source, statement = calls.source, calls.source.statement(node)
    name, start = _variable_left(source, statement, node), source.statement(chain.scores.node)
    if not name:
        return None
    chain.statements.append(statement)
    guard = _guard(source, statement, start)
    if guard and name != _variable_left(source, chain.statements[-2], None):
        return None  # the path around the `if` leaves the scores in another variable
    uses = [each for each in readers(source, statement, name) if source.span(each) > source.span(statement)]
    onward = next((each for each in uses if _carries_on(calls, each, start)), None)
    if onward is None:
        return None
    # Mentions after a statement that updates the variable in place, or only sometimes, are met again from there.
    update = source.statement(onward)
    met_again = _variable_left(source, update, None) == name
    seen = [each for each in readers(source, statement, name) if each is not onward]
    chain.strays += [each for each in seen if not (met_again and source.span(each)[0] >= source.span(update)[1])]
    return onward


def _variable_left(source: Source, statement: Statement, value: cst.CSTNode | None) -> str | None:
    """The variable that a statement sets or updates. With `value`, that must be all that the statement computes."""
    part = only_part(statement)
    if isinstance(part, cst.Assign) and value in (None, part.value):
        return assigned_name(part)
    if isinstance(part, cst.AugAssign) and value in (None, part) and isinstance(part.target, cst.Name):
        return part.target.value
    if isinstance(part, cst.Expr) and value in (None, part.value):
        inner = part.value
        while (
            isinstance(inner, cst.Call) and isinstance(inner.func, cst.Attribute) and inner.func.attr.value[-1] == "_"
        ):
            inner = inner.func.value
        return inner.value if isinstance(inner, cst.Name) else None
    return None


def _guard(source: Source, statement: Statement, start: Statement) -> cst.If | None:
    owner = source.parent(source.parent(statement) or statement)
    return owner if isinstance(owner, cst.If) and not contains(source, owner, start) else None


def _carries_on(calls: RecordedCalls, mention: cst.BaseExpression, start: Statement) -> bool:
    source, user = calls.source, _user(calls.source, mention)
    guard, siblings = _guard(source, source.statement(mention), start), source.siblings(start)
    if not user or (guard or source.statement(mention)) not in siblings or (guard and guard.orelse):
        return False
    return bool((product_at(calls, user) and not guard) or _link(calls, user, mention, start))


def _link(calls: RecordedCalls, user: cst.CSTNode, node: cst.CSTNode, start: Statement) -> ChainLink | None:
    source = calls.source
    found = _operator(user, node) if not isinstance(user, cst.Call) else _call(source, user, node)
    return found and ChainLink(found[0], user, found[1], calls.of(user), _guard(source, source.statement(user), start))


def _operator(user: cst.CSTNode, node: cst.CSTNode) -> tuple[str, list[cst.BaseExpression]] | None:
    assert isinstance(user, cst.BinaryOperation | cst.AugAssign)
    left, right = (user.left, user.right) if isinstance(user, cst.BinaryOperation) else (user.target, user.value)
    kind = type(user.operator).__name__.removesuffix("Assign").lower()
    commutes = kind in ("add", "multiply") and isinstance(user, cst.BinaryOperation)
    if kind in ("add", "multiply", "divide") and (left is node or (commutes and right is node)):
        return kind, [right if left is node else left]
    return None


def _call(source: Source, call: cst.Call, node: cst.CSTNode) -> tuple[str, list[cst.BaseExpression]] | None:
    if layer := layer_called(source, call):
        kind = (called_name(source, layer) or "").lower()
        axis = argument(layer, "dim", 0)
        return kind, [axis.value] if kind == "softmax" and axis else []
    name, given = (called_name(source, call) or "").removesuffix("_"), operands(source, call)
    named = {arg.keyword.value: arg.value for arg in call.args if arg.keyword}
    if (
        name == "where"
        and len(given) == 3
        and not named
        and node in given[1:]
        and source.qualified(call.func) == "torch.where"
    ):
        return ("keep", [given[0], given[2]]) if given[1] is node else ("fill", [given[0], given[1]])
    if given[:1] != [node]:
        return None
    if name == "masked_fill":
        return "fill", [*given[1:], *(named[each] for each in ("mask", "value") if each in named)]
    if name == "softmax":
        return name, [named["dim"]] if "dim" in named else given[1:2]
    if name == "dropout" and source.qualified(call.func) == "torch.nn.functional.dropout":
        return name, []
    if name in ("mul", "div", "add") and len(given) == 2 and not named:
        return {"mul": "multiply", "div": "divide", "add": "add"}[name], given[1:]
    return ("cast", []) if name in CASTS and all(number(source, each) is None for each in given) else None


def layer_called(source: Source, call: cst.Call) -> cst.Call | None:
    """The `nn.Dropout(...)` or `nn.Softmax(...)` that is the only thing ever assigned to what is called."""
    owner = source.enclosing(call, cst.ClassDef)
    values = [each.value for each in source.assignments(source.code(call.func), owner)] if owner else []
    layer = values[0] if len(values) == 1 else None
    is_known = isinstance(layer, cst.Call) and source.qualified(layer.func) in ("torch.nn.Dropout", "torch.nn.Softmax")
    return layer if isinstance(layer, cst.Call) and is_known else None
