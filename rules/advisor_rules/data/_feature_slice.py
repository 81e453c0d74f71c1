"""The statements of a loop or a `forward` that lead from a batch to a frozen model's features, sample by sample."""

from dataclasses import dataclass, field

import libcst as cst

from advisor.analysis import Place, Program, SetOnce
from advisor.analysis.variables import assigned_name, changed_in, contains, number, only_part
from advisor.engine import Declined
from advisor.patching import Source, argument, is_constant, method_name, receiver

MOVES = ("to", "cuda", "cpu", "type")
ELEMENTWISE = (
    *("float", "half", "bfloat16", "double", "long", "detach", "contiguous", "clone", "div", "sub", "mul", "add"),
    *("clamp", "relu", "interpolate", "adaptive_avg_pool2d", "adaptive_max_pool2d", "avg_pool2d"),
)
ALONG_A_DIMENSION = ("flatten", "squeeze", "unsqueeze", "mean", "sum", "amax", "softmax", "log_softmax")
CONTEXTS = ("no_grad", "inference_mode", "autocast")


@dataclass
class FeatureSlice:
    program: Program
    source: Source
    block: cst.For | cst.FunctionDef
    given: list[str]
    """The variables that receive the batch."""
    call: cst.Call
    ends_within_the_call: bool = False
    """The model is only partly frozen, so what it returns is no feature."""
    derived: set[str] = field(default_factory=set)
    """Variables that depend only on the samples."""
    moved: list[cst.SimpleStatementLine] = field(default_factory=list)
    inline: cst.BaseExpression | None = None
    """The features, where they are part of a statement that does more."""

    def __post_init__(self) -> None:
        source = self.source
        self.derived = set(self.given)
        statements = flattened(source, self.block.body)
        holder = next((each for each in statements if contains(source, each, self.call)), None)
        if not isinstance(holder, cst.SimpleStatementLine) or self.is_in_a_branch(self.call):
            raise Declined("the model is called under a condition, or in an inner loop")
        position, read = statements.index(holder), set[str]()
        for statement in statements[:position]:
            if not self._move(statement, unless=read):
                if self.derived & changed_in(source, [statement]):
                    raise Declined(f"{source.site(statement)} changes the batch in a way that may not repeat")
                read |= {each.value for each in source.find(cst.Name, statement) if not size_asked(source, each)}
        if not self.is_per_sample(self.call):
            raise Declined(f"the model's input at {source.site(self.call)} may depend on more than the sample")
        if self.ends_within_the_call or not self._move(holder, unless=read):
            self.inline = self.call if self.ends_within_the_call else self.widest(self.call)
            return
        for statement in statements[position + 1 :]:  # pooling, which makes the features smaller
            if not (
                source.has_name(*changed_in(source, self.moved[-1:]), within=statement) and self._move(statement, read)
            ):
                break

    def contexts(self, node: cst.CSTNode) -> list[cst.With]:
        """Those within the block, outermost first."""
        around = (each for each in self.source.ancestors(node) if isinstance(each, cst.With))
        return [each for each in around if contains(self.source, self.block, each)][::-1]

    def containers(self, is_batch_one: bool, is_output_one: bool) -> set[str]:
        """The variables that end up with several tensors, given whether a batch and the model's output are such."""
        found = set(self.given) if is_batch_one else set()
        for statement in self.moved:
            part = cst.ensure_type(statement.body[0], cst.Assign)
            is_alias = isinstance(part.value, cst.Name) and part.value.value in found
            is_one = (
                is_alias
                or isinstance(part.value, cst.DictComp | cst.Tuple)
                or (is_output_one and part.value is self.call)
            )
            found -= changed_in(self.source, [statement])
            found |= {name} if is_one and (name := assigned_name(part)) else set()
        return found

    def is_in_a_branch(self, node: cst.CSTNode) -> bool:
        kinds = (cst.If, cst.IfExp, cst.BooleanOperation, cst.Try, cst.For, cst.While, cst.BaseComp, cst.Lambda)
        around = (each for each in self.source.ancestors(node) if isinstance(each, kinds) or each is self.block)
        return next(around) is not self.block

    def widest(self, node: cst.BaseExpression) -> cst.BaseExpression:
        """The largest expression around the node that still depends only on the samples."""
        widest = node
        for each in self.source.ancestors(node):
            if isinstance(each, cst.BaseSmallStatement | cst.Tuple | cst.List):
                break
            if isinstance(each, cst.BaseExpression) and self.is_per_sample(each):
                widest = each
        return widest

    def is_per_sample(self, node: cst.CSTNode) -> bool:
        """Whether it has one row for each sample, which depends on that sample alone."""
        match node:
            case cst.Name():
                return node.value in self.derived
            case cst.Tuple():
                return all(self.is_per_sample(each.value) for each in node.elements)
            case cst.Attribute():
                is_output = node.attr.value.endswith(("_state", "_states", "_output", "_embeds", "logits"))
                return is_output and self.is_per_sample(node.value)
            case cst.Subscript():
                return self.is_per_sample(node.value) and self._keeps_rows(node)
            case cst.BinaryOperation():
                sides = (node.left, node.right)
                is_of_rows = any(map(self.is_per_sample, sides)) and not isinstance(node.operator, cst.MatrixMultiply)
                return is_of_rows and all(map(self._is_steady, sides))
            case cst.DictComp():
                return self._moves_each_item(node)
            case cst.Call():
                return self._is_per_sample_call(node)
        return False

    def _move(self, statement: cst.CSTNode, unless: set[str]) -> bool:
        """`unless` has the names that statements which stay have read, and which must not be set ahead of them."""
        part = only_part(statement)
        if not (isinstance(part, cst.Assign) and len(part.targets) == 1 and self.is_per_sample(part.value)):
            return False
        target = part.targets[0].target
        names = [each.value for each in target.elements] if isinstance(target, cst.Tuple) else [target]
        written = {each.value for each in names if isinstance(each, cst.Name)}
        if not all(isinstance(each, cst.Name) for each in names) or written & unless:
            return False
        self.derived |= written
        self.moved.append(cst.ensure_type(statement, cst.SimpleStatementLine))
        return True

    def _is_steady(self, node: cst.BaseExpression) -> bool:
        return self.is_per_sample(node) or self._is_fixed(node)

    def _is_fixed(self, node: cst.BaseExpression) -> bool:
        source = self.source
        if isinstance(node, cst.Tuple | cst.List):
            return all(self._is_fixed(each.value) for each in node.elements)
        if not isinstance(node, cst.Name) or is_constant(node, "True", "False", "None"):
            return number(source, node) is not None or isinstance(node, cst.SimpleString | cst.Name)
        writes = [each for each in source.mentions(node.value) if source.is_written(each)]
        is_parameter = any(each.name.value == node.value for each in source.find(cst.Param, source.scope(node)))
        is_set_up = len(writes) == 1 and not source.loops_around(writes[0]) and not is_parameter
        return is_set_up and SetOnce(Place(source, node)).holds(self.program)

    def _keeps_rows(self, node: cst.Subscript) -> bool:
        first, *others = (each.slice for each in node.slice)
        if not others:  # an entry of a batch, or of the model's output
            return isinstance(first, cst.Index) and self._is_fixed(first.value)
        names = (name for each in others for name in self.source.find(cst.Name, each))
        return self.source.code(first) in (":", "...") and all(map(self._is_fixed, names))

    def _moves_each_item(self, node: cst.DictComp) -> bool:
        items = node.for_in.iter
        is_of_a_batch = isinstance(items, cst.Call) and method_name(items) == "items" and not node.for_in.inner_for_in
        is_moved = isinstance(node.value, cst.Call) and method_name(node.value) in MOVES
        if not (is_of_a_batch and is_moved and self.is_per_sample(receiver(cst.ensure_type(items, cst.Call)))):
            return False
        return isinstance(receiver(cst.ensure_type(node.value, cst.Call)), cst.Name) and not node.for_in.ifs

    def _is_per_sample_call(self, call: cst.Call) -> bool:
        source, given = self.source, [each.value for each in call.args]
        if call is self.call:
            return any(map(self.is_per_sample, given)) and all(map(self._is_steady, given))
        function = source.qualified(call.func) or ""
        is_function = function.startswith("torch.") and bool(given)
        if not (is_function or method_name(call)) or not self.is_per_sample(
            given[0] if is_function else receiver(call)
        ):
            return False
        name, rest = function.rpartition(".")[2] if is_function else method_name(call), given[is_function:]
        if name in MOVES:
            return True
        if name in ("view", "reshape"):
            return bool(rest) and self._counts_rows(rest[0]) and all(map(self._is_fixed, rest[1:]))
        if not all(map(self._is_steady, rest)):
            return False
        if name in ("permute", "repeat", "expand"):
            return bool(rest) and number(source, rest[0]) == {"permute": 0, "repeat": 1, "expand": -1}[name]
        if name in (*ALONG_A_DIMENSION, "norm", "normalize"):
            position = is_function + (name in ("norm", "normalize"))
            along = argument(call, "dim", position) or argument(call, "start_dim")
            return self._spares_the_rows(along.value) if along else name == "normalize"
        return name in ELEMENTWISE

    def _spares_the_rows(self, dimensions: cst.BaseExpression) -> bool:
        parts = [each.value for each in dimensions.elements] if isinstance(dimensions, cst.Tuple | cst.List) else None
        return all(number(self.source, each) for each in parts or [dimensions])

    def _counts_rows(self, node: cst.BaseExpression) -> bool:
        code = self.source.code(node)
        return code == "-1" or any(code in _sizes_of(name) for name in self.derived)


