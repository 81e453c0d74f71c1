"""Reads the tape: which call feeds which, where a call is written, and what a set of calls costs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import libcst as cst

from advisor.analysis.evidence import Evidence
from advisor.analysis.line_costs import epoch_share_between_steps, matters, share_between_steps, share_with_backward
from advisor.analysis.recorded_calls import OPERATORS, called_name
from advisor.model.base import Site
from advisor.model.report import Cost
from advisor.model.tape import TapedCall
from advisor.patching.source import Declined, Source

SMALLEST_SHARE = 0.05
VIEWS = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "permute", "t", "__getitem__"),
    *("expand", "expand_as", "view_as", "contiguous", "detach", "split", "chunk", "unbind", "narrow", "select"),
}
CASTS = {"to", "float", "double", "half", "long", "int", "bool", "type", "type_as", "cuda", "cpu", "clone"}
ELEMENTWISE = {
    *("add", "sub", "mul", "div", "pow", "neg", "abs", "square", "sqrt", "rsqrt", "exp", "log", "__rsub__", "__rdiv__"),
    *("__rpow__", "eq", "ne", "gt", "lt", "ge", "le", "__eq__", "__and__", "__or__", "__invert__", "logical_and"),
    *("where", "masked_fill", "clamp", "clamp_min", "clamp_max", "relu", "gelu", "silu", "tanh", "sigmoid"),
    *("maximum", "minimum", "cos", "sin", "log1p", "softplus", "leaky_relu"),
}
REDUCTIONS = {"sum", "mean", "norm", "linalg_norm", "linalg_vector_norm", "amax", "amin", "any", "all", "logsumexp"}
PRODUCTS = {"linear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "dot", "addmm", "einsum"}
REPEATABLE = {
    *(VIEWS | CASTS | ELEMENTWISE | REDUCTIONS | PRODUCTS),
    *("softmax", "log_softmax", "normalize", "layer_norm", "rms_norm", "cat", "stack", "max", "min", "argmax"),
    *("argmin", "cosine_similarity", "mse_loss", "l1_loss", "cross_entropy", "conv1d", "conv2d", "std", "var", "outer"),
    *("cdist", "topk", "sort", "argsort", "gather", "index_select", "cumsum", "cumprod", "prod", "median", "quantile"),
    *("tril", "triu", "diag", "diagonal", "trace", "flip", "roll", "repeat", "tile", "pad", "one_hot", "embedding"),
    *("linalg_svdvals", "linalg_svd", "svd", "linalg_eigvalsh", "linalg_matrix_norm", "linalg_matrix_rank", "pdist"),
    *("nll_loss", "kl_div", "smooth_l1_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits", "log2"),
    *("interpolate", "avg_pool2d", "max_pool2d", "adaptive_avg_pool2d", "conv_transpose2d", "conv3d", "group_norm"),
    *("pairwise_distance", "log_sigmoid", "elu", "sign", "round", "floor", "log10", "arange", "eye", "zeros", "ones"),
    *("zeros_like", "ones_like", "fft_fft", "fft_rfft", "fft_fft2", "fft_rfft2", "cov", "corrcoef", "reciprocal"),
}
"""Calls that draw no random numbers and change nothing, whatever mode a model is in."""
OPERATOR_NAMES = OPERATORS | {cst.BitAnd: ("__and__",), cst.MatrixMultiply: ("matmul", "__matmul__", "__rmatmul__")}

Line = tuple[str, int]


class Taped:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.calls = evidence, evidence.survey.tape.calls

    @cached_property
    def _takers(self) -> dict[int, list[TapedCall]]:
        takers = defaultdict(list)
        for call in self.calls:
            for source in self.sources(call):
                takers[id(source)].append(call)
        return takers

    def sources(self, call: TapedCall) -> list[TapedCall]:
        return [self.calls[place] for place in call.sources]

    def takers(self, call: TapedCall) -> list[TapedCall]:
        return self._takers.get(id(call), [])

    def onward(self, first: TapedCall, passes: Callable[[TapedCall], bool]) -> tuple[list[TapedCall], list[TapedCall]]:
        """The calls that a result goes through while they pass a test, and those at which it then arrives."""
        inside, ends = [first], list[TapedCall]()
        for call in inside:
            for taker in self.takers(call):
                if not any(taker is each for each in (*inside, *ends)):
                    (inside if passes(taker) else ends).append(taker)
        return inside, ends

    def under(self, file: str, lines: Iterable[int]) -> list[TapedCall]:
        """The calls that these lines make, themselves or through other code."""
        wanted = set(lines)
        return [call for call in self.calls if any(each.file == file and each.line in wanted for each in call.stack)]

    def within(self, source: Source, node: cst.CSTNode) -> list[TapedCall]:
        """The calls that this piece of code makes, itself or through other code."""
        start, end = _positions(source, node)

        def is_inside(site: Site) -> bool:
            """A `with` is left where its block ends, on the line of its header."""
            return site.file == source.file and site.line >= start[0] and start < (site.call_end or start) <= end

        # In `x + f(y)`, the sum ends where the call does.
        last = source.span(node)[1]
        inner = (each for each in source.find(cst.BaseExpression, node) if source.span(each)[1] == last)
        outer = (each for each in source.ancestors(node) if each is not source.module and source.span(each)[1] == last)
        around = {name for each in outer for name in _names(source, each)}
        around -= {name for each in inner for name in _names(source, each)}
        calls = (call for call in self.calls if any(map(is_inside, call.stack)))
        return [call for call in calls if call.through or call.site.call_end != end or call.name not in around]

    def made_by(self, source: Source, node: cst.BaseExpression) -> list[TapedCall]:
        """The calls that a called layer or function makes, without those for its arguments."""
        end = _positions(source, node)[1]
        return [call for call in self.within(source, node) if any(each.call_end == end for each in call.stack)]

    def written_as(self, source: Source, node: cst.CSTNode) -> TapedCall | None:
        """The call that this very expression makes."""
        end, names = _positions(source, node)[1], _names(source, node)
        here = (call for call in self.calls if call.site.file == source.file and call.site.call_end == end)
        return next((call for call in here if not call.through and call.name in names), None)

    def expression(self, call: TapedCall) -> tuple[Source, cst.BaseExpression]:
        source = self.evidence.source(call.site)
        for node in source.expressions_at(call.site):
            if isinstance(node, cst.Call) if call.through else call.name in _names(source, node):
                return source, node
        raise Declined(f"the call at {call.site} is made indirectly")

    def cost(self, calls: list[TapedCall]) -> Cost | None:
        """With their backward pass. A line is shared by the time of its calls. None if it is too small to report."""
        lines = list(dict.fromkeys(line_of(call.site) for call in calls))
        on_lines = sum(call.seconds for call in self.calls if line_of(call.site) in lines)
        return cost_of_lines(self.evidence, lines, sum(call.seconds for call in calls) / (on_lines or 1))


def cost_of_lines(evidence: Evidence, lines: list[Line], part: float = 1) -> Cost | None:
    """As a share of a step, or of an epoch if more of it lies between the steps."""
    in_steps, between = part * share_with_backward(evidence, lines), part * epoch_share_between_steps(evidence, lines)
    if between > in_steps * steps_share(evidence):
        return Cost(epoch_share=between) if between >= SMALLEST_SHARE else None
    return evidence.cost(in_steps) if matters(evidence, in_steps, SMALLEST_SHARE) else None


def steps_share(evidence: Evidence) -> float:
    """The part of an epoch that is steps."""
    return 1 - share_between_steps(evidence)


def line_of(site: Site) -> Line:
    return site.file, site.line


def by_line(calls: Iterable[TapedCall]) -> Iterator[list[TapedCall]]:
    groups = defaultdict(list)
    for call in calls:
        groups[line_of(call.site)].append(call)
    return iter(groups.values())


def shape_text(shape: list[int]) -> str:
    return " x ".join(f"{length:,}" for length in shape)


def _positions(source: Source, node: cst.CSTNode) -> list[tuple[int, int]]:
    """Of its start and its end: the line, and the column in bytes, as Python's code objects give them."""
    lines = source.lines(node)
    ends = zip((lines[0], lines[-1]), source.span(node), strict=True)
    return [(line, len(source.text[source.line_start(line) : offset].encode())) for line, offset in ends]


def _names(source: Source, node: cst.CSTNode) -> tuple[str, ...]:
    if isinstance(node, cst.BinaryOperation | cst.AugAssign):
        return OPERATOR_NAMES.get(type(node.operator), ())
    if isinstance(node, cst.Subscript):
        return "__getitem__", "__setitem__"
    name = called_name(source, node)
    return (name, f"_sparse_{name}", f"linalg_{name}", name.removeprefix("sp")) if name else ()
