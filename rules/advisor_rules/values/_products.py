"""Matrix products in a form that is slow, or that computes far more than is needed."""

from collections.abc import Iterator
from functools import partial

import libcst as cst

from advisor.analysis import Unhooked
from advisor.analysis.recorded_calls import called_name, operands
from advisor.analysis.taped import Taped, shape_text
from advisor.engine import Declined
from advisor.model.tape import TapedCall
from advisor.patching import Source, edits
from advisor_rules.values._dear import NO_AUTOCAST, Dear, Inlining, Rewritten, with_helper

MATRIX_PRODUCTS = ("mm", "matmul", "__matmul__", "bmm", "_sparse_mm", "spmm")
SMALLEST_SIDE = 32

SPARSE_PRODUCT = '''class SparseProduct({torch}.autograd.Function):
    compressed = {torch}.utils.weak.WeakIdKeyDictionary()

    @staticmethod
    def forward(ctx, matrix, dense):
        known = SparseProduct.compressed
        if matrix not in known or known[matrix][0] != matrix._version:
            known[matrix] = matrix._version, *(each.coalesce().to_sparse_csr() for each in (matrix, matrix.t()))
        _, rows, ctx.transposed = known[matrix]
        return rows @ dense.contiguous()

    @staticmethod
    def backward(ctx, grad):
        return None, ctx.transposed @ grad.contiguous()


def {name}(matrix, dense):
    """A fixed matrix is converted once to compressed rows, which multiply much faster than coordinates."""
    is_fixed = matrix.is_sparse and not (matrix.requires_grad or matrix.is_inference())
    if not is_fixed or dense.dim() != 2 or dense.is_sparse:
        return {torch}.sparse.mm(matrix, dense) if dense.dim() == 2 else matrix @ dense
    return SparseProduct.apply(matrix, dense)'''

WIDE_CONVOLUTION = '''def {name}(layer, image):
    """`layer(image)`. A kernel as wide as the image slides along one axis only, which is much faster as such."""
    is_plain = type(layer) is {torch}.nn.Conv2d and layer.groups == 1 and layer.padding_mode == "zeros"
    is_plain = is_plain and layer.padding[1] == 0 and layer.dilation[1] == 1 and not layer._forward_pre_hooks
    if not is_plain or image.dim() != 4 or image.size(3) != layer.kernel_size[1]:
        return layer(image)
    rows, kernel = (each.transpose(2, 3).flatten(1, 2) for each in (image, layer.weight))
    found = {torch}.conv1d(rows, kernel, layer.bias, layer.stride[0], layer.padding[0], layer.dilation[0])
    return found.unsqueeze(3)'''


def coordinate_products(taped: Taped) -> Iterator[Dear]:
    for call in taped.calls:
        if call.name in MATRIX_PRODUCTS and [each.layout for each in call.inputs] == ["sparse_coo", "strided"]:
            matrix = call.inputs[0]
            if matrix.is_kept and not matrix.requires_grad and call.calls > 2:
                yield Dear(
                    [call],
                    "A fixed sparse matrix is multiplied in coordinate form",
                    f"all {call.calls} watched calls multiplied by the same {shape_text(matrix.shape)} COO matrix",
                    "Multiply by compressed rows. Convert the matrix and its transpose once, with `to_sparse_csr()`.",
                    partial(_compress, taped, call),
                )


def _compress(taped: Taped, call: TapedCall) -> Rewritten:
    source, node = taped.expression(call)
    factors = None if call.through else factors_of(source, node)
    if not factors or source.has_name("SparseProduct"):
        raise Declined(f"the product at {call.site} is made by other code")
    name, helper = with_helper(source, "sparse_product", SPARSE_PRODUCT)
    code = f"{name}({', '.join(source.code(each) for each in factors)})"
    return Rewritten([*helper, *edits.replace(source, node, code)], [NO_AUTOCAST], helper)


def wide_convolutions(taped: Taped) -> Iterator[Dear]:
    for call in taped.calls:
        if call.name == "conv2d" and call.output and len(call.inputs[0].shape) == 4:
            image, kernel = (each.shape for each in call.inputs[:2])
            if kernel[3] == image[3] >= SMALLEST_SIDE and call.output.shape[3] == 1 and image[1] == kernel[1] <= 4:
                yield Dear(
                    [call],
                    "A convolution is as wide as its input",
                    f"a kernel of {shape_text(kernel[2:])} slides over an input of {shape_text(image[2:])}",
                    "Convolve along one axis. Give `conv1d` the width as channels, and a view of the same weights.",
                    partial(_convolve_rows, taped, call),
                )


