"""The passes that let a program be run for the judge alone, and leave no trace."""

from __future__ import annotations

import re
from dataclasses import dataclass

from jaxlib.mlir import ir

from bf16lower_passes.analysis.program import Entry, Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.declarations import Pass
from bf16lower_passes.ir.nodes import Place, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.rewrites.kernel_calls import call_kernel

# Make a program return only what the judge needs, and consume none of its arguments.

_DONATIONS = ("tf.aliasing_output", "jax.buffer_donor")
_NARROW_FLOAT = re.compile(r"b?f16|f\dE")


@dataclass(frozen=True)
class SampleResults(Pass):
    """It returns its leading `tokens`; then a sample of each of `results`, followed by its counts
    of NaNs and infinities if it is cut, and by its two sketches if it is among the `sketched`; then
    a sample of each of `arguments`.

    A sample has about `most` elements at most. With `unrounded`, it is of the f32 value that was
    cast to the result.
    """

    stem = "sample_results"

    tokens: int
    results: tuple[int, ...]
    most: int
    arguments: tuple[int, ...] = ()
    unrounded: bool = False
    sketched: tuple[int, ...] = ()

    def run(self, program: Program) -> None:
        from bf16lower_kernels.probes import count_non_finite, sample, sketch

        entry = program.entries[0]
        end, given = Place.before(entry.body.terminator), list(entry.results)
        most = self.most

        def sampled(value: Value) -> Value:
            is_whole = value.size <= most
            return value if is_whole else call_kernel(program, end, sample, [value], most=most)[0]

        returned = given[: self.tokens]
        for number in self.results:
            value = _before_placement(given[number])
            exact = _unrounded(value) if self.unrounded else value
            returned.append(sampled(exact))
            if value.size > most:
                returned += call_kernel(program, end, count_non_finite, [value])
            if number in self.sketched:
                returned += call_kernel(program, end, sketch, [exact])
        returned += [sampled(entry.body.arguments[number]) for number in self.arguments]
        program.set_results(entry.body, returned)
        program.erase_unused(given)
        _drop_donations(entry, self.tokens)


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


# Remove prints and other calls that give nothing back, so that a program can be run again.

UNREPEATABLE = Reason("side-effect", "it has a side effect that its results depend on")


@dataclass(frozen=True)
class DropEffects(Pass):
    """An effect that cannot be removed stays, and gets a decision."""

    stem = "drop_effects"

    def run(self, program: Program) -> None:
        for node in [each for each in program.with_role(Role.OTHER) if each.has_effect]:
            tokens = [value for value in node.inputs if not value.dtype]
            gives_only_tokens = not any(value.dtype for value in node.outputs)
            if (
                node.name == "custom_call"
                and gives_only_tokens
                and len(node.outputs) <= len(tokens)
            ):
                for result, token in zip(node.outputs, tokens, strict=False):
                    program.replace(result, token)
                program.erase(node)
            else:
                program.record("kept", node, UNREPEATABLE)
