"""Run elementwise ops and their sums as native loops.

XLA's loops have one result each, store the terms of a sum, and round to bf16 slowly.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from bf16lower_kernels.native.formula import BOOLEAN_OPS, Operand, Result, Term, varies_along_rows
from bf16lower_passes.analysis.automatic_sharding import AutomaticSharding, automatic_sharding
from bf16lower_passes.analysis.host_memory import host_values
from bf16lower_passes.analysis.memory import steps
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir.graph import combiner
from bf16lower_passes.ir.nodes import Block, Node, Place, Value
from bf16lower_passes.ir.op_table import ELEMENTWISE, REDUCTIONS, Role
from bf16lower_passes.ir.reductions import is_plain_sum
from bf16lower_passes.ir.semantics import comparison_direction, splat_value
from bf16lower_passes.ir.walks import walk
from bf16lower_passes.rewrites.kernel_calls import VendorKernel
from bf16lower_passes.rewrites.native import Native
from bf16lower_passes.targets import has_early_cpu_backend
from bf16lower_passes.transforms.cpu.loop_groups import Group, Grouping, Kind, space_of
from bf16lower_passes.transforms.cpu.strided import Strided

_PURE = (
    ELEMENTWISE | REDUCTIONS | {Role.LAYOUT, Role.EXTRACT, Role.COMPARE, Role.IOTA, Role.CONSTANT}
)
_DEAR = frozenset({"exponential", "tanh", "logistic", "chlo.erf", "chlo.erfc"})


@exact(Rewrite.FUSED_LOOPS)
def fuse_loops(program: Program, native: Native) -> None:
    if program.analysis(host_values):
        return
    blocks = [
        b for b in _blocks(program) if automatic_sharding(program, b) is AutomaticSharding.NONE
    ]
    count = 0
    for block in blocks:
        _sum_rows_first(program, block)
        grouping, before = Grouping(program, block), count
        for group in grouping.groups():
            loop = _Loop(program, grouping, group)
            if loop.gains():
                loop.emit(native)
                count += 1
        if count > before:
            _sort(program, block)
    if count:
        text = f"norms, activations and updates run as native loops ({count})"
        program.record("rewritten", None, Reason("native-loops", text))


def _blocks(program: Program) -> Iterator[Block]:
    blocks = [entry.body for entry in program.entries]
    for block in blocks:
        blocks += (body for node in program.ops_of(block) for body in steps.bodies_of(node))
        yield block


def _sum_rows_first(program: Program, block: Block) -> None:
    """Of a sum along rows and other axes too, a loop can take the first part."""
    for node in filter(is_plain_sum, program.ops_of(block)):
        (terms, zero), axes = node.inputs, sorted(node.attribute("dimensions"))
        is_wide = terms.dtype == "f32" and terms.is_static and space_of(terms.shape)
        if (
            is_wide
            and axes[-1:] == [len(terms.shape) - 1]
            and node.output.size * terms.shape[-1] < terms.size
        ):
            program.set_input(node, 0, program.reduce(Place.before(node), terms, zero, axes[-1]))
            program.set_attribute(node, "dimensions", axes[:-1])


class _Loop:
    """A group as a formula. The groups of later levels have been replaced by now."""

    def __init__(self, program: Program, grouping: Grouping, group: Group) -> None:
        self._program, self._grouping, self._group = program, grouping, group
        self._terms: dict[Term, int] = {}
        self._operands: dict[tuple[Value, Operand, bool], int] = {}
        self._numbers: dict[Value, int] = {}
        self._results = self._needed_results()
        needed = set(walk(self._results, lambda value: grouping.inline_inputs(value, group.level)))
        for value in filter(needed.__contains__, group.computed):
            self._numbers[value] = self._term_of(value)
        self._places = [self._place_of(value) for value in self._results]

    def _needed_results(self) -> list[Value]:
        """The stored values that something other than this loop would still read."""
        group, results = self._group, list[Value]()
        gone: set[Node] = set()  # The ops that nothing will read.

        def is_gone(node: Node) -> bool:
            is_view = self._grouping.is_view(node)
            return node in gone or (is_view and all(map(is_gone, node.output.users)))

        for value in reversed(group.computed):
            is_read = not all(map(is_gone, value.users))
            if is_read and value in group.stored:
                results.append(value)
            if value in group.stored or not is_read:
                gone.add(value.producer)
        return results[::-1]

    def _term_of(self, value: Value) -> int:
        node, member = value.producer, self._grouping.members[value]
        inputs = tuple(
            self._numbers[view.base]
            if self._grouping.is_inline(view, member, self._group.level)
            else self._read(view)
            for view in member.inputs
        )
        name = comparison_direction(node) if node.name == "compare" else node.name
        if name == "reduce":
            of_rows = "row_sum" if combiner(node) == "add" else "row_maximum"
            name = of_rows if member.kind is Kind.ROW else "column_sum"
        return self._number(Term(name, value.dtype, inputs))

    def _number(self, term: Term) -> int:
        return self._terms.setdefault(term, len(self._terms))

    def _read(self, view: Strided) -> int:
        base, node = view.base, view.base.producer
        if node.role is Role.CONSTANT and (number := splat_value(node)) is not None:
            bits = np.float32(number).view(np.int32) if base.is_float else number
            return self._number(Term("literal", base.dtype, (), int(bits)))
        varies = view.strides[-1] == 1
        if varies and _counts_columns(view):
            return self._number(Term("column", "i32"))
        key = base, Operand(view.offset, view.rows), varies
        number = self._operands.setdefault(key, len(self._operands))
        return self._number(Term("array" if varies else "row", base.dtype, (), number))

    def _place_of(self, result: Value) -> int | None:
        """The operand whose memory a result must take, as a loop's carry or donated state does."""
        earlier = _predecessor(self._program, result)
        is_full = self._grouping.members[result].kind is Kind.FULL
        if earlier is None or earlier.handle.type != result.handle.type or not is_full:
            return None
        whole = earlier, Operand(0, Strided.whole(result).rows), True
        is_read_once = [key for key in self._operands if key[0] is earlier] == [whole]
        return self._operands[whole] if is_read_once else None

    def gains(self) -> bool:
        """Whether it saves passes over memory, and makes XLA store nothing that it would not."""
        names, size = {term.name for term in self._terms}, math.prod(self._group.space)
        varies, members = varies_along_rows(self._terms), self._grouping.members
        full = (value for value in self._results if members[value].kind is Kind.FULL)
        if not self._results or not all(varies[self._numbers[value]] for value in full):
            return False
        if has_early_cpu_backend() and any(place is not None for place in self._places):
            return False  # It would copy the state that a custom call updates in place.
        if not names.isdisjoint({"row_sum", "row_maximum", "column_sum"}):
            return True
        large = [base for base, *_ in self._operands if base.is_float and 2 * base.size >= size]
        is_in_place = [
            place is not None or _predecessor(self._program, result) not in large
            for result, place in zip(self._results, self._places, strict=True)
        ]
        if not all(map(self._grouping.is_held, large)) or not all(is_in_place):
            return False
        is_rounded = any(result.dtype == "bf16" for result in self._results)
        return len(self._results) > 1 or is_rounded or not names.isdisjoint(_DEAR)

    def emit(self, native: Native) -> None:
        from bf16lower_kernels.native.loops import fused_loop

        program, arrays = self._program, [base for base, *_ in self._operands]
        results = zip(self._results, self._places, strict=True)
        kernel = VendorKernel(
            program,
            fused_loop,
            [(array.shape, array.dtype) for array in arrays],
            "cpu",
            terms=tuple(self._terms),
            operands=tuple(operand for _, operand, _ in self._operands),
            results=tuple(Result(self._numbers[v], v.shape, place) for v, place in results),
            rows=self._group.space[0],
            columns=self._group.space[1],
            instructions=native.instructions,
        )
        made = kernel.insert(Place.before(self._results[-1].producer), arrays)
        for old, new in zip(self._results, made, strict=True):
            program.replace(old, new)
        _erase_unread(program, self._results)


