"""What each argument of a step is to it: a weight, a moment, a counter, or possibly state."""

from __future__ import annotations

from typing import Literal

from bf16lower_passes.analysis.program import Entry, Program
from bf16lower_passes.analysis.state.finding import State, narrow_dtypes, states_of
from bf16lower_passes.decisions import Source
from bf16lower_passes.formats import FORMATS
from bf16lower_passes.ir.locations import source_of
from bf16lower_passes.ir.nodes import Value
from bf16lower_passes.ir.op_table import ELEMENTWISE, MOVEMENT, REDUCTIONS, VIEWS, Role
from bf16lower_passes.ir.walks import (
    downstream,
    operands_of,
    origin,
    other_input,
    upstream,
    walk,
    with_roles,
)

ArgumentRole = Literal["multiplied", "state", "moment"]


def argument_roles(program: Program) -> dict[str, ArgumentRole]:
    """By their paths. A moment is state that no matmul or lookup reads, and moves some other."""
    entry = program.entries[0]
    arguments = entry.body.arguments
    tables = [node.inputs[0] for node in program.in_order() if node.name == "gather"]
    operands = [*operands_of(program.with_role(Role.CONTRACTION)), *tables]
    multiplied = upstream(operands, with_roles(MOVEMENT | {Role.CAST}))
    roles: dict[int, ArgumentRole] = {
        n: "multiplied" for n, v in enumerate(arguments) if v in multiplied
    }
    pieces = [piece for state in states_of(program) for piece in state.pieces]
    weights = [piece.value for piece in pieces if piece.argument in roles]
    steering = upstream(weights, with_roles(ELEMENTWISE | MOVEMENT))
    for piece in pieces:
        is_moment = piece.argument not in roles and arguments[piece.argument] in steering
        roles[piece.argument] = "moment" if is_moment else "state"
    return {entry.argument_path(number): role for number, role in roles.items()}


# The narrow arguments that could be state, although nothing in the program says that they are.


def updated_arguments(program: Program) -> dict[str, Source | None]:
    """The paths of those from which a result of their type is computed elementwise, and where."""
    found: dict[str, Value] = {}
    for dtype in narrow_dtypes(program):
        state = State(program, dtype, None, through=ELEMENTWISE | REDUCTIONS)
        found |= {piece.name: piece.value for piece in (*state.pieces, *state.near_misses)}
    return {path: source_of(value.producer.op.location) for path, value in found.items()}


# Find a program's own step counter, such as optax's `count` or Keras's `iterations`.

_KEEPS_COUNTING = frozenset({"add", "minimum"})


def step_counters(program: Program, entry: Entry) -> list[Value]:
    """The integer scalar arguments that come back changed, if one of them comes back increased.

    One that wraps, like the microbatch of `optax.MultiSteps`, tells apart the calls in between.
    """
    vmap_depth = program.caller.lanes if program.caller else 0

    def is_scalar(value: Value) -> bool:
        # Under pmap or vmap it has a copy for each device or lane.
        copies = vmap_depth + any(user.name == "sdy.manual_computation" for user in value.users)
        return _is_integer(value) and (value.size == 1 or len(value.shape) <= copies)

    arguments = [value for value in entry.body.arguments if is_scalar(value)]
    increased, changed = set(), set()
    for result in filter(_is_integer, entry.results if arguments else ()):
        counting = walk([result], _counted_from)
        if any(_increments(program, value) for value in counting):
            increased.update(counting)
        sources = walk([result], lambda value: filter(_is_integer, value.producer.inputs))
        if any(value.producer.role is Role.ARITHMETIC for value in sources):
            changed.update(sources)
    return [] if increased.isdisjoint(arguments) else [v for v in arguments if v in changed]


def _is_integer(value: Value) -> bool:
    return value.dtype.startswith(("i", "ui")) and value.dtype != "i1"


def _counted_from(value: Value) -> list[Value]:
    node = value.producer
    tested = _sources(node.inputs[0]) if node.role is Role.SELECT else []
    if any(source.is_float for source in tested):
        # A step that is skipped on an overflow still counts. A count of overflows may never move.
        return node.inputs[1:2] if _says_all_is_finite(tested) else []
    goes_on = node.role in MOVEMENT or node.role in (Role.SELECT, Role.CAST)
    return list(filter(_is_integer, node.inputs)) if goes_on or node.name in _KEEPS_COUNTING else []


def _says_all_is_finite(sources: list[Value]) -> bool:
    tests = {value.producer.name for value in sources if not value.is_float}
    return tests.isdisjoint({"not", "compare", "xor"})


def _sources(predicate: Value) -> list[Value]:
    return walk([predicate], lambda value: () if value.is_float else value.producer.inputs)


def _increments(program: Program, value: Value) -> bool:
    node, known = value.producer, program.scalars.known
    return node.name == "add" and any(
        known.get(term, 0) > 0 and other_input(node, term) not in known for term in node.inputs
    )


def decay_rates(program: Program) -> list[str]:
    """The paths of the narrow scalars that come back unchanged, and by which an argument decays."""
    entry, known = program.entries[0], program.scalars.known

    def views(value: Value) -> set[Value]:
        return downstream([value], with_roles(VIEWS))

    def is_rate(rate: Value) -> bool:
        uses = [(user, view) for view in views(rate) for user in view.users]
        is_averaging = any(u.name == "subtract" and known.get(u.inputs[0]) == 1 for u, _ in uses)
        decayed = (origin(other_input(u, view), VIEWS) for u, view in uses if u.name == "multiply")
        return not views(rate).isdisjoint(entry.results) and any(
            value in entry.body.arguments and value.size > 1
            for value in decayed
            if is_averaging or sum(u.role not in VIEWS for v in views(value) for u in v.users) == 1
        )

    arguments = enumerate(entry.body.arguments)
    scalars = (n for n, value in arguments if value.dtype in FORMATS and not value.shape)
    return [entry.argument_path(n) for n in scalars if is_rate(entry.body.arguments[n])]
