"""Round values stochastically, each with the noise of its own site, iteration and shard."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

from bf16lower_passes.analysis.program import Entry, Program
from bf16lower_passes.analysis.rounding import format_of_cut
from bf16lower_passes.analysis.state.arguments import step_counters
from bf16lower_passes.formats import BF16, FORMATS
from bf16lower_passes.ir.nodes import Block, Mark, Node, Place, Value, tensor
from bf16lower_passes.ir.op_table import BRANCHES, ISOLATED
from bf16lower_passes.ir.shardings import (
    Dims,
    Mesh,
    enclosing_mesh,
    manual_axes,
    manual_computations,
    per_value,
)
from bf16lower_passes.rewrites.kernel_calls import call_kernel, call_shared_kernel

_TINY = 1024  # Elements. To start a kernel for the key alone would cost more than to round these.


def entry_of(program: Program, block: Block) -> Entry | None:
    """The entry point whose key can reach `block`, if there is one."""
    *inner, outermost = block.enclosing()
    for nested in inner:
        owner = nested.owner
        assert owner is not None
        is_loop_body = owner.name == "while" and nested is owner.regions[1]
        if not (is_loop_body or owner.name in BRANCHES or owner.name in ISOLATED):
            return None
    return next((entry for entry in program.entries if entry.body is outermost), None)


def has_noise(program: Program) -> bool:
    """Whether anything tells one call from the next: a key, or the program's own step counter."""
    caller = program.caller
    return not caller or caller.key == "given" or bool(step_counters(program, program.entries[0]))


class Noise:
    """Turns casts to a narrow format, and cuts to one, into stochastic ones.

    `seed` makes the noise constant. Without one, the entry point takes a key. If the decorator has
    none to give, the program's step counters stand in. With `by_value` they always do, and each
    element's noise comes from its own bits, so that equal values are rounded alike anywhere.
    """

    def __init__(
        self, program: Program, seed: int | None, casts: Collection[Node], by_value: bool = False
    ) -> None:
        from bf16lower_kernels import rounding

        self._kernels = rounding
        self._program = program
        self._seed, self._by_value = seed, by_value
        self._is_tiny = len(casts) <= 2 and sum(cast.output.size for cast in casts) <= _TINY
        self._reach = RegionOperands(program)
        self._has_key = not by_value and (program.caller is None or program.caller.key == "given")
        self._counters = [] if self._has_key else step_counters(program, program.entries[0])
        self._streams: dict[Block, list[Value]] = {}
        self._positions: dict[tuple[Node | None, str], Value] = {}

    def replace(self, cast: Node, site: tuple[object, ...], axes: Iterable[str]) -> None:
        """Make a rounding stochastic. Devices that differ along `axes` draw different bits."""
        program, block = self._program, cast.block
        stream = [self._reach.within(block, word) for word in self._stream(block)]
        # With no key, nothing says where this device is in an enclosing shard_map.
        outer = program.caller.manual_axes if program.caller and not self._has_key else ()
        positions = [self._position(block, axis) for axis in sorted(axes) if axis not in outer]
        place = Place.before(cast)
        for position in positions:
            stream = call_kernel(program, place, self._kernels.fold_in, [*stream, position])
        caller, entry = program.caller, entry_of(program, block)
        assert entry is not None
        name = caller.name if caller else f"{_module_name(program)}.{entry.name}"
        words = self._kernels.site_words(caller.seed if caller else self._seed, name, *site)
        constants = [program.constant(place, np.uint32(word)) for word in words]
        inputs = [*cast.inputs, *stream, *self._opaque(constants)]
        format = format_of_cut(cast) or FORMATS[cast.output.dtype]
        if (
            format is BF16 and not self._by_value
        ):  # It is the upper half of f32, which takes fewer ops.
            (bits,) = call_shared_kernel(program, place, self._kernels.rounded_bits, inputs)
            rounded = program.bitcast(place, bits, "bf16")
        else:
            (wide,) = call_shared_kernel(
                program,
                place,
                self._kernels.round_within_f32,
                inputs,
                mantissa=format.mantissa_bits,
                largest=format.largest,
                smallest_normal=format.smallest_normal,
                has_subnormals=format.has_subnormals,
                by_value=self._by_value,
            )
            rounded = program.convert(place, wide, format.dtype)
        program.replace_op(cast, rounded)

    def _opaque(self, words: list[Value]) -> list[Value]:
        """XLA would fuse these words into each update, and then compile a kernel for each leaf.

        As operands, they let leaves of one shape share a kernel.
        """
        if self._is_tiny:
            return words
        hidden = [self._program.barrier(Place.after(word), word) for word in words]
        for word in hidden:
            self._program.mark(word.producer, Mark.NOISE)
        return hidden

    def _stream(self, block: Block) -> list[Value]:
        """The two words of the innermost loop's iteration, or else of the call."""
        scopes = [b for b in block.enclosing() if b.owner is None or b.owner.name == "while"]
        outer: list[Value] = []
        for scope in reversed(scopes):
            if scope not in self._streams:
                is_call = scope.owner is None
                words = self._of_call(scope) if is_call else self._of_trip(scope, outer)
                self._streams[scope] = self._opaque(words)
            outer = self._streams[scope]
        return outer

    def _of_call(self, body: Block) -> list[Value]:
        program, caller = self._program, self._program.caller
        place = Place.start_of(body, ir.Location.name("rounding_key"))
        if not self._has_key:
            return call_kernel(program, place, self._kernels.stream_of_counters, self._counters)
        if caller is not None:
            key = body.arguments[-1]
        elif self._seed is not None:
            key = program.constant(place, np.zeros(2, np.uint32))
        else:
            key = program.add_argument(body, tensor([2], "ui32"), "rounding_key")
            program.key_added = True
        return call_kernel(program, place, self._kernels.stream_of, [key])

    def _of_trip(self, body: Block, outer: list[Value]) -> list[Value]:
        program, loop = self._program, body.owner
        assert loop is not None
        zero = program.constant(Place.before(loop), np.uint32(0))
        trip = program.pass_into(loop, zero, zero.handle.type)
        place = Place.start_of(body, loop.op.location)
        one = program.constant(place, np.uint32(1))
        following = program.create(place, "add", [trip, one], [trip.handle.type]).output
        program.set_input(trip.producer, 1, following)
        words = [self._reach.within(body, word) for word in outer]
        return call_kernel(program, place, self._kernels.fold_in, [*words, trip])

    def _position(self, block: Block, axis: str) -> Value:
        """This device's index along a manual axis."""
        manual = next((m for m in manual_computations(block) if axis in manual_axes(m)), None)
        if (manual, axis) not in self._positions:
            make = self._index_from_key if manual is None else self._index_in
            self._positions[manual, axis] = make(manual, axis)
        return self._reach.within(block, self._positions[manual, axis])

    def _index_from_key(self, _: Node | None, axis: str) -> Value:
        program = self._program
        assert program.caller is not None
        body = program.entries[0].body
        place = Place.start_of(body, ir.Location.name("rounding_key"))
        word = 2 + program.caller.manual_axes.index(axis)
        return call_kernel(program, place, self._kernels.word_of, body.arguments[-1:], word=word)[0]

    def _index_in(self, manual: Node | None, axis: str) -> Value:
        """A shard of an iota: `partition_id` is not allowed where some axes are automatic."""
        assert manual is not None
        program, (body,) = self._program, manual.regions
        mesh = enclosing_mesh(body, program.module)
        assert mesh is not None
        indices = np.arange(mesh.count([axis]), dtype=np.uint32)
        whole = program.constant(Place.before(manual), indices)
        shard = pass_sharded(program, manual, whole, tensor([1], "ui32"), ((axis,),))
        return program.reshape(Place.start_of(body, manual.op.location), shard, ())