def _counts_columns(view: Strided) -> bool:
    """Whether each of its rows is a whole row of an iota along the last axis."""
    base, node, columns = view.base, view.base.producer, view.shape[-1]
    if node.name != "iota" or base.dtype != "i32" or base.shape[-1] != columns:
        return False
    is_last = node.attribute("iota_dimension").value == len(base.shape) - 1
    return is_last and not any(step % columns for step in (view.offset, *view.strides[:-1]))


def _predecessor(program: Program, result: Value) -> Value | None:
    """What was in the memory that `result` is returned in."""
    for user in result.users:
        if user.is_carry and user.inputs[1] is result:
            return user.outputs[1]
        for entry in (each for each in program.entries if each.body.terminator is user):
            donors = {number: argument for argument, number in entry.aliases().items()}
            if (argument := donors.get(user.inputs.index(result))) is not None:
                return entry.body.arguments[argument]
    return None


def _erase_unread(program: Program, values: list[Value]) -> None:
    """Only ops of the kinds that a loop holds or sees through."""
    pending = [value.producer for value in values]
    while pending:
        node = pending.pop()
        is_ours = node.role in _PURE or node.name in BOOLEAN_OPS
        if node.outputs and is_ours and not node.output.users:
            pending += (value.producer for value in node.inputs)
            program.erase(node)


def _sort(program: Program, block: Block) -> None:
    """Bring forward what each op reads, and otherwise keep the order."""
    *ops, terminator = program.ops_of(block)
    makers = {value: node for node in ops for value in steps.results_of(program, node)}
    placed: set[Node] = set()
    pending = [(node, False) for node in reversed(ops)]
    while pending:
        node, is_ready = pending.pop()
        if node not in placed and is_ready:
            placed.add(node)
            program.move_before(node, terminator)
        elif node not in placed:
            pending.append((node, True))
            pending += (
                (makers[v], False) for v in reversed(steps.read_by(program, node)) if v in makers
            )
