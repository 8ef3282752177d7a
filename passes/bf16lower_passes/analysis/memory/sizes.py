"""How many bytes of one device each value takes."""

import math

from bf16lower_passes.analysis.automatic_sharding import (
    AutomaticSharding,
    automatic_sharding,
    is_wholly_manual,
)
from bf16lower_passes.analysis.memory.steps import bodies_of, results_of
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.sharding_propagation import Propagation
from bf16lower_passes.ir.nodes import Value
from bf16lower_passes.ir.op_table import element_bytes
from bf16lower_passes.ir.replica_groups import device_counts
from bf16lower_passes.ir.shardings import MANUAL

_SMALLEST_ASKED = 2**12  # Reading a sharding is slow, and fewer elements weigh nothing.


def _is_all_manual(program: Program) -> bool:
    """Whether `shard_map`s hold all that is large, so that Shardy need not run."""
    ops = program.ops_of(program.entries[0].body)
    return any(node.name == MANUAL for node in ops) and all(
        is_wholly_manual(program, node.regions[0])
        if node.name == MANUAL
        else not bodies_of(node)
        and all(v.size < _SMALLEST_ASKED for v in results_of(program, node))
        for node in ops
    )


class Sizes:
    """Ask before editing the program: after that, Shardy has to run again."""

    def __init__(self, program: Program) -> None:
        self._propagation = None
        kind = AutomaticSharding.NONE if _is_all_manual(program) else automatic_sharding(program)
        if kind is AutomaticSharding.STATED and program.analysis(Propagation).succeeded:
            self._propagation = program.analysis(Propagation)
        is_whole = kind in (AutomaticSharding.NONE, AutomaticSharding.UNSTATED)
        self._has_shard_maps = is_whole and device_counts(program.module)[1] > 1
        # Where the shardings cannot be read, every value is taken to be split evenly.
        self._devices = 1 if is_whole or self._propagation else device_counts(program.module)[1]

    def of(self, value: Value) -> int:
        if self._propagation and value.size >= _SMALLEST_ASKED and value.is_static:
            # Shardy gives each use of a blank array its own copy, so ask the loop that fills it.
            filled = next((u.outputs[2] for u in value.users if u.is_carry), value)
            sharding = self._propagation.of(filled)
            if sharding.mesh and len(sharding.dims) == len(value.shape):
                shard = sharding.mesh.local(value.shape, sharding.dims)
                return math.prod(shard) * element_bytes(value.dtype)
        return self._shard_of(value).bytes // self._devices

    def _shard_of(self, value: Value) -> Value:
        """The shard of `value` inside a `shard_map` that it enters or leaves."""
        if self._has_shard_maps:
            if value.producer.name == MANUAL and value.producer.block is value.block:
                return value.producer.inputs[0]
            entries = (u for u in value.users if u.name == MANUAL and u.block is value.block)
            return next((link.output for link in entries), value)
        return value
