"""A function of single elements, applied to arrays as one op.

XLA's memory grows with the square of a function's ops, and the body of a map is not among them.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

_map = Primitive("bf16lower_map")


def as_one_op(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """`function(*arrays)`, for an elementwise function. It can only be lowered."""
    spread = jax.numpy.broadcast_arrays(*arrays)
    return _map.bind(*spread, function=function)  # type: ignore[no-any-return]


@_map.def_abstract_eval
def _result(*arrays: Any, function: Callable[..., jax.Array]) -> Any:
    one = jax.eval_shape(function, *(jax.ShapeDtypeStruct((), each.dtype) for each in arrays))
    return arrays[0].update(dtype=one.dtype, weak_type=False)


def _lower(context: Any, *operands: ir.Value, function: Callable[..., jax.Array]) -> Any:
    def singles(arrays: Any) -> list[Any]:
        return [jax.core.ShapedArray((), each.dtype) for each in arrays]

    (result,) = context.avals_out
    inner = context.replace(avals_in=singles(context.avals_in), avals_out=singles([result]))
    element = mlir.dtype_to_ir_type(result.dtype)
    axes = ir.DenseI64ArrayAttr.get(list(range(result.ndim)))
    op = stablehlo.MapOp(ir.RankedTensorType.get(result.shape, element), list(operands), axes)
    if result.ndim:
        op.attributes["sdy.sharding_rule"] = _elementwise_rule(result.shape, len(operands))
    types = (ir.RankedTensorType.get([], each.type.element_type) for each in operands)
    body = op.regions[0].blocks.append(*types)
    with ir.InsertionPoint(body):
        stablehlo.return_(mlir.lower_fun(function, multiple_results=False)(inner, *body.arguments))
    return op.results


def _elementwise_rule(shape: tuple[int, ...], operands: int) -> ir.Attribute:
    """Early versions of Shardy have none for a map, and would gather its operands."""
    names = [chr(ord("i") + axis) for axis in range(len(shape))]
    axes, sizes = f"[{', '.join(names)}]", ", ".join(map("{}={}".format, names, shape))
    return ir.Attribute.parse(
        f"#sdy.op_sharding_rule<({', '.join([axes] * operands)})->({axes}) {{{sizes}}}>"
    )


mlir.register_lowering(_map, _lower)
