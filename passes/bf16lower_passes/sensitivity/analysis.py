"""Spread each rule's need from the ops that it finds to the values that it concerns."""

from collections.abc import Iterator
from functools import cached_property

from bf16lower_passes.analysis.keep import Keep, Patterns
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.formats import Format
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.locations import CODING_SCOPE, name_of
from bf16lower_passes.ir.nodes import Mark, Node, Value
from bf16lower_passes.ir.op_table import COLLECTIVES, PLAIN, Role
from bf16lower_passes.ir.walks import (
    downstream,
    is_light,
    operands_of,
    results_of,
    upstream,
    with_roles,
)
from bf16lower_passes.sensitivity.rule import Facts, Need, Rule
from bf16lower_passes.sensitivity.rules import all_rules

_RESULTS = (Need.EXACT_RESULTS, Need.WIDE_RESULTS)
_INPUTS = (Need.EXACT_INPUTS, Need.WIDE_INPUTS)
_BESIDE_EXACT = Reason("exact-matmul", "it belongs to a matmul or convolution that needs every bit")


class Sensitivity:
    """Tells why a value must not be rounded. Ask before editing the program.

    `keep` and `narrow` are the user's patterns, and `state` the user's `state=`. No rule holds for
    an op that `narrow` covers. A rule runs only once a question needs it.
    """

    def __init__(
        self,
        program: Program,
        keep: tuple[str, ...],
        state: tuple[int, ...] | None,
        narrow: tuple[str, ...] = (),
    ) -> None:
        self.keep, self.narrow = Keep(program, keep), Patterns(program, narrow)
        self._program, self._state = program, state
        self._findings: dict[Format, _Findings] = {}

    def reason_to_keep(
        self, value: Value, format: Format, *, reader: Node | None = None, as_terms: bool = False
    ) -> Reason | None:
        """Why `value` must not be rounded to `format`, or None if it may be.

        With a `reader`, only the copy that this op reads would be rounded. With `as_terms`, so
        would the parts of `value` that each device computes, before they are added.
        """
        found = self._in(format)
        if reader is not None and reader.role is Role.CONTRACTION:
            reasons = found.against_operand(value, reader)
        elif self.narrow.covers(reader or value.producer):
            return None
        elif reader is None:
            reasons = found.against_value(value, as_terms)
        else:
            reasons = found.against_input(value, reader)
        return next(reasons, None)

    def reason_to_keep_operands(self, node: Node, format: Format) -> Reason | None:
        """`reason_to_keep` for each float that `node` reads."""
        reasons = (self.reason_to_keep(value, format, reader=node) for value in node.data)
        return next(filter(None, reasons), None)

    def reason_in_contents(self, value: Value, format: Format) -> Reason | None:
        """The part of `reason_to_keep` that is about what `value` holds, whoever reads it."""
        return next(self._in(format).holding(value, "it", *_RESULTS), None)

    def fragile_ops(self, format: Format) -> dict[Node, Reason]:
        """The ops that the program runs in `format`, although what they read or give needs more."""
        found = self._in(format)
        return found.in_format("its result", *_RESULTS) | found.in_format("its input", *_INPUTS)

    def fragile_products(self, format: Format) -> dict[Node, Reason]:
        """The contractions that the program runs in `format`, although their operands need more."""
        return {
            node: reason
            for node in self._program.with_role(Role.CONTRACTION)
            for value in node.data
            if value.dtype == format.dtype and not node.has(Mark.NARROWED)
            for rule, reason in self._in(format).rules_against_operand(value, node)
            if rule.in_16_bits == "widen"
        }

    def accumulating_ops(self, format: Format) -> dict[Node, Reason]:
        """The ops that the program runs in `format`, and that lose bits whatever their inputs."""
        return self._in(format).in_format("it", Need.WIDE_ACCUMULATOR)

    def pinned_values(self, format: Format) -> set[Value]:
        """The values that must not even be widened."""
        found = self._in(format)
        return {v for rule in all_rules() if rule.in_16_bits == "pin" for v in found.values(rule)}

    def _in(self, format: Format) -> "_Findings":
        if format not in self._findings:
            facts = Facts(self._program, format, self._state)
            self._findings[format] = _Findings(facts, self.keep, self.narrow)
        return self._findings[format]


