"""Change a module and its index together."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from jaxlib.mlir import ir

from bf16lower_passes.ir.graph import Graph, identity
from bf16lower_passes.ir.inlining import nested_ops
from bf16lower_passes.ir.nodes import Block, Mark, Node, Place, Value, size_of, tensor, with_dtype
from bf16lower_passes.ir.op_table import FLOAT_BYTES, RETYPABLE, Role
from bf16lower_passes.ir.walks import walk

Attribute: TypeAlias = ir.Attribute | bool | int | Sequence[int]
_REMOVABLE = (RETYPABLE | {Role.CONSTANT, Role.IOTA, Role.CONTRACTION}) - {Role.LINK}


class Editor(Graph):
    """The only way in which a pass changes a module. Each method keeps the index current."""

    def __init__(self, module: ir.Module) -> None:
        super().__init__(module)
        self._symbols: ir.SymbolTable | None = None
        self._retyped: dict[tuple[ir.Type, str], ir.Type] = {}

    def create(
        self,
        place: Place,
        name: str,
        inputs: Sequence[Value],
        types: Sequence[ir.Type],
        attributes: Mapping[str, Attribute] | None = None,
        regions: Sequence[Callable[[ir.Region], object]] = (),
    ) -> Node:
        """Insert a new op. Each of `regions` fills one of its regions, before it is indexed."""
        given = {key: _as_attribute(value) for key, value in (attributes or {}).items()}
        op = ir.Operation.create(
            name if "." in name else f"stablehlo.{name}",
            results=list(types),
            operands=[value.handle for value in inputs],
            attributes={**(place.metadata if inputs else {}), **given},
            regions=len(regions),
            loc=place.location,
            ip=place.point,
        )
        for number, fill in enumerate(regions):
            fill(op.regions[number])
        return self._adopt(op, place, list(inputs))

    def splice(self, place: Place, function: ir.Operation, inputs: Sequence[Value]) -> list[Value]:
        """Insert a copy of the body of `function`, applied to `inputs`, and return its results."""
        copy = function.clone(ir.InsertionPoint(function)).operation
        body = copy.regions[0].blocks[0]
        # As a list, so that a wrong count fails before the copy reads any of our values.
        for argument, value in list(zip(body.arguments, inputs, strict=True)):
            argument.replace_all_uses_with(value.handle)
        for op in nested_ops(copy):
            op.location = place.location
        *ops, terminator = body.operations
        for op in ops:
            for name, attribute in place.metadata.items() if len(op.operands) else ():
                op.attributes[name] = attribute
            place.point.insert(op.operation.detach_from_parent())
            self._adopt(op.operation, place)
        results = [self.values[returned] for returned in terminator.operands]
        copy.erase()
        return results

    def add_private_function(self, function: ir.Operation, name: str) -> ir.Attribute:
        """Add a copy of `function` under `name` or one like it, and return its symbol.

        Its body is not indexed, so a call to it is opaque.
        """
        if self._symbols is None:
            self._symbols = ir.SymbolTable(self.module.operation)
        copy = function.clone(False).operation
        copy.attributes["sym_name"] = ir.StringAttr.get(name)
        copy.attributes["sym_visibility"] = ir.StringAttr.get("private")
        for described in ("arg_attrs", "res_attrs"):
            if described in copy.attributes:
                del copy.attributes[described]
        self.module.body.append(copy)
        self.version += 1
        return ir.FlatSymbolRefAttr.get(self._symbols.insert(copy).value)

    def clone(
        self, place: Place, node: Node, inputs: Sequence[Value], types: Sequence[ir.Type]
    ) -> Node:
        op = node.op.clone(place.point).operation
        for index, value in enumerate(inputs):
            op.operands[index] = value.handle
        for result, type_ in zip(op.results, types, strict=True):
            result.set_type(type_)
        return self._adopt(op, place)

    def set_input(self, node: Node, index: int, value: Value) -> None:
        holder, operand = node.wire(index)
        holder.op.operands[operand] = value.handle
        node.inputs[index].users.remove(node)
        node.inputs[index] = value
        value.users.append(node)
        self.version += 1

    def replace(self, old: Value, new: Value, users: Iterable[Node] | None = None) -> None:
        """Make `users`, by default all, read `new` in place of `old`."""
        chosen = dict.fromkeys(old.users if users is None else users)
        for user in chosen:
            index = -1
            for _ in range(user.inputs.count(old)):  # A return may have thousands of inputs.
                index = user.inputs.index(old, index + 1)
                holder, operand = user.wire(index)
                holder.op.operands[operand] = new.handle
                user.inputs[index] = new
                new.users.append(user)
        old.users = [user for user in old.users if user not in chosen]
        self.version += 1

    def replace_op(self, node: Node, *values: Value) -> None:
        """Erase an op, and give its users `values` in place of its results."""
        for old, new in zip(node.outputs, values, strict=True):
            self.replace(old, new)
        self.erase(node)

    def interpose(self, value: Value, build: Callable[[Place], Value]) -> Value:
        """Give the present users of `value` what `build` makes, just after it, in its place."""
        users = list(value.users)
        if (new := build(Place.after(value))) is not value:
            self.replace(value, new, users)
        return new

    def set_dtype(self, value: Value, dtype: str) -> None:
        value.handle.set_type(self._with_dtype(value, dtype))
        value.dtype, value.is_float = dtype, dtype in FLOAT_BYTES
        self.version += 1

    def set_shape(self, value: Value, shape: tuple[int, ...]) -> None:
        value.handle.set_type(tensor(shape, value.dtype))
        value.shape, value.size = shape, size_of(shape)
        self.version += 1

    def set_attribute(self, node: Node, name: str, attribute: Attribute) -> None:
        node.op.attributes[name] = _as_attribute(attribute)
        node.parsed = None
        self.version += 1

    def remove_attribute(self, node: Node, name: str) -> None:
        if name in node.op.attributes:
            del node.op.attributes[name]
            node.parsed = None
            self.version += 1

    def mark(self, node: Node, mark: Mark) -> None:
        self.set_attribute(node, mark, True)

    def unmark(self, node: Node, mark: Mark) -> None:
        self.remove_attribute(node, mark)

    def move_before(self, node: Node, other: Node) -> None:
        """Move an op within its block."""
        node.op.move_before(other.op)
        self._unchain(node)
        self._chain(node, other)

    def erase(self, node: Node) -> None:
        """Erase an op whose results are unused."""
        self._forget(node)
        node.op.erase()
        self._unchain(node)

    def erase_unused(self, values: Iterable[Value]) -> None:
        """Erase the pure ops behind `values` that nothing reads any more."""

        def release(node: Node) -> list[Node]:
            if node.role not in _REMOVABLE or not node.outputs:
                return []
            producers = [value.producer for value in node.inputs]
            self.erase(node)
            return list(filter(_is_unused, producers))

        walk(filter(_is_unused, (value.producer for value in values)), release)

    def add_argument(self, function: Block, type_: ir.Type, name: str) -> Value:
        op = function.handle.owner.operation
        handle = function.handle.add_argument(type_, ir.Location.name(name))
        if "arg_attrs" in op.attributes:
            op.attributes["arg_attrs"] = ir.ArrayAttr.get(
                [*op.attributes["arg_attrs"], ir.DictAttr.get({})]
            )
        value = self.index_argument(handle, function, op)
        self.update_signature(function)
        return value

    def set_results(self, function: Block, values: Sequence[Value]) -> None:
        """Make a function return `values`."""
        old = function.terminator
        new = self.create(Place.before(old), "func.return", values, [])
        self._forget(old)
        old.op.erase()
        new.next, function.terminator = None, new
        self._reordered()
        self.update_signature(function)

    def update_signature(self, function: Block) -> None:
        signature = ir.FunctionType.get(
            [value.handle.type for value in function.arguments],
            [value.handle.type for value in function.terminator.inputs],
        )
        function.handle.owner.attributes["function_type"] = ir.TypeAttr.get(signature)
        self.version += 1

    def pass_into(self, node: Node, value: Value, inner_type: ir.Type) -> Value:
        """Give a loop, or an op with an isolated region, one more operand. A loop yields it
        unchanged. Returns it as the body sees it."""
        is_loop = node.name == "while"
        index = len(node.op.operands)
        self._rebuild(node, value, [inner_type] if is_loop else [])
        inside = [
            self.index_argument(
                block.handle.add_argument(inner_type, node.op.location), block, node.op
            )
            for block in node.regions
        ]
        if is_loop:
            terminator = node.regions[1].terminator
            self._rebuild(terminator, inside[1], [])
            result = self.index_value(node.op.results[index], node, node.block)
            node.outputs = []
            self.link(node, [(node, index), (terminator, index)], [*inside, result])
        else:
            self.link(node, [(node, index)], inside)
        return inside[-1]

    def _with_dtype(self, value: Value, dtype: str) -> ir.Type:
        key = value.handle.type, dtype
        if (type_ := self._retyped.get(key)) is None:
            type_ = self._retyped[key] = with_dtype(value, dtype)
        return type_

    def _adopt(self, op: ir.Operation, place: Place, inputs: list[Value] | None = None) -> Node:
        """Index an op that was just inserted at `place`."""
        node = self.index_op(op.operation, place.block, inputs)
        self._chain(node, self.nodes[identity(place.point.ref_operation.operation)])
        return node

    def _chain(self, node: Node, following: Node) -> None:
        node.previous, node.next = following.previous, following
        if following.previous is not None:
            following.previous.next = node
        following.previous = node
        if node.block.is_ranked:  # Ops are mostly inserted in order, so leave room after this one.
            low = node.previous.rank if node.previous else 0
            node.rank = low + (following.rank - low) // 16
            node.block.is_ranked = node.rank > low
        self._reordered()

    def _unchain(self, node: Node) -> None:
        assert node.next is not None, "a terminator stays where it is"
        node.next.previous = node.previous
        if node.previous is not None:
            node.previous.next = node.next
        self._reordered()

    def _reordered(self) -> None:
        self._ordered = None
        self.version += 1

    def _rebuild(self, node: Node, operand: Value, extra_results: list[ir.Type]) -> None:
        """MLIR's Python API cannot add an operand, so move everything to a new op."""
        old = node.op
        new = ir.Operation.create(
            old.name,
            results=[result.type for result in old.results] + extra_results,
            operands=[*old.operands, operand.handle],
            attributes={name: old.attributes[name] for name in old.attributes},
            regions=len(node.regions),
            loc=old.location,
            ip=ir.InsertionPoint(old),
        ).operation
        for block, region in zip(node.regions, new.regions, strict=True):
            block.handle.append_to(region)
            block.handle = region.blocks[0]
        for before, after in zip(old.results, new.results, strict=False):
            before.replace_all_uses_with(after)
            value = self.values[after] = self.values.pop(before)
            value.handle = after
        for block in node.regions:  # A handle keeps its old owner alive, so renew them.
            for value, handle in zip(block.arguments, block.handle.arguments, strict=True):
                del self.values[value.handle]
                value.handle = handle
                self.values[handle] = value
        del self.nodes[identity(old)]
        self.nodes[identity(new)] = node
        for holder in (node, *node.links):
            holder.op = new
        old.erase()
        self._reordered()

    def _forget(self, node: Node) -> None:
        for block in node.regions:
            for nested in reversed(self.ops_of(block)):
                self._forget(nested)
            for argument in block.arguments:
                del self.values[argument.handle]
        for result in node.op.results:
            del self.values[result]
        del self.nodes[identity(node.op)]
        for each in (node, *node.links):
            for value in each.inputs:
                value.users.remove(each)
            each.inputs, each.outputs = [], []


def _is_unused(node: Node) -> bool:
    return not any(value.users for value in node.outputs)


def _as_attribute(value: Attribute) -> ir.Attribute:
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    return ir.DenseI64ArrayAttr.get(list(value)) if isinstance(value, list | tuple) else value