def _sizes_of(name: str) -> tuple[str, ...]:
    """The ways to ask a batch how many samples it has."""
    return f"len({name})", f"{name}.size(0)", f"{name}.shape[0]"


def size_asked(source: Source, mention: cst.BaseExpression) -> cst.BaseExpression | None:
    """The expression in which a variable is only asked for its number of samples."""
    around = (each for each in source.ancestors(mention) if isinstance(each, cst.Call | cst.Subscript))
    return next((each for each in around if source.code(each) in _sizes_of(source.code(mention))), None)


def flattened(source: Source, block: cst.BaseSuite) -> list[cst.CSTNode]:
    """With the statements of blocks such as `with torch.no_grad():` in their place."""
    found: list[cst.CSTNode] = []
    for statement in block.body:
        opens = isinstance(statement, cst.With) and isinstance(statement.body, cst.IndentedBlock)
        if isinstance(statement, cst.With) and opens and all(_is_a_mode(source, each) for each in statement.items):
            found += flattened(source, statement.body)
        else:
            found.append(statement)
    return found


def _is_a_mode(source: Source, item: cst.WithItem) -> bool:
    name = source.qualified(item.item.func) or "" if isinstance(item.item, cst.Call) else ""
    return name.startswith("torch.") and name.rpartition(".")[2] in CONTEXTS and not item.asname


