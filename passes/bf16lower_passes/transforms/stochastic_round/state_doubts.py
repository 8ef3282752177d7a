"""Tell the user of narrow state that may stall, or that its format cannot hold."""

from bf16lower_passes.analysis.arithmetic import Arithmetic
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.state import Carried, Piece, State
from bf16lower_passes.analysis.state.cuts import format_of_cut, last_cuts
from bf16lower_passes.decisions import Reason
from bf16lower_passes.formats import FORMATS
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import ELEMENTWISE, REDUCTIONS, SUMS_OF_TWO, Role
from bf16lower_passes.ir.walks import downstream, is_light, other_input, with_roles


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
    """As DoG's step size, which is how far the weights have moved: rounding moves them too."""
    arithmetic = program.analysis(Arithmetic)
    held = {v for entry in program.entries for v in entry.body.arguments if v.dtype == state.dtype}

    def stays_a_norm(node: Node, _: Value) -> bool:
        return is_light(node) or node.role in REDUCTIONS

    for node in program.with_role(Role.ARITHMETIC) if state.path else ():
        if not arithmetic.is_difference(node) or node.output in state.path:
            continue
        sides = {term.core for term in arithmetic.terms(node)}
        if len(sides) == 2 and sides <= held and not sides.isdisjoint(state.path):
            norms = downstream([node.output], stays_a_norm)
            roots = [v for v in norms if v.producer.name == "sqrt" and v.size == 1]
            if not downstream(roots, stays_a_norm).isdisjoint(state.path):
                name = FORMATS[state.dtype].name
                text = (
                    f"the step depends on a distance between {name} arrays, which rounding inflates"
                )
                reason = Reason("distance-of-state", text, "keep that state in f32")
                program.record("warning", node, reason)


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
