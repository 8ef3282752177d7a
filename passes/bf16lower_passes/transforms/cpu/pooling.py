"""Write max pooling and its gradient as elementwise ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir.graph import combiner
from bf16lower_passes.ir.nodes import Block, Node, Place, Value
from bf16lower_passes.ir.op_table import POOLING, Role
from bf16lower_passes.ir.reductions import starts_at
from bf16lower_passes.ir.semantics import comparison_direction
from bf16lower_passes.rewrites.kernel_calls import call_kernel
from bf16lower_passes.transforms.cpu.product import Backend

_FEWEST_ELEMENTS = 2**16
_MOST_TAPS = 27
_REASON = Reason("pooling", "this max pooling, or its gradient, is now elementwise")


@exact(Rewrite.POOLING)
def unroll_pooling(program: Program, backend: Backend) -> None:
    for node in filter(_is_small_window, program.with_role(Role.OTHER)):
        from bf16lower_kernels.pooling import max_pool, max_pool_gradient

        window, strides = _listed(node, "window_dimensions"), _listed(node, "window_strides")
        overlap = math.prod(-(-taps // step) for taps, step in zip(window, strides, strict=True))
        if _is_max_pool(node) and overlap > 1:  # XLA has a kernel for windows that lie apart.
            _replace(program, node, max_pool, node.inputs[:1], padding=_padding(node))
        elif _is_max_pool_gradient(node) and overlap <= backend.most_pool_overlap:
            _replace(program, node, max_pool_gradient, node.inputs[:2])


def _replace(
    program: Program, node: Node, kernel: Callable[..., Any], inputs: Sequence[Value], **static: Any
) -> None:
    program.record("rewritten", node, _REASON)
    static |= {"window": _listed(node, "window_dimensions")}
    static |= {"strides": _listed(node, "window_strides")}
    (result,) = call_kernel(program, Place.before(node), kernel, inputs, **static)
    program.replace_op(node, result)


def _is_small_window(node: Node) -> bool:
    if node.name not in POOLING or len(node.outputs) != 1:
        return False
    x = node.inputs[0]
    return (
        all(value.is_static and value.size for value in (*node.inputs, node.output))
        and x.dtype in ("bf16", "f32")
        and x.size >= _FEWEST_ELEMENTS
        and _listed(node, "window_dimensions")[-1] == 1  # Or its loops would not be vectorized.
        and math.prod(_listed(node, "window_dimensions")) <= _MOST_TAPS
        and {*_listed(node, "base_dilations"), *_listed(node, "window_dilations")} == {1}
        and node.attribute("sdy.sharding") is None
    )


def _is_max_pool(node: Node) -> bool:
    is_maximum = node.name == "reduce_window" and combiner(node) == "maximum"
    return is_maximum and starts_at(node, -math.inf)


def _is_max_pool_gradient(node: Node) -> bool:
    if node.name != "select_and_scatter" or any(map(any, _padding(node))):
        return False  # For a CPU, JAX pads beforehand.
    select, scatter = map(_only_op, node.regions)
    if select is None or scatter is None or "TOTALORDER" in str(select.attribute("compare_type")):
        return False
    keeps_first = select.name == "compare" and comparison_direction(select) == "GE"
    return keeps_first and scatter.name == "add" and starts_at(node, 0)


def _listed(node: Node, name: str) -> tuple[int, ...]:
    return tuple(node.attribute(name) or [1] * len(node.output.shape))


def _padding(node: Node) -> tuple[tuple[int, int], ...]:
    padding = node.attribute("padding")
    return () if padding is None else tuple(map(tuple, np.array(padding).tolist()))


def _only_op(body: Block) -> Node | None:
    """The op that a region applies to its arguments, in their order."""
    node = body.terminator.inputs[0].producer
    return node if node.inputs == body.arguments else None
