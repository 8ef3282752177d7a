"""What a rule is made of, and the facts that it may read."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Literal

from bf16lower_passes.analysis.arithmetic import Arithmetic
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.state import State, states_of
from bf16lower_passes.formats import Format
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import SUMS_OF_TWO


class Need(Enum):
    """What must not be rounded, around the ops that a rule finds."""

    # What they give, wherever it is moved or scaled to. No matmul may round it as an operand.
    EXACT_RESULTS = auto()
    # The same, but a matmul may round it. It may not be stored or sent rounded.
    WIDE_RESULTS = auto()
    # What they read, and what that is computed from elementwise. If plain arithmetic leads back to
    # a matmul, its operands too.
    EXACT_INPUTS = auto()
    # The same, but a matmul's f32 accumulator is enough.
    WIDE_INPUTS = auto()
    # The operands of these very contractions.
    EXACT_OPERANDS = auto()
    # The terms of these sums, where devices add them up.
    EXACT_TERMS = auto()
    # Their running totals. Only a 16-bit program rounds those.
    WIDE_ACCUMULATOR = auto()


@dataclass(frozen=True)
class Facts:
    """The program that is asked about, and the format that a value would be rounded to."""

    program: Program
    format: Format
    named_state: tuple[int, ...] | None  # The user's `state=`.

    @cached_property
    def arithmetic(self) -> Arithmetic:
        return self.program.analysis(Arithmetic)

    @cached_property
    def states(self) -> list[State]:
        return states_of(self.program, self.named_state)

    def is_state(self, value: Value) -> bool:
        """Whether `value` is state on its way to its updated result."""
        return any(value in state.path for state in self.states)

    def is_step(self, node: Node, value: Value) -> bool:
        """Whether `node` adds `value` to state."""
        return node.name in SUMS_OF_TWO and any(s.is_step(node, value) for s in self.states)


@dataclass(frozen=True, eq=False)
class Rule:
    """One reason why values need their bits.

    Attributes:
        code: its stable name in the JSON report.
        text: what is true of such a value, without a subject: "is an angle for sin or cos".
            "{dtype}" stands for the format.
        need: what must not be rounded, around the ops that `find` gives.
        find: the ops at which the need arises. It must read only ops that they are connected to.
        through: the ops that the need spreads through, in place of the usual ones for `need`.
        in_16_bits: what happens where the program itself is 16-bit. "widen" computes a region
            around those ops in f32, which the matmuls that the need keeps exact then read. "pin"
            bars the values from every such region, and "leave" does neither.
        remedy: how the user can overrule it.
    """

    code: str
    text: str
    need: Need
    find: Callable[[Facts], Iterable[Node]]
    through: Callable[[Node, Value], bool] | None = None
    in_16_bits: Literal["widen", "pin", "leave"] = "widen"
    remedy: str = "name it in Policy(narrow=...) if {dtype} is enough"
