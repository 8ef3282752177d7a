"""Which ops of a state's update are computed in f32."""

import functools
from collections.abc import Callable, Iterator

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.state import State
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import BRANCHES, ELEMENTWISE, MOVEMENT, SCATTERS, Role
from bf16lower_passes.ir.walks import downstream, readers, repeats, upstream, walk
from bf16lower_passes.rewrites.retype import can_retype, trim_movement


def update_region(program: Program, state: State, is_free: Callable[[Node], bool]) -> set[Node]:
    """The arithmetic on the state's path, with all that exists only to feed it.

    Loop carries, stacks and tables are left out, so that no large array is copied in f32.
    """
    uniform = program.scalars.uniform

    def passes(node: Node, _: Value) -> bool:
        return fuses(node)

    @functools.cache
    def fuses(node: Node) -> bool:
        crosses = node.role is Role.LINK and (node.name in BRANCHES or is_scalar_link(node))
        is_light = node.role in ELEMENTWISE or node.role is Role.LAYOUT or crosses
        return is_light and can_retype(node) and is_free(node)

    def is_scalar_link(link: Node) -> bool:
        return link.is_invariant and link.output in uniform

    region = {
        value.producer
        for value in state.path
        if fuses(value.producer) or (value.producer.role in SCATTERS and is_free(value.producer))
    }
    computed = [
        node.output
        for node in region
        if node.role not in MOVEMENT and node.role not in (Role.CAST, Role.SELECT)
    ]
    # From a new moment to the new weights.
    between = downstream(computed, lambda node, _: fuses(node) and not repeats(node))
    region.update(value.producer for value in between & upstream(computed, passes))

    def join_private_inputs(reader: Node) -> Iterator[Node]:
        for value in reader.data:
            node = value.producer
            if (
                node not in region
                and fuses(node)
                and (value in uniform or region.issuperset(readers(node)))
            ):
                region.add(node)
                yield node

    walk(region, join_private_inputs)
    trim_movement(region)
    return {
        node for node in region if any(v.dtype == state.dtype for v in node.inputs + node.outputs)
    }
