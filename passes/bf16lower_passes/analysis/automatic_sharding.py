"""Whether XLA's partitioner will split ops, and so add collectives that the IR does not show."""

from enum import Enum, auto

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.sharding_propagation import (
    Propagation,
    Sharding,
    states_automatic_shardings,
)
from bf16lower_passes.ir.nodes import Block, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.replica_groups import device_counts
from bf16lower_passes.ir.shardings import Mesh, enclosing_mesh, free_axes


class AutomaticSharding(Enum):
    """What the passes can know of the partitioner's work."""

    NONE = auto()  # There is one device, or every mesh axis is manual.
    STATED = auto()  # Shardy can tell how each value will be split.
    GSPMD = auto()  # Values are split, in the older notation, which Shardy does not follow.
    UNSTATED = auto()  # There are several devices, but no Shardy annotation splits a value.
    HIDDEN = auto()  # An enclosing trace decides.


def automatic_sharding(program: Program, block: Block | None = None) -> AutomaticSharding:
    """How the ops of `block`, or else of the whole program, are sharded."""
    caller, has_devices = program.caller, device_counts(program.module)[1] > 1
    if block is not None and is_wholly_manual(program, block):
        return AutomaticSharding.NONE
    if caller is not None and (caller.hides_shardings or caller.manual_axes):
        is_hidden = caller.hides_shardings and has_devices
        return AutomaticSharding.HIDDEN if is_hidden else AutomaticSharding.NONE
    if program.analysis(states_automatic_shardings):
        return AutomaticSharding.STATED
    if program.analysis(_has_gspmd_splits):
        return AutomaticSharding.GSPMD
    return AutomaticSharding.UNSTATED if has_devices else AutomaticSharding.NONE


def _has_gspmd_splits(program: Program) -> bool:
    stated = [
        entry.attribute(kind, index, "mhlo.sharding")
        for entry in program.entries
        for kind, values in (("arg_attrs", entry.body.arguments), ("res_attrs", entry.results))
        for index in range(len(values))
    ]
    stated += [node.attribute("mhlo.sharding") for node in program.with_role(Role.LAYOUT)]
    return any("devices=" in sharding.value for sharding in stated if sharding is not None)


def is_wholly_manual(program: Program, block: Block) -> bool:
    """Whether `block` is under a `shard_map` that leaves no axis to the partitioner."""
    mesh = mesh_around(program, block)
    if mesh is None:
        return False
    outer = program.caller.manual_axes if program.caller else ()
    return mesh.count(set(free_axes(mesh, block)).difference(outer)) == 1


def mesh_around(program: Program, block: Block) -> Mesh | None:
    """The mesh of the `shard_map` that `block` is under, if there is one."""
    # Reading it takes as long as the region has operands, so it is cached.
    return program.analysis(_enclosing_mesh, block)


def _enclosing_mesh(program: Program, block: Block) -> Mesh | None:
    return enclosing_mesh(block, program.module)


def sharding_of(program: Program, value: Value) -> Sharding | None:
    """How the partitioner will split `value`, or None if that cannot be known here."""
    kind = automatic_sharding(program, value.block)
    if kind in (AutomaticSharding.NONE, AutomaticSharding.UNSTATED):
        return Sharding.replicated(value)
    is_known = kind is AutomaticSharding.STATED and program.analysis(Propagation).succeeded
    return program.analysis(Propagation).of(value) if is_known else None
