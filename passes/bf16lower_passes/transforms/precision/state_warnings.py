"""Tell the user of narrow state that may stall, or that its format cannot hold."""

from __future__ import annotations

from bf16lower_passes.analysis.arithmetic import Arithmetic
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.rounding import format_of_cut, last_cuts
from bf16lower_passes.analysis.state import Carried, Piece, State
from bf16lower_passes.analysis.state.evidence import LARGEST_STEP
from bf16lower_passes.decisions import Reason
from bf16lower_passes.formats import FORMATS
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import ELEMENTWISE, REDUCTIONS, SUMS_OF_TWO, VIEWS, Role
from bf16lower_passes.ir.walks import downstream, is_light, origin, other_input, repeats, with_roles


def warn_of_nearest(program: Program, piece: Piece | Carried, why: str, remedy: str = "") -> None:
    formats = (FORMATS.get(piece.value.dtype), *map(format_of_cut, last_cuts(piece.value)))
    name = next(each.name for each in formats if each)
    text = f"{name} state is rounded to nearest, so small updates are lost: {why}"
    remedy = remedy or "keep this state in f32, or let its update be rounded stochastically"
    reason = Reason("nearest-state", text, remedy)
    program.record("warning", piece.value.producer, reason, path=piece.name)


def record_doubts(program: Program, state: State, is_named: bool) -> None:
    name = FORMATS[state.dtype].name
    for piece in state.near_misses:
        text = "it is not taken as state: nothing says that its result is the same thing, updated"
        remedy = "name it with state= if it is"
        reason = Reason("not-state", text, remedy)
        program.record("kept", piece.value.producer, reason, path=piece.name)
    for piece in state.widened:
        text = f"this {name} argument comes back as f32"
        remedy = f"cast its result to {name} to have it rounded stochastically, or pass it as f32"
        reason = Reason("state-widened", text, remedy)
        program.record("warning", piece.value.producer, reason, path=piece.name)
    if not is_named:
        _record_indirect_updates(program, state)
    _warn_of_variances(program, state)
    _warn_of_distances(program, state)


def _record_indirect_updates(program: Program, state: State) -> None:
    seen = {(p.entry, p.argument) for p in (*state.pieces, *state.near_misses, *state.widened)}
    held = (
        (e, n)
        for e in program.entries
        for n, v in enumerate(e.body.arguments)
        if v.dtype == state.dtype
    )
    if seen.issuperset(held):
        return
    settled = {piece.value for piece in state.pieces}
    indirect = State(program, state.dtype, None, through=ELEMENTWISE | REDUCTIONS, settled=settled)
    for piece in indirect.pieces:
        if (piece.entry, piece.argument) not in seen:
            text = "it is not taken as state: its update goes through more than arithmetic"
            remedy = "if it takes small steps, name it with state=, or keep it in f32"
            reason = Reason("indirect-update", text, remedy)
            program.record("kept", piece.value.producer, reason, path=piece.name)


def _warn_of_distances(program: Program, state: State) -> None:
    """As DoG's step size, or L-BFGS's curvature, which come from how far the weights have moved:
    rounding moves them too."""
    arithmetic = program.analysis(Arithmetic)
    given = {value for entry in program.entries for value in entry.body.arguments}

    def measures(node: Node, value: Value) -> bool:
        """A penalty's gradient is added to another before any norm is taken."""
        is_sum = node.name in SUMS_OF_TWO and value.size > 1
        is_mixed = is_sum and other_input(node, value) not in program.scalars.uniform
        is_inner = node.role is Role.CONTRACTION and node.output.size == 1
        return (
            is_inner
            or node.role in REDUCTIONS
            or (is_light(node) and not is_mixed and not repeats(node))
        )

    def is_divisor(value: Value) -> bool:
        return any(user.name == "divide" and user.inputs[1] is value for user in value.users)

    def moves_state(differences: list[Value]) -> bool:
        numbers = (value for value in downstream(differences, measures) if value.size == 1)
        scales = [v for v in numbers if v.producer.name == "sqrt" or is_divisor(v)]
        return not downstream(scales, lambda *_: True).isdisjoint(state.path)

    differences = []
    for node in program.with_role(Role.ARITHMETIC) if state.path else ():
        # One that is on its way to the weights is mostly their update, and no distance.
        if arithmetic.is_difference(node) and (
            node.output not in state.path or _is_projected(node)
        ):
            sides = {origin(term.core, (Role.CAST,)) for term in arithmetic.terms(node)}
            is_alike = all(side.shape == node.output.shape for side in sides)
            if len(sides) == 2 and sides <= given and is_alike and not sides.isdisjoint(state.path):
                differences.append(node.output)
    if moves_state(differences):
        name = FORMATS[state.dtype].name
        text = f"the step depends on a distance between {name} arrays, which rounding inflates"
        first = next(value for value in differences if moves_state([value]))
        program.record(
            "warning", first.producer, Reason("distance-of-state", text, "keep that state in f32")
        )


def _is_projected(difference: Node) -> bool:
    """Whether its inner product with some other array is taken."""
    users = (u for v in downstream([difference.output], with_roles(VIEWS)) for u in v.users)
    products = (user for user in users if user.role is Role.CONTRACTION and user.output.size == 1)
    return any(len({origin(value, VIEWS) for value in user.data}) == 2 for user in products)


def _warn_of_variances(program: Program, state: State) -> None:
    """As centred RMSProp's sqrt(nu − mu²): the two moments' rounding can outweigh it."""
    derived = downstream(state.path, with_roles(ELEMENTWISE))
    for root in program.in_order():
        if root.name not in ("sqrt", "rsqrt") or root.output not in derived:
            continue
        inner = root.inputs[0].producer
        for term in inner.inputs if inner.name in SUMS_OF_TWO else ():
            if term in program.scalars.uniform:
                inner = other_input(inner, term).producer
                break
        if program.analysis(Arithmetic).is_difference(inner) and derived.issuperset(inner.inputs):
            name = FORMATS[state.dtype].name
            text = f"this is the root of a difference of {name} state, which rounding can make "
            text += "negative"
            reason = Reason("root-of-difference", text, "keep that state in f32")
            program.record("warning", root, reason)


# Warn of a decay rate that was rounded to the state's format before the passes saw it.
#
# It stays as written: `a·old + b·new` may be an average, or a weight decay beside a learning rate.

_REMEDY = "if it is a decay rate, write it as a Python float or in f32, and use precision_lower"
# Rounding moves the complement of a rate that is so many spacings below 1 by about 5%.
_SAFE_SPACINGS = 5.12


def warn_of_rounded_rates(program: Program, state: State) -> None:
    known, format = program.scalars.known, FORMATS[state.dtype]
    name = format.name
    for value in state.path:
        product = value.producer
        for rate in product.inputs if product.name == "multiply" else ():
            a = known.get(rate, 0)
            if not 1 - LARGEST_STEP <= a <= 1 or other_input(product, rate) not in state.path:
                continue
            source = origin(rate, VIEWS)
            is_literal = source.producer.role is Role.CONSTANT and source.dtype == state.dtype
            if a == 1 and source.dtype == state.dtype:
                code = "decay-of-one"
                text = (
                    f"state is multiplied by exactly 1, perhaps a rate that was rounded to {name}"
                )
            elif is_literal and a > 1 - _SAFE_SPACINGS * format.spacing:
                code = "constant-rounded"
                text = (
                    f"state is multiplied by {a:.6g}, a constant that is rounded to {name} already"
                )
            else:
                continue
            path = state.pieces_and_bits(value)[0][0].name
            program.record("warning", product, Reason(code, text, _REMEDY), path=path)
