"""Call a vendor's fused kernel, where a region is what that kernel computes."""

from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes.analysis.keep import Keep
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.sharding_propagation import Sharding
from bf16lower_passes.decisions import Reason
from bf16lower_passes.ir.nodes import Node, Place, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.walks import results_of
from bf16lower_passes.rewrites.tiling import steps
from bf16lower_passes.rewrites.tiling.loop import Grid
from bf16lower_passes.rewrites.tiling.phases import phases, replace_results
from bf16lower_passes.rewrites.tiling.recipe import member_part, plan
from bf16lower_passes.rewrites.tiling.region import Region
from bf16lower_passes.targets import FusedAttention
from bf16lower_passes.transforms.attention.fused.calls import KernelCalls
from bf16lower_passes.transforms.attention.fused.masks import Patterns
from bf16lower_passes.transforms.attention.fused.matching import Match, Mismatch, match


class Fuser:
    """For one program. `exact` holds the products' results that must not be rounded to bf16."""

    def __init__(
        self, program: Program, fused: FusedAttention, exact: set[Value], keep: Keep
    ) -> None:
        self._program, self._fused, self._exact = program, fused, exact
        self._keep, self._patterns = keep, Patterns()
        self.shortest = fused.shortest

    def is_worthwhile(self, grid: Grid) -> bool:
        return min(grid.shape[grid.queries], grid.shape[grid.keys]) >= self.shortest

    def obstacle(self, region: Region, grid: Grid, sharding: Sharding) -> str | None:
        """Why the region's products cannot be a kernel's, if they cannot. This edits nothing."""
        members = region.in_order(self._program)
        ends = results_of(
            n for n in members if n.role is Role.CONTRACTION and n not in region.roots
        )
        try:
            self._prepare(region, grid, sharding, ends)
        except Mismatch as mismatch:
            return str(mismatch)
        return None

    def fuse(self, region: Region, grid: Grid, sharding: Sharding) -> str | None:
        """Returns None once the region is replaced, or else why it is not."""
        program = self._program
        replaced = results_of(region.in_order(program))
        try:
            found, calls = self._prepare(
                region, grid, sharding, [value for value in replaced if region.outside_users(value)]
            )
        except Mismatch as mismatch:
            return str(mismatch)
        parts = {part.value: part for part in found.results}
        *earlier, _ = phases(program, region)
        if any(found.results[parts[value]] for phase in earlier for value in phase.results):
            return "one of its gradients is computed from another"
        for phase in phases(program, region):
            place = Place.before(phase.results[-1].producer)
            made = calls.build(place, [parts[value] for value in phase.results])
            replace_results(program, region, phase, made)
        text = f"its attention is a call of {self._fused.title}, and no scores are stored"
        program.record("rewritten", region.scores.producer, Reason("attention-fused", text))
        steps.erase_dead(program, replaced)
        return None

    def _prepare(
        self, region: Region, grid: Grid, sharding: Sharding, results: list[Value]
    ) -> tuple[Match, KernelCalls]:
        program = self._program
        products = [node for node in region.members if node.role is Role.CONTRACTION]
        if not all(map(_multiplies_in_bf16, products)):
            raise Mismatch("its products are not all in bf16")
        if any(map(self._keep.covers, region.members)):
            raise Mismatch("the policy keeps a part of it as written")
        if not self._exact.isdisjoint(results):
            raise Mismatch("its result needs more bits than the kernel returns")
        cuts = {}
        for axis in (axis for axis, size in enumerate(region.scores.shape) if size > 1):
            if (cut := region.cut(axis, may_combine=axis == grid.keys)) is None:
                raise Mismatch("an op mixes its heads, or moves its keys")
            cuts[axis] = cut
        parts = [member_part(value, cuts) for value in results]
        recipe = plan(program, region, cuts, parts, lambda _: False)
        whole = Grid(region.scores.shape, grid.queries, grid.keys, {})
        found = match(program, region, recipe, parts, whole, self._patterns)
        return found, KernelCalls(program, found, whole, sharding, self._fused)


def _multiplies_in_bf16(product: Node) -> bool:
    if (given := product.attribute("algorithm")) is None:
        return all(value.dtype == "bf16" for value in product.inputs)
    algorithm = stablehlo.DotAlgorithm(given)
    types = {str(algorithm.lhs_precision_type), str(algorithm.rhs_precision_type)}
    return types == {"bf16"} and algorithm.num_primitive_operations == 1
