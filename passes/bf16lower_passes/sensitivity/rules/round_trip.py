"""A result that is computed in f32, rounded, and widened again at once gains nothing by that."""

from collections.abc import Iterator

from bf16lower_passes.analysis.gradients import backward_results
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import SUMS_OF_TWO, VIEWS, Role
from bf16lower_passes.ir.walks import origin, repeats, upstream
from bf16lower_passes.sensitivity.rule import Facts, Need, Rule

_PICKS = (Role.LAYOUT, Role.EXTRACT)


def widened_results(facts: Facts) -> Iterator[Node]:
    """Not so a gradient, which may be sent in 16 bits, or an argument, which is meant."""
    program = facts.program
    results = (value for entry in program.entries for value in entry.results)
    returned = upstream(results, facts.arithmetic.only_scales)
    widenings = [
        cast
        for cast in program.with_role(Role.CAST)
        if (cast.inputs[0].dtype, cast.output.dtype) == (facts.format.dtype, "f32")
        and cast.output in returned
    ]
    gradients = set(backward_results(program)) if widenings else set()
    for cast in widenings:
        source = _without_bias(origin(cast.inputs[0], _PICKS))
        node = source.producer
        is_rounding = node.role is Role.CAST and node.inputs[0].dtype == "f32"
        start = origin(source, (*VIEWS, *_PICKS))
        is_computed = bool(start.producer.inputs) and start.dtype == "f32"
        if start not in gradients and (
            node.role is Role.CONTRACTION or (is_rounding and is_computed)
        ):
            yield cast


def _without_bias(value: Value) -> Value:
    node = value.producer
    terms = [each for each in node.inputs if not repeats(each.producer)]
    return origin(terms[0], _PICKS) if node.name in SUMS_OF_TWO and len(terms) == 1 else value


RULES = [
    Rule(
        "round-trip",
        "goes straight back to f32, and is returned",
        Need.WIDE_INPUTS,
        widened_results,
    )
]
