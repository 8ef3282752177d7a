"""The part of --bf16-fit-memory that writes loops, and so precedes the passes for a CPU."""

from bf16lower_passes.analysis.automatic_sharding import AutomaticSharding, automatic_sharding
from bf16lower_passes.analysis.keep import Keep
from bf16lower_passes.analysis.memory import Room
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.declarations import ShrinkLayers
from bf16lower_passes.ir.marks import Mark
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.shardings import MANUAL
from bf16lower_passes.rewrites.join_shard_maps import join_with_backward
from bf16lower_passes.transforms.shrink_layers.large_weights import cast_in_slices
from bf16lower_passes.transforms.shrink_layers.scans import restack
from bf16lower_passes.transforms.shrink_layers.wide_layers import tile_wide_layers

_DEEPEST_SCANS = 3


def run(program: Program, options: ShrinkLayers) -> None:
    def room() -> Room:
        return Room(program, options.target, options.memory_budget)

    def products() -> list[Node]:
        keep = Keep(program, options.keep)
        return [
            node
            for node in program.with_role(Role.CONTRACTION)
            if node.name == "dot_general" and node.output.is_static and not node.has(Mark.TILED)
            if not keep.covers(node)
            # The devices would add up their parts of a result once for every tile.
            if automatic_sharding(program, node.block) is AutomaticSharding.NONE
        ]

    if room().is_short:
        for node in [node for node in program.in_order() if node.name == MANUAL and node.regions]:
            if node.links[0].outputs:  # It has none once it is joined to another.
                join_with_backward(program, node.regions[0])
        if options.memory:
            tile_wide_layers(program, products(), room())
        done: set[Node] = set()
        for _ in range(_DEEPEST_SCANS):
            if not restack(program, options.target, room(), done):
                break
    if options.memory and options.memory_budget != "off":
        cast_in_slices(program, products, room())
