"""Offer a vendor's fused kernel, where a region is what that kernel computes."""

from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes.analysis.keep import Keep
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.sharding_propagation import Sharding
from bf16lower_passes.decisions import Reason
from bf16lower_passes.ir.nodes import Node, Place, Value
from bf16lower_passes.ir.op_table import ELEMENTWISE, Role
from bf16lower_passes.ir.walks import results_of
from bf16lower_passes.rewrites.offers import Offer
from bf16lower_passes.rewrites.tiling import steps
from bf16lower_passes.rewrites.tiling.loop import Grid
from bf16lower_passes.rewrites.tiling.phases import phases, replace_results
from bf16lower_passes.rewrites.tiling.recipe import Part, member_part, plan
from bf16lower_passes.rewrites.tiling.region import Region
from bf16lower_passes.targets import FusedAttention
from bf16lower_passes.transforms.attention.fused.calls import KernelCalls
from bf16lower_passes.transforms.attention.fused.division import with_late_division
from bf16lower_passes.transforms.attention.fused.logits import Mismatch, has_only_score_axes
from bf16lower_passes.transforms.attention.fused.matching import Match, match
from bf16lower_passes.transforms.attention.fused.operands import is_product
from bf16lower_passes.transforms.attention.fused.patterns import Known, Patterns

_MOST_MASK_BYTES = 2**29  # A mask grows with the square of the length, and tiles do not.
_UNFUSED = "attention-unfused"


class Fuser:
    """For one program. `exact` holds the products' results that must not be rounded to bf16."""

    def __init__(
        self, program: Program, fused: FusedAttention, exact: set[Value], keep: Keep, room: float
    ) -> None:
        self._program, self._fused, self._exact = program, fused, exact
        self._keep, self._patterns = keep, Known()
        self._most_mask_bytes, self._has_warned = min(room, _MOST_MASK_BYTES), False
        self.shortest = fused.shortest

    def is_worthwhile(self, grid: Grid) -> bool:
        return min(grid.shape[grid.queries], grid.shape[grid.keys]) >= self.shortest

    def obstacle(self, region: Region, grid: Grid, sharding: Sharding) -> str:
        """Why the region's products cannot be a kernel's, if they cannot. This edits nothing."""
        region, quotients = with_late_division(region)
        members = (n for n in region.in_order(self._program) if n not in region.roots)
        products = results_of(filter(is_product, members))
        ends = [value for value in products if value not in region.inner] + quotients
        try:
            _, calls = self._prepare(region, grid, sharding, ends)
        except Mismatch as mismatch:
            return str(mismatch)
        return failure.text if (failure := self._trial(region, calls)) else ""

    def offer(self, region: Region, grid: Grid, sharding: Sharding) -> Offer | Reason:
        program, (region, _) = self._program, with_late_division(region)
        replaced = results_of(region.in_order(program))
        try:
            found, calls = self._prepare(
                region, grid, sharding, [value for value in replaced if region.outside_users(value)]
            )
        except Mismatch as mismatch:
            return Reason(_UNFUSED, str(mismatch))
        parts = {part.value: part for part in found.results}
        *earlier, _ = phases(program, region)
        if any(found.results[parts[value]].kind for phase in earlier for value in phase.results):
            return Reason(_UNFUSED, "one of its gradients is computed from another")

        def emit() -> None:
            for phase in phases(program, region):
                place = Place.before(phase.results[-1].producer)
                made = calls.build(place, [parts[value] for value in phase.results])
                replace_results(program, region, phase, made)
            steps.erase_dead(program, replaced)

        text = f"its attention is a call of {self._fused.title}, and no scores are stored"
        return Offer(0, emit, Reason("attention-fused", text), lambda: self._trial(region, calls))

    def _trial(self, region: Region, calls: KernelCalls) -> Reason | None:
        if not (failure := calls.failure()):
            return None
        if not self._has_warned:
            text = f"{self._fused.title} is not called, since {failure}, and the rest is lowered"
            remedy = 'use Policy(attention="tiled") if that is to be expected'
            reason, self._has_warned = Reason("kernel-refused", text, remedy), True
            self._program.record("warning", region.scores.producer, reason)
        return Reason(_UNFUSED, failure)

    def _prepare(
        self, region: Region, grid: Grid, sharding: Sharding, results: list[Value]
    ) -> tuple[Match, KernelCalls]:
        program = self._program
        if not all(map(_multiplies_in_bf16, filter(is_product, region.members))):
            raise Mismatch("its products are not all in bf16")
        if any(map(self._keep.covers, region.members)):
            raise Mismatch("the policy keeps a part of it as written")
        if not self._exact.isdisjoint(results):
            raise Mismatch("its result needs more bits than the kernel returns")
        cuts = {}
        for axis in (axis for axis, size in enumerate(region.scores.shape) if size > 1):
            cut = region.cut(axis, may_combine=axis == grid.keys)
            if cut is None:
                raise Mismatch("an op mixes its heads, or moves its keys")
            cuts[axis] = cut

        def is_mask(part: Part) -> bool:
            """Its ops show which booleans it is made of, and along which axes it really varies."""
            role = part.value.producer.role
            is_square = {grid.queries, grid.keys}.issubset(part.axes)
            is_number = role in ELEMENTWISE and part.value.dtype != "i1"
            is_view = role in (Role.LAYOUT, Role.CAST, Role.LINK)
            return has_only_score_axes(part) and (is_square or is_number or is_view)

        parts = [member_part(value, cuts) for value in results]
        recipe = plan(program, region, cuts, parts, is_mask)
        whole = Grid(region.scores.shape, grid.queries, grid.keys, {})
        found = match(program, region, recipe, parts, whole, Patterns(whole, self._patterns))
        calls = KernelCalls(program, found, whole, sharding, self._fused)
        if calls.mask_bytes > self._most_mask_bytes:
            raise Mismatch(f"the kernel's mask would take {calls.mask_bytes / 2**20:,.0f} MiB")
        return found, calls


def _multiplies_in_bf16(product: Node) -> bool:
    if (given := product.attribute("algorithm")) is None:
        return all(value.dtype == "bf16" for value in product.inputs)
    algorithm = stablehlo.DotAlgorithm(given)
    types = {str(algorithm.lhs_precision_type), str(algorithm.rhs_precision_type)}
    return types == {"bf16"} and algorithm.num_primitive_operations == 1
