"""Put calls of a fused kernel in place of a region that matches it."""

from collections.abc import Sequence

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.sharding_propagation import Sharding
from bf16lower_passes.ir.nodes import Place, Value
from bf16lower_passes.ir.shardings import Dims, on_each_device
from bf16lower_passes.rewrites.kernel_calls import VendorKernel
from bf16lower_passes.rewrites.tiling.loop import Grid
from bf16lower_passes.rewrites.tiling.recipe import Part
from bf16lower_passes.targets import FusedAttention
from bf16lower_passes.transforms.attention.fused.matching import Match, Mismatch
from bf16lower_passes.transforms.attention.fused.operands import feature_axis, labels


class KernelCalls:
    """A forward call, and a backward one if the region has gradients.

    Making this lowers both, and edits nothing. Raises `Mismatch` if the kernel does not fit.
    """

    def __init__(
        self, program: Program, match: Match, grid: Grid, sharding: Sharding, fused: FusedAttention
    ) -> None:
        from bf16lower_kernels import attention

        self._program, self._match, self._sharding = program, match, sharding
        operands = match.operands
        self._qkv = operands.queries[0], operands.keys[0], operands.values[0]
        _check_fit(match, grid, sharding, fused)
        orders = tuple(_order(part, operands.keys[0], grid) for part in self._qkv)
        call = attention.Call(fused.kernel, match.scale, match.window, orders)
        local = [self._local(part) for part in self._qkv]
        has_gradients = any(match.results.values())
        try:
            first = attention.forward_and_save if has_gradients else attention.forward
            self._forward = VendorKernel(program, first, local, fused.platform, call=call)
            if has_gradients:
                given = [*local, *self._forward.results]  # The cotangent is like the output.
                self._backward = VendorKernel(
                    program, attention.backward, given, fused.platform, call=call
                )
        except (RuntimeError, ValueError) as error:  # NotImplementedError is the first kind.
            why = str(error).partition("\n")[0].rstrip(".")
            raise Mismatch(f"JAX refuses the kernel here ({why})") from None
        self._made: list[tuple[Value, Dims]] = []

    def build(self, place: Place, results: Sequence[Part]) -> list[Value]:
        """The results of one phase."""
        program, kinds = self._program, [self._match.results[part] for part in results]
        q, k, v = self._qkv
        inputs = [
            (program.convert(place, part.value, "bf16"), self._dims(part)) for part in self._qkv
        ]
        if not self._made:
            self._made = self._call(place, self._forward, inputs, [q])
        found = self._made[:1]
        if any(kinds):
            cotangent = self._like(place, self._match.operands.cotangent[0], q)
            inputs += [(program.convert(place, cotangent, "bf16"), self._dims(q)), *self._made[1:]]
            found += self._call(place, self._backward, inputs, [q, k, v])
        made = [
            Part(value, like.axes) for (value, _), like in zip(found, (q, q, k, v), strict=False)
        ]
        return [
            program.convert(place, self._like(place, made[kind], part), part.value.dtype)
            for kind, part in zip(kinds, results, strict=True)
        ]

    def _call(
        self,
        place: Place,
        kernel: VendorKernel,
        inputs: list[tuple[Value, Dims]],
        likes: list[Part],
    ) -> list[tuple[Value, Dims]]:
        """The first results are sharded as `likes` are. Each device keeps its own of the others."""
        mesh = self._sharding.mesh
        if mesh is None:
            return [(value, ()) for value in kernel.insert(place, [value for value, _ in inputs])]
        used = tuple(name for names in self._sharding.dims for name in names)
        results = [(like.value.shape, "bf16", self._dims(like)) for like in likes]
        for (rows, *rest), dtype in kernel.results[len(likes) :]:
            results.append(((rows * mesh.count(used), *rest), dtype, (used, *[()] * len(rest))))
        values = on_each_device(self._program, place, mesh, inputs, results, kernel.insert)
        return [(value, dims) for value, (_, _, dims) in zip(values, results, strict=True)]

    def _dims(self, part: Part) -> Dims:
        return tuple(() if axis is None else self._sharding.dims[axis] for axis in part.axes)

    def _local(self, part: Part) -> tuple[tuple[int, ...], str]:
        mesh, value = self._sharding.mesh, part.value
        return mesh.local(value.shape, self._dims(part)) if mesh else value.shape, "bf16"

    def _like(self, place: Place, part: Part, like: Part) -> Value:
        """`part`'s array, with its axes as `like` has them."""
        long = [at for at, size in enumerate(like.value.shape) if size > 1]
        order = [
            feature_axis(part) or 0 if like.axes[at] is None else part.axes.index(like.axes[at])
            for at in long
        ]
        order += [at for at in range(len(part.axes)) if at not in order]
        turned = self._program.transpose(place, part.value, order)
        return self._program.reshape(place, turned, like.value.shape)


def _check_fit(match: Match, grid: Grid, sharding: Sharding, fused: FusedAttention) -> None:
    operands = match.operands
    q, k, v = operands.queries[0], operands.keys[0], operands.values[0]
    sizes = {part.value.shape[feature_axis(part) or 0] for part in (q, v, *operands.cotangent)}
    lengths = grid.shape[grid.queries], grid.shape[grid.keys]
    if len(sizes) > 1 or not sizes <= set(fused.head_sizes):
        raise Mismatch("the kernel does not take heads of this size")
    if any(length % fused.length_step for length in lengths):
        raise Mismatch(f"the kernel takes only lengths that {fused.length_step} divides")
    if match.window and match.window < lengths[1] and not fused.has_windows:
        raise Mismatch("the kernel has no sliding window")
    is_group_cut = any(sharding.dims[axis] for axis in labels(q) - labels(k))
    if is_group_cut or not sharding.divides(grid.shape):
        raise Mismatch("the devices do not each hold whole groups of heads")


def _order(part: Part, keys: Part, grid: Grid) -> tuple[tuple[int, ...], ...]:
    """The axes of `part` that make a kernel's batch, length, heads and size."""
    shared = sorted(labels(keys) - {grid.keys})
    lengths = {grid.queries, grid.keys}
    group = sorted(labels(part) - lengths - set(shared))
    groups = (shared[:-1], sorted(labels(part) & lengths), shared[-1:] + group)
    order = [tuple(map(part.axes.index, axes)) for axes in groups]
    return (*order, tuple(at for at, axis in enumerate(part.axes) if axis is None))