class _Findings:
    """What the rules find in one program, for one format."""

    def __init__(self, facts: Facts, keep: Keep, narrow: Patterns) -> None:
        self._facts, self._keep, self._narrow = facts, keep, narrow
        self._rules = {need: [r for r in all_rules() if r.need is need] for need in Need}
        self._ops: dict[Rule, dict[Node, None]] = {}
        self._values: dict[tuple[Rule, bool], set[Value]] = {}

    def against_value(self, value: Value, as_terms: bool) -> Iterator[Reason]:
        yield from self.holding(value, "it", *_RESULTS, *_INPUTS)
        if as_terms:
            yield from self._finding(value.producer, "it", Need.EXACT_TERMS)
        if value in self._beside_exact:
            yield _BESIDE_EXACT

    def against_input(self, value: Value, reader: Node) -> Iterator[Reason]:
        yield from self.holding(value, "it", *_RESULTS)
        yield from self._finding(reader, "it", *_INPUTS)
        for result in reader.outputs:
            yield from self.holding(result, "it", *_INPUTS)
        if not self._beside_exact.isdisjoint((value, *reader.outputs)):
            yield _BESIDE_EXACT

    def against_operand(self, value: Value, reader: Node) -> Iterator[Reason]:
        if contraction.asks_for_precision(reader):
            yield contraction.ASKS_FOR_PRECISION
        if reason := self._keep.reason(reader):
            yield reason
        for _, reason in self.rules_against_operand(value, reader):
            yield reason

    def rules_against_operand(self, value: Value, reader: Node) -> Iterator[tuple[Rule, Reason]]:
        if self._narrow.covers(reader):
            return
        for rule in self._rules[Need.EXACT_RESULTS]:
            if value in self.values(rule):
                yield rule, self._reason(rule, "an operand")
        for rule in self._rules[Need.EXACT_INPUTS]:
            if reader.output in self.values(rule, plainly=True):
                yield rule, self._reason(rule, "its result")
        for rule in self._rules[Need.EXACT_OPERANDS]:
            if reader in self._found_by(rule):
                yield rule, self._reason(rule, "its result")

    def holding(self, value: Value, subject: str, *needs: Need) -> Iterator[Reason]:
        for need in needs:
            for rule in self._rules[need]:
                if value in self.values(rule):
                    yield self._reason(rule, subject)

    def in_format(self, subject: str, *needs: Need) -> dict[Node, Reason]:
        """The ops to widen for the rules with `needs`."""
        dtype, found = self._facts.format.dtype, dict[Node, Reason]()
        rules = [r for need in needs for r in self._rules[need] if r.in_16_bits == "widen"]
        for rule in rules:
            for node in self._found_by(rule):
                values = node.outputs if rule.need in _RESULTS else node.inputs + node.outputs
                if any(value.dtype == dtype for value in values):
                    found.setdefault(node, self._reason(rule, subject))
        for rule in rules:
            for cast in self._casts_at_edge(rule):
                found.setdefault(cast, self._reason(rule, subject))
        return found

    def _casts_at_edge(self, rule: Rule) -> list[Node]:
        """The program's own casts by which the need of an f32 op reaches 16-bit code."""
        if rule.need not in _INPUTS + _RESULTS:
            return []
        dtypes = (self._facts.format.dtype, "f32")[:: 1 if rule.need in _INPUTS else -1]
        return [
            cast
            for cast in self._facts.program.with_role(Role.CAST)
            if (cast.inputs[0].dtype, cast.output.dtype) == dtypes
            and cast.output in self.values(rule)
        ]

    def values(self, rule: Rule, plainly: bool = False) -> set[Value]:
        """The values that need their bits for `rule`; `plainly`, up to the nearest function."""
        if (rule, plainly) not in self._values:
            ops, facts = self._found_by(rule), self._facts
            if rule.need in _RESULTS:
                reached = downstream(results_of(ops), rule.through or facts.arithmetic.only_scales)
            else:
                usual = with_roles(PLAIN | COLLECTIVES) if plainly else self._passes_errors_on
                reached = upstream(operands_of(ops), rule.through or usual)
            self._values[rule, plainly] = reached
        return self._values[rule, plainly]

    def _passes_errors_on(self, node: Node, value: Value) -> bool:
        # A step is far smaller than its state, and so is the error that it adds.
        return is_light(node) and not self._facts.is_step(node, value)

    def _finding(self, node: Node, subject: str, *needs: Need) -> Iterator[Reason]:
        for need in needs:
            for rule in self._rules[need]:
                if node in self._found_by(rule):
                    yield self._reason(rule, subject)

    def _found_by(self, rule: Rule) -> dict[Node, None]:
        if rule not in self._ops:
            found = dict.fromkeys(rule.find(self._facts))
            # The steps of an unbiased code need no exact input.
            self._ops[rule] = {n: None for n in found if CODING_SCOPE not in name_of(n.op.location)}
        return self._ops[rule]

    def _reason(self, rule: Rule, subject: str) -> Reason:
        dtype = self._facts.format.dtype
        text, remedy = rule.text.format(dtype=dtype), rule.remedy.format(dtype=dtype)
        return Reason(rule.code, f"{subject} {text}", remedy)

    @cached_property
    def _beside_exact(self) -> set[Value]:
        """The operands and results, up to layout and scale, of contractions that stay exact."""
        exact = [
            node
            for node in self._facts.program.with_role(Role.CONTRACTION)
            if any(value.dtype == "f32" for value in node.data)
            and any(any(self.against_operand(value, node)) for value in node.data)
        ]
        scales = self._facts.arithmetic.only_scales
        return upstream(operands_of(exact), scales) | downstream(results_of(exact), scales)