def _convolve_rows(taped: Taped, call: TapedCall) -> Rewritten:
    source, node = taped.expression(call)
    is_the_layer = call.through == "Conv2d.forward" and isinstance(node, cst.Call)
    if not (is_the_layer and isinstance(node, cst.Call) and len(node.args) == 1 and not node.args[0].keyword):
        raise Declined(f"{call.site} does not call the `Conv2d` layer itself")
    name, helper = with_helper(source, "convolve_rows", WIDE_CONVOLUTION)
    start, end = source.span(node)[0], source.span(node.args[0])[0]
    changes = edits.splice(source, start, end, f"{name}({source.code(node.func)}, ")
    unhooked = Unhooked(source.code(node.func), taped.evidence.program.things(node.func))
    return Rewritten([*helper, *changes], [unhooked], helper)


def diagonals(taped: Taped) -> Iterator[Dear]:
    for call in taped.calls:
        takers = taped.takers(call)
        shape = call.output.shape if call.output and call.name in (*MATRIX_PRODUCTS, "einsum") else []
        is_large = len(shape) >= 2 and min(shape[-2:]) >= SMALLEST_SIDE
        if is_large and takers and all(each.name in ("diag", "diagonal", "trace") for each in takers):
            yield Dear(
                [call, *takers],
                "Only the diagonal of this product is used",
                f"a product of {shape_text(shape)} values is read only by `{takers[0].name}`",
                "Compute the diagonal alone. It is `(a * b.T).sum(1)` for `a @ b`.",
                partial(_only_the_diagonal, taped, call, takers[0]),
            )


def _only_the_diagonal(taped: Taped, product: TapedCall, taker: TapedCall) -> Rewritten:
    source, node = taped.expression(taker)
    inlining, shape = Inlining(source, node), product.output.shape if product.output else []
    given = operands(source, node) if isinstance(node, cst.Call) and not any(a.keyword for a in node.args) else []
    factors = factors_of(source, inlining.value(given[0])) if len(given) == 1 else None
    if not factors or taker.through or len(shape) != 2 or shape[0] != shape[1]:
        raise Declined(f"{taker.site} does not take the main diagonal of a square product")
    name, helper = with_helper(source, "diagonal_of_product", DIAGONAL)
    code = f"{name}({', '.join(source.code(each) for each in factors)})" + ".sum()" * (taker.name == "trace")
    rewritten = inlining.replace(code, factors)
    return Rewritten([*helper, *rewritten.edits], rewritten.assumes)


DIAGONAL = """def {name}(left, right):
    count = min(left.size(0), right.size(1))
    return (left[:count] * right[:, :count].T).sum(1)"""


def inverses(taped: Taped) -> Iterator[Dear]:
    for call in taped.calls:
        takers = taped.takers(call)
        if (
            call.name in ("inverse", "linalg_inv")
            and call.output
            and len(takers) == 1
            and takers[0].name in MATRIX_PRODUCTS
        ):
            side, product = call.output.shape[-1], takers[0].output
            if (
                product
                and 2 * product.size <= call.output.size
                and takers[0].calls <= call.calls
                and side >= SMALLEST_SIDE
            ):
                yield Dear(
                    [call, *takers],
                    "A matrix is inverted in order to be multiplied once",
                    f"an inverse of {shape_text(call.output.shape)} values gives only {shape_text(product.shape)}",
                    "Solve the system. `torch.linalg.solve(a, b)` equals `a.inverse() @ b`.",
                    partial(_solve, taped, takers[0]),
                )


def _solve(taped: Taped, product: TapedCall) -> Rewritten:
    source, node = taped.expression(product)
    inlining, factors = Inlining(source, node), factors_of(source, node)
    inverse = inlining.value(factors[0]) if factors else None
    is_on_the_left = isinstance(inverse, cst.Call) and called_name(source, inverse) in ("inverse", "inv")
    if not (factors and isinstance(inverse, cst.Call) and is_on_the_left) or len(product.inputs[0].shape) != 2:
        raise Declined(f"{product.site} does not multiply by one inverse from the left")
    solve, imports = edits.reference(source, "torch.linalg.solve")
    kept = [operands(source, inverse)[0], factors[1]]
    rewritten = inlining.replace(f"{solve}({', '.join(source.code(each) for each in kept)})", kept)
    return Rewritten([*imports, *rewritten.edits], [*rewritten.assumes, NO_AUTOCAST])


def factors_of(source: Source, node: cst.BaseExpression) -> list[cst.BaseExpression] | None:
    if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.MatrixMultiply):
        return [node.left, node.right]
    if isinstance(node, cst.Call) and called_name(source, node) in MATRIX_PRODUCTS:
        given = operands(source, node)
        return given if len(given) == 2 and not any(arg.keyword or arg.star for arg in node.args) else None
    return None