def _module_name(program: Program) -> str:
    attributes = program.module.operation.attributes
    return str(attributes["sym_name"].value) if "sym_name" in attributes else ""


# Make a small value visible inside nested regions, some of which see nothing outside them.


class RegionOperands:
    """Passes values into isolated regions, each value once."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._passed: dict[tuple[Node, Value], Value] = {}

    def within(self, block: Block, value: Value) -> Value:
        """`value`, which is defined outside `block` and is replicated, as `block` sees it."""
        blocks = block.enclosing()
        for inner in reversed(blocks[: blocks.index(value.block)]):
            owner = inner.owner
            if owner is not None and owner.name in ISOLATED:
                if (owner, value) not in self._passed:
                    dims = ((),) * len(value.shape)
                    passed = pass_sharded(self._program, owner, value, value.handle.type, dims)
                    self._passed[owner, value] = passed
                value = self._passed[owner, value]
        return value


def pass_sharded(
    program: Program, node: Node, value: Value, inner_type: ir.Type, dims: Dims
) -> Value:
    """Give an op with an isolated region one more operand, split as `dims` says."""
    if node.attribute("in_shardings") is not None:
        given = per_value(node.attribute("in_shardings"))
        example = (given or per_value(node.attribute("out_shardings")))[0]
        mesh = Mesh.of(sdy.TensorShardingAttr(example).mesh_or_ref, program.module)
        shardings = sdy.TensorShardingPerValueAttr.get([*given, mesh.sharding(dims)])
        program.set_attribute(node, "in_shardings", shardings)
    return program.pass_into(node, value, inner_type)
