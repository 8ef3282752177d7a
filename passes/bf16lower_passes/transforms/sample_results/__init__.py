"""Make a program return only what the judge needs, and consume none of its arguments."""

import re
from dataclasses import dataclass

from jaxlib.mlir import ir

from bf16lower_passes.analysis.program import Entry, Program
from bf16lower_passes.declarations import Pass
from bf16lower_passes.ir.nodes import Place, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.rewrites.kernel_calls import call_kernel

_DONATIONS = ("tf.aliasing_output", "jax.buffer_donor")
_NARROW_FLOAT = re.compile(r"b?f16|f\dE")


@dataclass(frozen=True)
class SampleResults(Pass):
    """It returns its leading `tokens`; then a sample of each of `results`, followed by its counts
    of NaNs and infinities if it is cut; then a sample of each of `arguments`.

    A sample has about `most` elements at most. With `unrounded`, it is of the f32 value that was
    cast to the result.
    """

    stem = "sample_results"

    tokens: int
    results: tuple[int, ...]
    most: int
    arguments: tuple[int, ...] = ()
    unrounded: bool = False


def run(program: Program, options: SampleResults) -> None:
    from bf16lower_kernels.sampling import count_non_finite, sample

    entry = program.entries[0]
    end, given = Place.before(entry.body.terminator), list(entry.results)
    most = options.most

    def sampled(value: Value) -> Value:
        is_whole = value.size <= most
        return value if is_whole else call_kernel(program, end, sample, [value], most=most)[0]

    returned = given[: options.tokens]
    for number in options.results:
        value = _before_placement(given[number])
        returned.append(sampled(_unrounded(value) if options.unrounded else value))
        if value.size > most:
            returned += call_kernel(program, end, count_non_finite, [value])
    returned += [sampled(entry.body.arguments[number]) for number in options.arguments]
    program.set_results(entry.body, returned)
    program.erase_unused(given)
    _drop_donations(entry, options.tokens)


def _before_placement(value: Value) -> Value:
    """A result may end by moving to the host's memory."""
    while (node := value.producer).role is Role.LAYOUT and node.name in (
        "custom_call",
        "sdy.sharding_constraint",
    ):
        value = node.inputs[0]
    return value


def _unrounded(result: Value) -> Value:
    value = result
    while value.producer.role is Role.CAST and _NARROW_FLOAT.match(value.dtype):
        value = value.producer.inputs[0]
    return value if value.dtype == "f32" else result


def _drop_donations(entry: Entry, tokens: int) -> None:
    attributes = entry.body.handle.owner.attributes
    if "arg_attrs" in attributes:
        kept = [
            ir.DictAttr.get({each.name: each.attr for each in named if each.name not in _DONATIONS})
            for named in attributes["arg_attrs"]
        ]
        attributes["arg_attrs"] = ir.ArrayAttr.get(kept)
    described = list(attributes["res_attrs"])[:tokens] if tokens else []
    described += [ir.DictAttr.get({})] * (len(entry.results) - tokens)
    attributes["res_attrs"] = ir.ArrayAttr.get(described)