def batch_loop(source: Source, loop: cst.CSTNode) -> tuple[cst.For, cst.BaseExpression, cst.BaseExpression]:
    """The loop, what receives each batch, and the loader, seen through `enumerate` and progress bars."""
    if not isinstance(loop, cst.For) or not isinstance(loop.body, cst.IndentedBlock):
        raise Declined("the batches do not come from a plain `for` loop")
    target: cst.BaseExpression = loop.target
    loader = loop.iter
    for _ in range(4):
        if isinstance(loader, cst.Name) and (bar := _bar_named(source, loop, loader)):
            loader = bar
        if not (isinstance(loader, cst.Call) and loader.args):
            break
        name = source.qualified(loader.func) or ""
        if name == "enumerate" and isinstance(target, cst.Tuple) and len(target.elements) == 2:
            target = target.elements[1].value
        elif not name.endswith("tqdm"):
            break
        loader = loader.args[0].value
    if not isinstance(loader, cst.Name | cst.Attribute | cst.Subscript):
        raise Declined(f"the loop at {source.site(loop)} does not run over one loader")
    return loop, target, loader


def _bar_named(source: Source, loop: cst.For, name: cst.Name) -> cst.Call | None:
    """Of `bar = tqdm(loader)`, in the loop's own block, where nothing asks the bar for its length."""
    earlier = source.siblings(loop)[: source.siblings(loop).index(loop)]
    values = [each.value for statement in earlier for each in source.assignments(name.value, statement)]
    is_measured = any(source.code(each) == f"len({name.value})" for each in source.find(cst.Call, source.scope(loop)))
    if not values or is_measured or not isinstance(values[-1], cst.Call):
        return None
    return values[-1] if (source.qualified(values[-1].func) or "").endswith("tqdm") else None
