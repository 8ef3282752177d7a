"""--bf16-store-constants: hold a module's large f32 constants, such as its weights, in bf16."""

import ml_dtypes
import numpy as np
from jaxlib.mlir import ir

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.declarations import StoreConstants
from bf16lower_passes.formats import BF16
from bf16lower_passes.ir.nodes import Node, Place, with_dtype
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.semantics import f32_table
from bf16lower_passes.sensitivity import Sensitivity

# Of the steps between neighbouring elements. Weights lose 0.1%, and a grid of positions all.
_LARGEST_BLUR = 0.05
_SAMPLE = 2**16
_BLURRED = Reason("smooth-table", "bf16 would blur the steps between its neighbouring elements")
_STORED = Reason("stored-constant", "this constant is now held in bf16")


def run(program: Program, options: StoreConstants) -> None:
    sensitivity = Sensitivity(program, options.keep, None, options.narrow)
    verdicts = {
        node: _reason_to_keep(node, table.reshape(node.output.shape), sensitivity)
        for node in program.with_role(Role.CONSTANT)
        if (table := f32_table(node)) is not None and table.nbytes >= options.min_bytes
    }
    for node, reason in verdicts.items():
        program.record("rewritten" if reason is None else "kept", node, reason or _STORED)
        if reason is None:
            _store(program, node)


def _reason_to_keep(node: Node, table: np.ndarray, sensitivity: Sensitivity) -> Reason | None:
    kept = (sensitivity.keep.reason(each) for each in (node, *node.output.users))
    reason = next(filter(None, kept), None) or sensitivity.reason_to_keep(node.output, BF16)
    return reason or (_BLURRED if _is_blurred(table) else None)


def _is_blurred(table: np.ndarray) -> bool:
    """Whether its meaning lies in differences that are small beside its values, along any axis."""
    with np.errstate(all="ignore"):
        for axis, size in enumerate(table.shape):
            lines = np.moveaxis(table, axis, -1)
            count = max(1, _SAMPLE // size)
            # Lines from all over the table, without a copy of it.
            chosen = np.linspace(0, table.size // size - 1, count).astype(int)
            sample = lines[np.unravel_index(chosen, lines.shape[:-1])] if table.ndim > 1 else lines
            steps, rounded = np.diff(sample), np.diff(_rounded(sample).astype(np.float32))
            if np.linalg.norm(rounded - steps) > _LARGEST_BLUR * np.linalg.norm(steps):
                return True
    return False


def _rounded(table: np.ndarray) -> np.ndarray:
    return table.astype(ml_dtypes.bfloat16)


def _store(program: Program, node: Node) -> None:
    table, value, place = f32_table(node), node.output, Place.before(node)
    assert table is not None
    type_ = with_dtype(value, "bf16")
    bits = ir.DenseElementsAttr.get(_rounded(table).view(np.uint16), type=type_)
    narrow = program.create(place, node.name, [], [type_], {"value": bits}).output
    program.replace(value, program.convert(place, narrow, "f32"))
    program.erase(node)
