"""--bf16-legalize-cpu: put ops into the forms that XLA's CPU backend runs well."""

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.declarations import LegalizeCpu
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir.marks import Mark
from bf16lower_passes.ir.nodes import Node, Place, Value, with_dtype
from bf16lower_passes.ir.op_table import HALF, VIEWS, Role
from bf16lower_passes.ir.reductions import is_plain_sum
from bf16lower_passes.ir.walks import downstream, origin, with_roles
from bf16lower_passes.rewrites.retype import retype
from bf16lower_passes.targets import HARDWARE, has_early_cpu_backend
from bf16lower_passes.transforms.legalize_cpu.dots import choose_kernels
from bf16lower_passes.transforms.legalize_cpu.lookups import look_up_in_bf16
from bf16lower_passes.transforms.legalize_cpu.pooling import unroll_pooling
from bf16lower_passes.transforms.legalize_cpu.roundings import legalize_roundings
from bf16lower_passes.transforms.legalize_cpu.sums import fuse_sums
from bf16lower_passes.transforms.legalize_cpu.transposed_operands import transpose_the_smaller

_FEWEST_ELEMENTS = 2**14
_MOST_UNROLLED_ROWS = 16
_SLICINGS = ("dynamic_slice", "dynamic_update_slice")


def run(program: Program, options: LegalizeCpu) -> None:
    is_fenced = options.barriers == "on" or (options.barriers == "auto" and has_early_cpu_backend())
    transpose_the_smaller(program)
    unroll_pooling(program, is_fenced)
    fuse_sums(program)
    if not program.has_dtype(HALF):
        return
    choose_kernels(program, HARDWARE[options.target].has_bf16_dots, is_fenced)
    for node in program.with_role(Role.COLLECTIVE_MOVE):
        if all(value.dtype == "bf16" for value in node.inputs):
            _move_as_integers(program, node)
    legalize_roundings(program, is_fenced)
    for node in program.in_order():
        if is_fenced and _adds_received_rows(node):
            _add_row_by_row(program, node)
        elif node.role is Role.PERIODIC:
            _compute_table_once(program, node.output, is_fenced)
    if is_fenced:
        _carry_stacks_as_integers(program)
    look_up_in_bf16(program, is_fenced)


def _move_as_integers(program: Program, node: Node) -> None:
    """The CPU backend would promote a bf16 collective to f32."""
    reason = Reason("sent-as-integers", "its bf16 data now travels as 16-bit integers")
    program.record("rewritten", node, reason)
    place = Place.before(node)
    inputs = [program.bitcast(place, value, "ui16") for value in node.inputs]
    types = [with_dtype(value, "ui16") for value in node.outputs]
    moved = program.clone(place, node, inputs, types)
    for old, new in zip(node.outputs, moved.outputs, strict=True):
        program.replace(old, program.bitcast(place, new, "bf16"))
    program.erase(node)


@exact(Rewrite.HOISTED_TABLES)
def _compute_table_once(program: Program, table: Value, is_fenced: bool) -> None:
    """XLA would fuse rotary positions' sines into a cast, and take them again for each head."""
    views = downstream([table], with_roles(VIEWS))
    if (
        table.is_float
        and table.is_static
        and any(view.size >= max(_FEWEST_ELEMENTS, 8 * table.size) for view in views)
    ):
        reason = Reason("table-once", "this table is computed once, ahead of its uses")
        program.record("rewritten", table.producer, reason)
        users, place = list(table.users), Place.after(table)
        if is_fenced:  # Those versions fuse through a barrier, but never repeat a division.
            ones = program.splat(place, table.shape, table.dtype, 1)
            operands, types = [table, program.barrier(place, ones)], [table.handle.type]
            program.replace(table, program.create(place, "divide", operands, types).output, users)
        else:
            program.replace(table, program.barrier(place, table), users)


def _carry_stacks_as_integers(program: Program) -> None:
    """Before jaxlib 0.12.1, a loop that slices a bf16 array holds all of it in f32.

    This copies the array, so one that the loop only reads is left to `look_up_in_bf16`.
    """
    nodes: set[Node] = set()
    for link in program.with_role(Role.LINK):
        if link.name == "while" and link.output.dtype == "bf16" and not link.is_invariant:
            inside = [user for user in link.outputs[1].users if user is not link]
            is_stack = inside and all(user.name in _SLICINGS for user in inside)
            if is_stack and link.output.size >= _FEWEST_ELEMENTS:
                reason = Reason("stack-as-integers", "it carries a bf16 stack as 16-bit integers")
                program.record("rewritten", link, reason)
                nodes.update((link, *inside))
    retype(
        program,
        nodes,
        "bf16",
        "ui16",
        enter=lambda place, value: program.bitcast(place, value, "ui16"),
        leave=lambda place, value: program.bitcast(place, value, "bf16"),
    )


def _adds_received_rows(node: Node) -> bool:
    if not is_plain_sum(node) or len(node.attribute("dimensions")) != 1:
        return False
    decoded = origin(node.inputs[0], (Role.CAST,)).producer
    is_wire = decoded.name == "bitcast_convert" and decoded.inputs[0].producer.has(Mark.WIRE)
    return is_wire and 0 < node.inputs[0].size <= _MOST_UNROLLED_ROWS * node.output.size


def _add_row_by_row(program: Program, node: Node) -> None:
    """Before jaxlib 0.12.1, a reduce would first store all of an exchange's rows in f32."""
    place, table, (axis,) = Place.before(node), node.inputs[0], node.attribute("dimensions")
    total, *rows = (program.slice(place, table, axis, row, 1) for row in range(table.shape[axis]))
    for row in rows:
        total = program.create(place, "add", [total, row], [row.handle.type]).output
    program.replace(node.output, program.reshape(place, total, node.output.shape))
    program.erase(node)
