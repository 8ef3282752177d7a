"""The def-use index that all passes share."""

import ctypes
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from jaxlib.mlir import ir

from bf16lower_passes.ir import op_table
from bf16lower_passes.ir.inlining import visibility_of
from bf16lower_passes.ir.nodes import Block, Mark, Node, Value, size_of
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.semantics import splat_value

_LINKED = op_table.ISOLATED | {"while", "optimization_barrier", "func.call"}
_RANK_BITS = 256  # The room between two ops, for those that are inserted later.
_Described = tuple[tuple[int, ...], str, int, bool]  # The fields that a `Value` has from its type.

_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)


def identity(op: ir.Operation) -> Hashable:
    """A key for an op. Its own hash is of its contents, and so changes when it is edited."""
    results = op.results
    if len(results):
        return results[0]
    capsule = op._CAPIPtr
    return _capsule_address(capsule, _capsule_name(capsule))


class Graph:
    """A def-use index. It is built once for a module, and `Editor` keeps it current."""

    def __init__(self, module: ir.Module) -> None:
        self.module = module
        self.version = 0  # Counts edits.
        self.values: dict[ir.Value, Value] = {}
        self.nodes: dict[Hashable, Node] = {}  # By `identity`.
        self.functions: dict[str, Block] = {}
        self._types: dict[ir.Type, _Described] = {}
        self._ordered: list[Node] | None = None  # None once an op is added, moved or erased.
        self._by_role: defaultdict[Role, list[Node]] = defaultdict(list)
        for op in module.body.operations:
            if op.operation.name == "func.func" and len(op.regions[0].blocks) == 1:
                body = self._index_block(op.regions[0].blocks[0], None, op.operation)
                self.functions[op.attributes["sym_name"].value] = body
        self._link_calls()

    def in_order(self) -> list[Node]:
        """Every node, each after its inputs' producers, loops' yields aside."""
        if self._ordered is None:
            self._ordered, self._by_role = [], defaultdict(list)
            for body in self.functions.values():
                self._list_block(body, self._ordered)
            for order, node in enumerate(self._ordered):
                node.order = order
                self._by_role[node.role].append(node)
        return self._ordered

    def with_role(self, *roles: Role) -> list[Node]:
        """The nodes that have one of `roles`, in order."""
        self.in_order()
        found: list[Node] = []
        for role in roles:
            found += self._by_role[role]
        return sorted(found, key=operator.attrgetter("order")) if len(roles) > 1 else found

    def ops_of(self, block: Block) -> list[Node]:
        """The ops that are directly in `block`, in order."""
        ops: list[Node] = []
        node: Node | None = block.terminator
        while node is not None:
            ops.append(node)
            node = node.previous
        return ops[::-1]

    def rank(self, node: Node) -> int:
        """A key that sorts the ops of one block. Most edits keep it, unlike `order`."""
        if not node.block.is_ranked:
            for number, each in enumerate(self.ops_of(node.block)):
                each.rank = (number + 1) << _RANK_BITS
            node.block.is_ranked = True
        return (self.nodes[identity(node.op)] if node.role is Role.LINK else node).rank

    def ops_reading(self, node: Node) -> Iterator[Node]:
        """The ops of `node`'s own block that read it, in their regions or directly."""
        for result in node.op.results:
            for use in result.uses:
                reader = self.nodes[identity(use.owner.operation)]
                while reader.block is not node.block and reader.block.owner is not None:
                    reader = reader.block.owner
                yield reader

    def describe(self, type_: ir.Type) -> tuple[tuple[int, ...], str]:
        return self._fields_for(type_)[:2]

    def _fields_for(self, type_: ir.Type) -> _Described:
        described = self._types.get(type_)
        if described is None:
            ranked = isinstance(type_, ir.RankedTensorType)
            shape, dtype = (tuple(type_.shape), str(type_.element_type)) if ranked else ((), "")
            is_float = dtype in op_table.FLOAT_BYTES
            described = self._types[type_] = shape, dtype, size_of(shape), is_float
        return described

    def index_value(self, handle: ir.Value, producer: Node, block: Block) -> Value:
        shape, dtype, size, is_float = self._fields_for(handle.type)
        value = Value(handle, shape, dtype, size, is_float, producer, block, [])
        self.values[handle] = value
        producer.outputs.append(value)
        producer.output = producer.outputs[0]
        return value

    def index_argument(self, handle: ir.Value, block: Block, op: ir.Operation) -> Value:
        value = self.index_value(handle, Node("argument", Role.ARGUMENT, op, block), block)
        block.arguments.append(value)
        return value

    def index_op(self, op: ir.Operation, block: Block, inputs: list[Value] | None = None) -> Node:
        """`inputs` are its operands, if the caller knows them."""
        name = op.name.removeprefix("stablehlo.")
        if inputs is None:
            inputs = list(map(self.values.__getitem__, op.operands))
        node = Node(name, op_table.ROLES.get(name, Role.OTHER), op, block, inputs, [])
        for value in inputs:
            value.users.append(node)
        # An op with a role in the table has one result, unless it is a collective.
        has_one = node.role is not Role.OTHER and node.role is not Role.COLLECTIVE_MOVE
        for result in (op.result,) if has_one else op.results:
            self.index_value(result, node, block)
        self.nodes[node.outputs[0].handle if node.outputs else identity(op)] = node
        if block.owner is not None and block.owner.name == "async_start":
            node.role = Role.OTHER  # That region may hold this one op, and nothing else.
        elif name == "power" and _is_two(node.inputs[1]):
            node.role = Role.ARITHMETIC  # As the other spellings of a square are.
        elif node.role is Role.OTHER:
            for region in op.regions:
                if len(region.blocks) == 1 and len(region.blocks[0].operations):
                    node.regions += (self._index_block(region.blocks[0], node, op),)
            node.role = self._special_role(node)
            if name in _LINKED or name in op_table.BRANCHES:
                self._link_through(node)
        return node

    def link(
        self, owner: Node, wires: Sequence[tuple[Node, int]], outputs: Sequence[Value]
    ) -> Node:
        """Make the operands `wires` the inputs of a new link, which produces `outputs`."""
        link = Node(owner.name, Role.LINK, owner.op, owner.block, [], list(outputs), list(wires))
        for holder, index in wires:
            value = self.values[holder.op.operands[index]]
            if holder in value.users:
                value.users.remove(holder)
            value.users.append(link)
            link.inputs.append(value)
        for value in outputs:
            value.producer, link.output = link, outputs[0]
        owner.links.append(link)
        return link

    def _index_block(self, handle: ir.Block, owner: Node | None, op: ir.Operation) -> Block:
        block = Block(handle, owner)
        for argument in handle.arguments:
            self.index_argument(argument, block, op)
        previous = None
        for nested in handle.operations:
            node = block.terminator = self.index_op(nested.operation, block)
            if previous is not None:
                node.previous, previous.next = previous, node
            previous = node
        return block

    def _special_role(self, node: Node) -> Role:
        if node.name == "custom_call":
            target = node.attribute("call_target_name").value
            roles = op_table.CUSTOM_CALL_ROLES.items()
            return next((role for pattern, role in roles if pattern.fullmatch(target)), Role.OTHER)
        if node.name == "reduce_precision" and node.has(Mark.SOLVER):
            return Role.FACTORIZATION
        by_combiner = op_table.ROLES_BY_COMBINER.get(node.name)
        if by_combiner is None:
            return Role.OTHER
        return by_combiner.get(combiner(node), by_combiner.get(None, Role.OTHER))

    def _link_through(self, node: Node) -> None:
        if node.name == "func.call":
            return  # Linked once every function is indexed.
        if node.name == "while":
            condition, body = node.regions
            for i, result in enumerate(node.outputs):
                carried = [condition.arguments[i], body.arguments[i], result]
                self.link(node, [(node, i), (body.terminator, i)], carried)
            returning: Sequence[Block] = [body]
        elif node.name == "optimization_barrier":
            for i, result in enumerate(node.outputs):
                self.link(node, [(node, i)], [result])
            returning = []
        else:
            returning = node.regions
            if node.name in op_table.ISOLATED:
                for i, argument in enumerate(returning[0].arguments):
                    self.link(node, [(node, i)], [argument])
            for i, result in enumerate(node.outputs):
                self.link(node, [(block.terminator, i) for block in returning], [result])
        for block in returning:
            block.terminator.inputs = []
        node.inputs = node.inputs[:1] if node.name in op_table.BRANCHES else []
        node.outputs = []

    def _link_calls(self) -> None:
        """Link the few calls that cannot be inlined, all of a callee's call sites together."""
        sites: dict[str, list[Node]] = {}
        for node in self.nodes.values():
            if node.name == "func.call":
                sites.setdefault(node.attribute("callee").value, []).append(node)
        for name, calls in sites.items():
            body = self.functions.get(name)
            if body is None or visibility_of(body.handle.owner) != "private":
                continue
            for i, argument in enumerate(body.arguments):
                self.link(calls[0], [(call, i) for call in calls], [argument])
            for i in range(len(body.terminator.inputs)):
                self.link(calls[0], [(body.terminator, i)], [call.outputs[i] for call in calls])
            body.terminator.inputs = []
            for call in calls:
                call.inputs, call.outputs = [], []

    def _list_block(self, block: Block, nodes: list[Node]) -> None:
        for node in self.ops_of(block):
            if node.links or node.regions:
                nodes += (link for link in node.links if link.wire(0)[0] is node)
                for region in node.regions:
                    self._list_block(region, nodes)
                nodes += (link for link in node.links if link.wire(0)[0] is not node)
            nodes.append(node)


def _is_two(value: Value) -> bool:
    while value.producer.role in op_table.VIEWS:
        value = value.producer.inputs[0]
    return value.producer.role is Role.CONSTANT and splat_value(value.producer) == 2


def combiner(node: Node) -> str | None:
    """The one op with which a reduction or scatter combines two elements, or "set"."""
    body = node.regions[0]
    if len(body.arguments) != 2:
        return None
    (returned,) = body.terminator.inputs
    while returned.producer.name == "sdy.sharding_constraint":  # As under explicit mesh axes.
        returned = returned.producer.inputs[0]
    if returned is body.arguments[1]:
        return "set"
    inputs = returned.producer.inputs
    is_direct = inputs == body.arguments or (
        inputs[::-1] == body.arguments and returned.producer.name != "subtract"
    )
    return returned.producer.name if is_direct else None
