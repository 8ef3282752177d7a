"""Make the program that results are judged against: all in f32, with exact matmuls."""

from __future__ import annotations

from dataclasses import dataclass

from bf16lower_passes.analysis.arithmetic import Arithmetic
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.state import State, narrow_dtypes, state_cuts
from bf16lower_passes.declarations import Pass, UpcastSoftmaxXent
from bf16lower_passes.formats import FORMATS
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.nodes import Block, Node, Place, Value
from bf16lower_passes.ir.op_table import HALF, Role
from bf16lower_passes.ir.walks import walk
from bf16lower_passes.rewrites.kernel_calls import map_kernel


@dataclass(frozen=True)
class Reference(Pass):
    """Compute everything in f32, and round each result once, to the type that it had."""

    stem = "reference"

    def stages(self) -> tuple[Pass, ...]:
        # That pass gives a 16-bit random draw more bits, and both programs must draw alike.
        return (UpcastSoftmaxXent(memory=False), self)

    def run(self, program: Program) -> None:
        from bf16lower_kernels import probes

        meant = [node.output for node in program.with_role(Role.CAST) if _is_meant(program, node)]
        dtypes = widen_all(program)
        for value in filter(dtypes.__contains__, meant):
            format = FORMATS[dtypes[value]]
            bits = {"exponent": format.exponent_bits, "mantissa": format.mantissa_bits}
            map_kernel(program, value, probes.round_to, **bits)
        use_highest_precision(program)


def use_highest_precision(program: Program) -> None:
    for node in program.with_role(Role.CONTRACTION):
        if all(value.dtype == "f32" for value in node.inputs[:2]):
            program.remove_attribute(node, "algorithm")
            program.set_attribute(node, "precision_config", contraction.highest_precision(node))


def _is_meant(program: Program, cast: Node) -> bool:
    """Whether the program rounds on purpose: it subtracts the rounded value from its source."""
    narrows = cast.output.dtype in HALF and cast.inputs[0].dtype == "f32"
    return narrows and program.analysis(Arithmetic).is_subtracted_from_source(cast)


# Change a program's inputs in their last few bits, to see how far f32 itself then moves.


@dataclass(frozen=True)
class Perturb(Pass):
    """Each element moves by up to `share` of itself, and alike in any program that it goes into."""

    stem = "perturb"

    share: float

    def run(self, program: Program) -> None:
        from bf16lower_kernels.probes import perturb

        given = [value for entry in program.entries for value in entry.body.arguments]
        users = (user for value in given if value.dtype in FORMATS for user in value.users)
        widened = [user.output for user in users if user.role is Role.CAST]
        inputs = [value for value in given + widened if value.dtype == "f32" and value.shape]
        # A program that makes all its data from a seed has only its matmuls to perturb.
        products = [node.output for node in program.with_role(Role.CONTRACTION)]
        for value in inputs or [value for value in products if value.dtype == "f32"]:
            map_kernel(program, value, perturb, share=self.share)


# Compute a program's narrow arithmetic in f32. Its signature stays as it is.

# What these do depends on their types, or is decided elsewhere.
_FIXED_OPS = """bitcast_convert composite custom_call func.call func.return tuple get_tuple_element
    rng rng_bit_generator send recv infeed outfeed async_start async_done uniform_quantize
    uniform_dequantize constant sdy.constant chlo.constant chlo.constant_like"""
_FIXED = frozenset(_FIXED_OPS.split())


def widen_all(program: Program) -> dict[Value, str]:
    """Returns the values that are now f32, each with the dtype that it had."""
    bodies = {entry.body for entry in program.entries}
    is_ours: dict[Block, bool] = {}

    def in_entry(block: Block) -> bool:
        if block not in is_ours:
            is_ours[block] = block.enclosing()[-1] in bodies
        return is_ours[block]

    narrow = [v for v in program.values.values() if v.dtype in FORMATS and in_entry(v.block)]
    # A cast to 8 bits is quantization, which the program means, unless it ends an update.
    states = [program.analysis(State, t, None) for t in narrow_dtypes(program) if t not in HALF]
    updated = {value for state in states for value in state.path}
    computed = (v for v in narrow if v.producer.role is Role.ARITHMETIC or v in updated)
    for cut in dict.fromkeys(state_cuts(program)):
        if in_entry(cut.block):
            program.replace_op(cut, cut.inputs[0])
    wanted = set(walk(computed, _of_one_type))
    halves = {value: value.dtype for value in narrow if value.dtype in HALF or value in wanted}
    widened = {}
    for value, dtype in halves.items():
        users = list(dict.fromkeys(value.users))
        if is_fixed(value.producer):
            if flexible := [user for user in users if not is_fixed(user)]:
                program.replace(value, program.convert(Place.after(value), value, "f32"), flexible)
            continue
        program.set_dtype(value, "f32")
        widened[value] = dtype
        if fixed := list(filter(is_fixed, users)):
            program.replace(value, program.convert(Place.after(value), value, dtype), fixed)
    return widened


def _of_one_type(value: Value) -> list[Value]:
    """The values that must change their type with an 8-bit one."""
    if value.dtype in HALF:
        return []
    nodes = (value.producer, *value.users)
    return [v for node in nodes for v in (*node.inputs, *node.outputs) if v.dtype == value.dtype]


def is_fixed(node: Node) -> bool:
    if node.role is Role.ARGUMENT:
        return node.block.owner is None
    if node.name == "custom_call":
        return node.role not in (Role.LAYOUT, Role.BUFFER)
    is_foreign = "." in node.name and not node.name.startswith(("chlo.", "sdy."))
    return node.name in _FIXED or (is_foreign and node.role is Role.OTHER)
