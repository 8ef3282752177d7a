"""--bf16-store-activations: hold large activations in bf16, and rebuild what follows from them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from bf16lower_passes.analysis.automatic_sharding import AutomaticSharding, automatic_sharding
from bf16lower_passes.analysis.exponentials import magnifies_errors
from bf16lower_passes.analysis.keep import Keep
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import STORED_STACK, Reason
from bf16lower_passes.declarations import StoreActivations
from bf16lower_passes.ir.nodes import Mark, Node, Place, Value, is_edge, with_dtype
from bf16lower_passes.ir.op_table import ELEMENTWISE, FLOAT_BYTES, MOVEMENT, VIEWS, Role
from bf16lower_passes.ir.walks import (
    carries_errors,
    downstream,
    origin,
    readers,
    repeats,
    upstream,
    walk,
)
from bf16lower_passes.rewrites.retype import can_retype, marked_cast, retype
from bf16lower_passes.targets import HARDWARE, Hardware
from bf16lower_passes.transforms.precision.activation_selection import (
    FEWEST_ELEMENTS,
    Selection,
    narrow_epilogue,
    select,
)


def run(program: Program, options: StoreActivations) -> None:
    hardware, contractions = HARDWARE[options.target], program.with_role(Role.CONTRACTION)
    narrowed = {node for node in contractions if node.has(Mark.NARROWED)}
    stored = [node.output for node in contractions if node.output.dtype == "bf16"]
    if any(map(is_edge, program.with_role(Role.CAST))):
        stored = []  # The passes have run before, and what they widened is not worth rebuilding.
    if narrowed:
        sharding = automatic_sharding(program)
        is_sharded = sharding is AutomaticSharding.STATED
        # XLA would add up the devices' parts of a bf16 result in bf16.
        is_unseen = sharding in (AutomaticSharding.HIDDEN, AutomaticSharding.GSPMD)
        if not is_unseen and (options.collectives or not is_sharded):
            chosen = select(program, narrowed, options)
            store_stacks(program, chosen.stacks)
            stored += store_results(program, chosen, narrowed, hardware)
            for node in narrowed.intersection(chosen.results) if is_sharded else ():
                program.mark(node, Mark.STORED)
    for node in narrowed:
        program.unmark(node, Mark.NARROWED)
    keep = Keep(program, options.keep)
    rematerialize_saved(program, stored, keep, operands_too=hardware.rematerializes_operands)
    if hardware.copies_in_reshape:
        widen_late(program, stored)


# Hold results and stacks in bf16. The arithmetic between them stays f32.

_STACKED = Reason(STORED_STACK, "these activations are stacked in bf16")


def store_results(
    program: Program, chosen: Selection, narrowed: set[Node], hardware: Hardware
) -> list[Value]:
    """Returns the bf16 values that now stand for the results of the `chosen` contractions."""
    stored = []
    for node, reason in chosen.results.items():
        if node in narrowed:
            program.set_dtype(node.output, "bf16")
        result = narrow_epilogue(program, node.output, chosen.epilogues.get(node, []))
        users, place = list(result.users), Place.after(result)
        half = program.convert(place, result, "bf16")
        if hardware.drops_cast_pairs and any(user.role is Role.ARITHMETIC for user in users):
            half = program.barrier(place, half)
        program.replace(result, marked_cast(program, place, half, "f32"), users)
        stored.append(half)
        program.record("rewritten", node, reason)
    if hardware.drops_cast_pairs:
        _sum_narrow_copies(program, downstream(stored, carries_errors), narrowed)
    return stored


def _sum_narrow_copies(program: Program, values: set[Value], narrowed: set[Node]) -> None:
    """A bias's gradient sums an operand. A GPU would store that in f32 too, for the sum."""
    for cast in list(program.with_role(Role.CAST)):
        (value,) = cast.inputs
        if value not in values or narrowed.isdisjoint(readers(cast)):
            continue
        others = [user for user in value.users if user is not cast]
        if others and all(u.role is Role.SUM and u.order > cast.order for u in others):
            place = Place.after(cast.output)
            wide = marked_cast(program, place, _lasting_copy(program, place, cast), "f32")
            program.replace(value, wide, others)
            program.erase_unused([cast.output])


def _lasting_copy(program: Program, place: Place, cast: Node) -> Value:
    """The result of `cast`, in a form that XLA cannot cancel against a widening cast."""
    source = cast.inputs[0].producer
    if source.role is not Role.SELECT:
        return program.barrier(place, cast.output)
    # A ReLU's gradient can choose in bf16. With no barrier, the same kernel then takes the sum.
    users = list(cast.output.users)
    choices = [program.convert(place, value, "bf16") for value in source.inputs[1:]]
    chosen = program.clone(place, source, [source.inputs[0], *choices], [cast.output.handle.type])
    program.replace(cast.output, chosen.output, users)
    return chosen.output


def store_stacks(program: Program, writes: Iterable[Node]) -> None:
    """The activations that one loop stacks for another, as a scan does for its gradient."""
    stacks: set[Node] = set()
    for node in writes:
        stacks |= _whole_stack(node.output)
        if node in stacks:
            program.record("rewritten", node, _STACKED, id=program.ids.get(node, ""))
    retype(
        program,
        stacks,
        "f32",
        "bf16",
        enter=lambda place, value: marked_cast(program, place, value, "bf16"),
        leave=lambda place, value: marked_cast(program, place, value, "f32"),
    )


def _whole_stack(stack: Value) -> set[Node]:
    """The ops that make, fill, carry and read a stack that starts out blank, or else none."""

    def holds_it(node: Node, value: Value) -> bool:
        return node.role in MOVEMENT and value.shape == stack.shape

    before = upstream([stack], holds_it)
    nodes = {value.producer for value in downstream(before, holds_it)}
    return nodes if all(node.role is Role.BUFFER or can_retype(node) for node in nodes) else set()


# Slice and reshape a stored result in bf16, and widen only what comes of that.

_VIEWS = ("slice", "reshape", "transpose")


def widen_late(program: Program, stored: Iterable[Value]) -> None:
    pending: list[Node] = [user for value in stored for user in value.users if is_edge(user)]
    while pending:
        cast = pending.pop()
        for view in [user for user in cast.output.users if user.name in _VIEWS]:
            place = Place.before(view)
            narrow = program.clone(place, view, cast.inputs, [with_dtype(view.output, "bf16")])
            wide = marked_cast(program, place, narrow.output, "f32")
            program.replace_op(view, wide)
            pending.append(wide.producer)
        program.erase_unused([cast.output])


# Save only a matmul's 16-bit result for the backward pass, and rebuild what follows from it.

LONG_LIFE = 3  # A value is saved if this many contractions run between it and a use.


def rematerialize_saved(
    program: Program, stored: Iterable[Value], keep: Keep, operands_too: bool
) -> None:
    """`operands_too` also rebuilds what a later contraction reads, at the cost of one more pass."""
    # For each value that elementwise ops compute from one stored value and small ones: which.
    roots = {value: value for value in stored if value.size >= FEWEST_ELEMENTS}
    clock: dict[Node, int] = {}
    late: dict[Value, list[tuple[Node, Value]]] = defaultdict(list)
    now = 0
    for node in program.in_order() if roots else ():
        now += node.role is Role.CONTRACTION
        clock[node] = now
        sources = {roots[value] for value in node.inputs if value in roots}
        old = {root for root in sources if now - clock[root.producer] >= LONG_LIFE}
        is_reader = operands_too and node.role is Role.CONTRACTION
        if not sources or not (is_reader or _is_cheap(program, node)) or keep.covers(node):
            continue
        for value in dict.fromkeys(node.inputs):
            is_late = roots.get(value) in old and value.block is node.block
            if is_late and not _only_casts_back(node, value, roots[value]):
                late[roots[value]].append((node, value))
        if (
            len(sources) == 1
            and not (old or is_reader)
            and all(v in roots or _is_small(v) for v in node.inputs)
        ):
            (root,) = sources
            if root.block is node.block:
                roots[node.output] = root
    for root, uses in late.items():
        saved = {origin(value) for _, value in uses}
        if sum(FLOAT_BYTES.get(value.dtype, 1) for value in saved) > FLOAT_BYTES[root.dtype]:
            _rebuild(program, root, uses, roots)


def _is_cheap(program: Program, node: Node) -> bool:
    if node.role is Role.LAYOUT:
        return node.name != "custom_call" and not repeats(node)
    is_pointwise = node.role in ELEMENTWISE or node.role is Role.COMPARE
    return is_pointwise and not magnifies_errors(program, node)


def _only_casts_back(node: Node, value: Value, root: Value) -> bool:
    """Whether `root` was widened only to be narrowed again, as on its way into a loop's stack.

    XLA drops such casts, and a barrier would keep it from pipelining a sum of `root`.
    """
    while node.role is Role.LAYOUT and len(node.output.users) == 1:
        (node,) = node.output.users
    views = (Role.LAYOUT, Role.CAST)
    is_narrowed = node.role is Role.CAST and node.output.dtype == root.dtype
    return is_narrowed and origin(value, views) is origin(root, views)


def _is_small(value: Value) -> bool:
    return 16 * origin(value, VIEWS).size <= value.size or not value.shape


def _rebuild(
    program: Program, root: Value, uses: list[tuple[Node, Value]], roots: dict[Value, Value]
) -> None:
    text = "only its result is saved for the backward pass, and the rest is rebuilt from that"
    program.record("rewritten", origin(root).producer, Reason("rematerialized", text))

    def sources(value: Value) -> list[Value]:
        return [] if value is root else [each for each in value.producer.inputs if each in roots]

    needed = set(walk((value for _, value in uses), sources))
    place = Place.before(uses[0][0])
    copies = {root: program.barrier(place, root)}  # Or XLA would merge the two computations.
    for value in sorted(needed - {root}, key=lambda value: value.producer.order):
        inputs = [copies.get(each, each) for each in value.producer.inputs]
        copies[value] = program.clone(place, value.producer, inputs, [value.handle.type]).output
    for user, value in uses:
        program.replace(value, copies[value], [user])
    program.erase_unused(needed)
