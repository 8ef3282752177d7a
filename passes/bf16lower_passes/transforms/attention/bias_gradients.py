"""Rearrange the sum that gives a bias its gradient, so that each attention can stand alone."""

import dataclasses

from jaxlib.mlir import ir

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.sharding_propagation import Sharding
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir.nodes import Node, Place, Value, tensor
from bf16lower_passes.ir.reductions import is_plain_sum
from bf16lower_passes.rewrites.tiling.region import Region
from bf16lower_passes.rewrites.tiling.steps import apply, erase_dead


@exact(Rewrite.BIAS_SUMS)
def sum_each_layer_apart(program: Program, region: Region) -> bool:
    """Layers that share a bias add up their scores' cotangents, and that is then summed over the
    batch. Sum first, and add then. Returns whether anything has changed."""
    pending = [node for node in region.in_order(program) if _sums_cotangents(region, node)]
    has_changed = False
    while pending:
        total = pending.pop()
        both = total.inputs[0].producer
        if both.name != "add" or len(both.output.users) > 1:
            continue
        terms = []
        for term in both.inputs:
            place = Place.after(term)
            zero = program.zeros(place, (), term.dtype)
            terms.append(program.clone(place, total, [term, zero], [total.output.handle.type]))
        added = apply(program, Place.before(total), "add", *(term.output for term in terms))
        program.replace(total.output, added)
        erase_dead(program, [total.output])
        pending, has_changed = pending + terms, True
    return has_changed


@exact(Rewrite.DEVICE_SUMS)
def sum_devices_last(program: Program, region: Region, sharding: Sharding) -> Region:
    """A sum over a sharded axis would put a collective in the loop over tiles. Leave each device's
    share of that axis a sum of its own, and add those up outside the region."""
    mesh, members, inner = sharding.mesh, set(region.members), set(region.inner)
    if mesh is None or not sharding.divides(region.scores.shape):
        return region
    sharded = [axis for axis, names in enumerate(sharding.dims) if mesh.count(names) > 1]
    cuts = {axis: region.cut(axis, may_combine=True) or {} for axis in sharded}
    for total in (node for node in region.in_order(program) if _sums_cotangents(region, node)):
        counts = {
            cut[total].inputs[0]: mesh.count(sharding.dims[axis])
            for axis, cut in cuts.items()
            if total in cut and cut[total].output is None
        }
        if not counts or total.output in region.inner:
            continue
        place, term, summed = Place.before(total), total.inputs[0], total.attribute("dimensions")
        shape, within, across = list[int](), list[int](), list[int]()
        for at, size in enumerate(term.shape):
            if at in counts:
                across.append(len(shape) - len(within))
                shape.append(counts[at])
            within += [len(shape)] if at in list(summed) else []
            shape.append(size // counts.get(at, 1))
        split = program.reshape(place, term, shape)
        shares = _summed(program, place, total, split, within)
        program.replace(total.output, _summed(program, place, total, shares, across))
        program.erase(total)
        members = members - {total} | {split.producer, shares.producer}
        inner.add(split)
    return dataclasses.replace(region, members=members, inner=inner, derived=region.derived | inner)


def _sums_cotangents(region: Region, node: Node) -> bool:
    return (
        is_plain_sum(node) and region.is_large(node.inputs[0]) and node.output not in region.inner
    )


def _summed(program: Program, place: Place, like: Node, value: Value, axes: list[int]) -> Value:
    shape = [size for axis, size in enumerate(value.shape) if axis not in axes]
    total = program.clone(place, like, [value, like.inputs[1]], [tensor(shape, value.dtype)])
    program.set_attribute(total, "dimensions", ir.DenseI64ArrayAttr.get(axes))
    return total.output
