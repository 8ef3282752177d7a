"""Find state: results that are arguments, updated.

Sets of arguments are held as the bits of an integer, so that one walk serves them all.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from bf16lower_passes.analysis.program import Entry, Program
from bf16lower_passes.analysis.small_steps import SmallSteps
from bf16lower_passes.decisions import PassError
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import (
    COLLECTIVES,
    ELEMENTWISE,
    MOVEMENT,
    PLAIN,
    SUMS_OF_TWO,
    Role,
)
from bf16lower_passes.ir.walks import repeats, solve, walk

_KEYS = re.compile(r"""\['[^']*'\]|\["[^"]*"\]|\.\w+""")
_MOVES = MOVEMENT | {Role.SELECT, Role.CAST, Role.COLLECTIVE_MOVE}


@dataclass(frozen=True)
class Piece:
    """An argument and a result that is computed from it."""

    entry: Entry
    argument: int
    result: int
    reason: str

    @property
    def name(self) -> str:
        return self.entry.argument_path(self.argument)

    @property
    def value(self) -> Value:
        return self.entry.results[self.result]


@dataclass(slots=True)
class _Sources:
    """The arguments that reach a value; those with arithmetic; those with a small step."""

    any: int = 0
    changed: int = 0
    stepped: int = 0


class State:
    """The state of type `dtype`. `named` gives its argument numbers, in place of detecting it.

    Get it with `program.analysis(State, dtype, named)`, so that all passes share one.
    `through` are further roles that its path may cross, and then it may cross broadcasts too.

    Attributes:
        pieces: the state.
        near_misses: arguments that arithmetic takes to a result of their type, and no more.
        widened: bf16 arguments that would be state if they did not come back as f32.
        path: each value between a piece's argument and its result, with those pieces as bits.
    """

    def __init__(
        self,
        program: Program,
        dtype: str,
        named: tuple[int, ...] | None,
        pieces: Iterable[Piece] | None = None,
        through: frozenset[Role] = frozenset(),
    ) -> None:
        self.pieces: list[Piece] = list(pieces or ())
        self.near_misses: list[Piece] = []
        self.widened: list[Piece] = []
        self.path: dict[Value, int] = {}
        self._program, self._dtype, self._is_named = program, dtype, named is not None
        self._lanes = program.caller.lanes if program.caller else 0
        self._roles = PLAIN | COLLECTIVES | {Role.SCATTER_ADD} | (ELEMENTWISE if named else set())
        self._roles |= through
        self._may_repeat = bool(through)
        self._sources: dict[Value, _Sources] = {}
        for entry in program.entries:
            numbers = _candidates(entry, dtype, named)
            if numbers:
                self._propagate(entry, numbers)
                if pieces is None:
                    self._pair(entry, numbers)
        self._trace_back()
        self._traced = self._snapshot()

    def is_current(self) -> bool:
        """Whether the edits so far have left the signature and every step of `path` alone."""
        return self._traced == self._snapshot()

    def _snapshot(self) -> list[object]:
        ends = [
            v for entry in self._program.entries for v in (*entry.body.arguments, *entry.results)
        ]
        facts: list[object] = [value.dtype for value in ends]
        facts += [piece.value for piece in self.pieces]
        for value in self.path:
            node = value.producer
            facts += (value.dtype, len(node.outputs), *(v for v in node.inputs if v in self.path))
        return facts

    def pieces_and_bits(self, value: Value) -> list[tuple[Piece, int]]:
        return [(self.pieces[number], 1 << number) for number in _bits(self.path.get(value, 0))]

    def is_step(self, node: Node, value: Value) -> bool:
        """Whether `node` adds `value`, which is not state, to state."""
        return node.name in SUMS_OF_TWO and node.output in self.path and value not in self.path

    def _carried(self, node: Node) -> list[Value]:
        """The inputs of `node` that state can pass through."""
        is_spread = repeats(node) and not (self._may_repeat or self._adds_lanes(node))
        if is_spread or not self._crosses(node):
            return []
        return node.inputs[:1] if node.role is Role.SCATTER_ADD else node.data

    def _crosses(self, node: Node) -> bool:
        return node.role in self._roles or node.name == "abs"  # That is a select in effect.

    def _adds_lanes(self, broadcast: Node) -> bool:
        return self._is_lanes_of(broadcast.output, broadcast.inputs[0])

    def _is_lanes_of(self, result: Value, source: Value) -> bool:
        added = len(result.shape) - len(source.shape)
        trailing = zip(result.shape[max(added, 0) :], source.shape, strict=False)
        same = all(
            a == b or (b == 1 and axis + added < self._lanes)
            for axis, (a, b) in enumerate(trailing)
        )
        return 0 <= added <= self._lanes and same

    def _propagate(self, entry: Entry, numbers: list[int]) -> None:
        steps = self._program.analysis(SmallSteps)
        sources, arguments = self._sources, entry.body.arguments

        def update(node: Node) -> list[Value]:
            joined = _Sources()
            for value in self._carried(node):
                if (given := sources.get(value)) is not None:
                    joined.any |= given.any
                    joined.changed |= given.changed if node.role in _MOVES else given.any
                    joined.stepped |= given.any if steps.is_step(node, value) else given.stepped
            if not joined.any:
                return []
            changed = [v for v in node.outputs if v.is_float and sources.get(v) != joined]
            sources.update(dict.fromkeys(changed, joined))
            return changed

        sources.update((arguments[number], _Sources(1 << number)) for number in numbers)
        users = (user for number in numbers for user in arguments[number].users)
        solve(self._program.in_order(), users, update)

    def _pair(self, entry: Entry, numbers: list[int]) -> None:
        arguments = entry.body.arguments
        options: dict[int, list[int]] = {}
        passed = 0
        for index, result in enumerate(entry.results):
            reaching = self._sources.get(result, _Sources())
            fitting = [n for n in _bits(reaching.any) if self._is_lanes_of(result, arguments[n])]
            passed |= sum(1 << n for n in fitting)
            options[index] = [n for n in fitting if reaching.changed >> n & 1]
        taken: set[int] = set()
        # A moment reaches its own result and its weight's, so the simplest results choose first.
        for index in sorted(options, key=lambda index: len(options[index])):
            if not options[index]:
                continue
            evidence = {n: self._evidence(entry, n, index, taken) for n in options[index]}
            number = max(evidence, key=lambda n: evidence[n][0])
            piece = Piece(entry, number, index, evidence[number][1])
            if piece.value.dtype != self._dtype:
                self.widened += [piece] if piece.reason else []
            elif piece.reason:
                self.pieces.append(piece)
                taken.add(number)
            else:
                self.near_misses.append(piece)
        if self._is_named:
            self._pair_by_shape(entry, [n for n in numbers if not passed >> n & 1])
        self.pieces.sort(key=lambda piece: (piece.entry.name, piece.argument, piece.result))
        self.widened = [piece for piece in self.widened if piece.argument not in taken]
        self.near_misses = [piece for piece in self.near_misses if piece.argument not in taken]

    def _evidence(
        self, entry: Entry, number: int, index: int, taken: set[int]
    ) -> tuple[tuple[bool, ...], str]:
        """How well a result goes with an argument, and why it is state, or ""."""
        alias = entry.attribute("arg_attrs", number, "tf.aliasing_output")
        is_alias = alias is not None and alias.value == index
        is_donor = entry.attribute("arg_attrs", number, "jax.buffer_donor") is not None
        is_donated = is_alias or (is_donor and entry.results[index].dtype == self._dtype)
        has_path = _have_one_path(entry, number, index)
        is_stepped = bool(self._sources[entry.results[index]].stepped >> number & 1)
        reasons = {
            "state= names it": self._is_named,
            "it takes a small step": is_stepped,
            "it has the same path as its result": has_path,
            "it is donated to its result": is_donated,
        }
        reason = next((text for text, holds in reasons.items() if holds), "")
        is_free = number not in taken
        # JAX aliases by shape alone, so a donation says least about which result is whose.
        return (
            bool(reason),
            has_path and is_stepped,
            has_path,
            is_free,
            is_stepped,
            is_alias,
        ), reason

    def _pair_by_shape(self, entry: Entry, numbers: list[int]) -> None:
        """Named state that reaches its result only through a matmul, a sum or the like."""
        free = [i for i, value in enumerate(entry.results) if value not in self._sources]
        for number in numbers:
            argument = entry.body.arguments[number]
            like = [i for i in free if entry.results[i].handle.type == argument.handle.type]
            if like:
                index = max(like, key=lambda i: _have_one_path(entry, number, i))
                free.remove(index)
                self.pieces.append(Piece(entry, number, index, "state= names it"))

    def _trace_back(self) -> None:
        for position, piece in enumerate(self.pieces):
            for value in self._way_of(piece):
                self.path[value] = self.path.get(value, 0) | 1 << position

    def _way_of(self, piece: Piece) -> list[Value]:
        """The values between a piece's argument and its result."""

        def holds_it(value: Value) -> bool:
            return value in self._sources and bool(self._sources[value].any >> piece.argument & 1)

        if holds_it(piece.value):
            return walk([piece.value], lambda v: filter(holds_it, self._carried(v.producer)))
        return walk([piece.value], lambda v: v.producer.data if v.producer.role in _MOVES else ())


def _candidates(entry: Entry, dtype: str, named: tuple[int, ...] | None) -> list[int]:
    arguments = entry.body.arguments
    for number in named or ():
        if not 0 <= number < len(arguments):
            raise PassError(
                f"state names argument {number}, but @{entry.name} has {len(arguments)} "
                "arguments; count them from 0."
            )
    numbers = range(len(arguments)) if named is None else sorted(set(named))
    return [number for number in numbers if arguments[number].dtype == dtype]


def _have_one_path(entry: Entry, number: int, index: int) -> bool:
    keys = _KEYS.findall(entry.argument_path(number))
    return bool(keys) and keys == _KEYS.findall(entry.result_path(index))


def _bits(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest
