"""Hold large activations and gradients in bf16. The arithmetic between them stays f32."""

from collections.abc import Collection

from bf16lower_passes.analysis.program import Keep, Program
from bf16lower_passes.analysis.state import State
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.nodes import Node, Place, Value
from bf16lower_passes.ir.op_table import ELEMENTWISE, MOVEMENT, POOLING, STEPWISE, TOLERANT, Role
from bf16lower_passes.ir.replica_groups import device_counts
from bf16lower_passes.ir.walks import downstream, origin, readers, repeats, upstream
from bf16lower_passes.rewrites.retype import can_retype, marked_cast, retype
from bf16lower_passes.sensitivity.fragility import magnifies_errors
from bf16lower_passes.targets import Target

FEWEST_ELEMENTS = 2**16  # Anything smaller stays in a cache, whatever its type.


class Activations:
    """Finds the f32 values that go on, through tolerant ops, only to be rounded as operands of
    `narrowed`, or to be a step that state takes."""

    def __init__(
        self,
        program: Program,
        narrowed: Collection[Node],
        exact: Collection[Node],
        keep: Keep,
        target: Target,
    ) -> None:
        self._program, self._narrowed, self._exact, self._keep = program, narrowed, exact, keep
        self._is_gpu = target == "gpu"
        # One TPU never stores a gradient, and a CPU holds too few at a time to gain.
        has_gradients = self._is_gpu or (target == "tpu" and device_counts(program.module)[1] > 1)
        self._state = State(program, "f32", None).path if has_gradients else {}
        self._computed = downstream([node.output for node in narrowed], _carries)
        nodes = program.in_order()
        self._magnifying = {node for node in nodes if magnifies_errors(program, node)}
        self._probabilities = downstream([node.output for node in self._magnifying], _carries)
        needy = [value for node in nodes if self._needs_bits(node) for value in node.data]
        fragile = upstream(needy, lambda n, v: _is_light(n) and not self._is_step(n, v))
        ends = [value for node in narrowed for value in node.data]
        ends += [
            v for new in self._state for v in new.producer.data if self._is_step(new.producer, v)
        ]
        # Without a backward pass nothing is saved, and the added error would buy little.
        self._tolerant = upstream(ends, _carries) - fragile if _has_backward(narrowed) else set()

    def round_results(self) -> list[Value]:
        """Returns the bf16 values that now stand for contractions' results."""
        program, is_gpu, stored = self._program, self._is_gpu, []
        scores = upstream([v for node in self._magnifying for v in node.data], _carries)
        for node in program.with_role(Role.CONTRACTION) if is_gpu else self._narrowed:
            result, is_narrowed = node.output, node in self._narrowed
            is_worth = result in self._tolerant and result.size >= FEWEST_ELEMENTS
            # Given an f32 result, cuDNN would run the whole convolution in f32.
            is_due = is_gpu and is_narrowed and contraction.is_convolution(node)
            if result.dtype != "f32" or node in self._exact or self._keep.covers(node):
                continue
            if is_worth or (is_due and result not in scores):
                users, place = list(result.users), Place.after(result)
                if is_narrowed:
                    program.set_dtype(result, "bf16")
                    program.rounded_results.add(node)
                half = program.convert(place, result, "bf16")
                if is_gpu and any(user.role is Role.ARITHMETIC for user in users):
                    half = program.barrier(place, half)  # Or its compiler would store the f32.
                program.replace(result, marked_cast(program, place, half, "f32"), users)
                stored.append(half)
                why = "it is not fragile" if is_worth else "cuDNN would run in f32 otherwise"
                program.record("rewritten", node, f"its result is stored in bf16: {why}")
        if is_gpu:
            self._sum_narrow_copies(downstream(stored, _carries))
        return stored

    def _sum_narrow_copies(self, values: set[Value]) -> None:
        """A bias's gradient sums an operand. A GPU would store that in f32 too, for the sum."""
        program = self._program
        for cast in program.with_role(Role.CAST):
            (value,) = cast.inputs
            if value not in values or not any(user in self._narrowed for user in readers(cast)):
                continue
            others = [user for user in value.users if user is not cast]
            if others and all(u.role is Role.SUM and u.order > cast.order for u in others):
                place = Place.after(cast.output)
                wide = marked_cast(program, place, program.barrier(place, cast.output), "f32")
                program.replace(value, wide, others)

    def narrow_stacks(self) -> None:
        """The activations that one loop stacks for another, as a scan does for its gradient."""
        program = self._program
        stacks: set[Node] = set()
        for node in program.with_role(Role.ASSEMBLE):
            if node.name == "dynamic_update_slice" and node.inputs[0].producer.is_carry:
                saved = node.inputs[1]
                is_large = saved.dtype == "f32" and saved.size >= FEWEST_ELEMENTS
                if is_large and saved in self._computed and node.output in self._tolerant:
                    stacks |= _whole_stack(node.output)
                    if node in stacks:
                        program.record("rewritten", node, "these activations are stacked in bf16")
        retype(
            program,
            stacks,
            "f32",
            "bf16",
            enter=lambda place, value: marked_cast(program, place, value, "bf16"),
            leave=lambda place, value: marked_cast(program, place, value, "f32"),
        )

    def _is_step(self, node: Node, value: Value) -> bool:
        is_term = node.name in ("add", "subtract") and value not in self._state
        return is_term and node.output in self._state

    def _may_cancel(self, node: Node) -> bool:
        """As a prediction minus its target does. Two products have such errors already."""
        if node.name != "subtract" or node.output in self._state:
            return False
        is_shift = any(repeats(value.producer) for value in node.inputs)
        return not is_shift and not self._computed.issuperset(node.inputs)

    def _needs_bits(self, node: Node) -> bool:
        if node.role is Role.CONTRACTION:
            return node in self._exact or node.output.dtype == "f64"
        if node.role is Role.CAST:
            return node.output.dtype not in ("bf16", "f32")
        if node in self._magnifying or node.name in STEPWISE:
            return True
        if node.role not in TOLERANT:
            return node.name not in POOLING
        if self._may_cancel(node):
            return True
        # The gradient of a softmax cancels too.
        is_softmax = node.role is Role.ARITHMETIC and not self._probabilities.isdisjoint(
            node.inputs
        )
        return is_softmax or bool(self._keep.reason(node))


def _has_backward(contractions: Collection[Node]) -> bool:
    """A backward pass contracts one array in two ways: for the weights and for the inputs."""
    first: dict[Value, tuple[Node, object]] = {}
    for node in contractions:
        for side, operand in enumerate(node.inputs[:2]):
            is_dot = node.name in ("dot", "dot_general")
            way = contraction.dot_axes(node).contracted[side] if is_dot else side
            earlier, its_way = first.setdefault(origin(operand), (node, way))
            if earlier is not node and its_way != way:
                return True
    return False


def _carries(node: Node, _: Value) -> bool:
    """Whether each element's error passes through `node` on its own."""
    return _is_light(node) and not repeats(node)


def _is_light(node: Node) -> bool:
    return node.role in ELEMENTWISE or node.role in MOVEMENT or node.name in POOLING


def _whole_stack(stack: Value) -> set[Node]:
    """The ops that make, fill, carry and read a stack that starts out blank, or else none."""

    def holds_it(node: Node, value: Value) -> bool:
        return node.role in MOVEMENT and value.shape == stack.shape

    before = upstream([stack], holds_it)
    nodes = {value.producer for value in downstream(before, holds_it)}
    return nodes if all(node.role is Role.BUFFER or can_retype(node) for node in nodes) else set()
