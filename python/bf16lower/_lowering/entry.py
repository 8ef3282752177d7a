"""Show a lowered function to the passes as they expect it, and give it back as JAX expects it.

The passes want its arguments and results named, and the rounding key as its last argument.
"""

from collections.abc import Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from bf16lower._lowering.tags import Tag, read_tag
from bf16lower_passes.formats import FORMATS
from bf16lower_passes.ir.inlining import copy_module
from bf16lower_passes.ir.walks import walk

_LISTS = ("arg_attrs", "res_attrs")
_ALIAS = "tf.aliasing_output"


def main_of(module: ir.Module) -> Any:
    return ir.SymbolTable(module.operation)["main"]


class MainFunction:
    """A copy of a module's `main`, with its tags read and removed.

    Attributes:
        arguments, results: the tags, by their places in the signature.
        key: the key's tag, if there is a key.
        tags: all of them.
    """

    def __init__(self, module: ir.Module) -> None:
        self.module = copy_module(module)
        self.arguments: dict[int, Tag] = {}
        self.results: dict[int, Tag] = {}
        self.key: Tag | None = None
        self.tags: list[Tag] = []
        main = main_of(self.module)
        self._saved = {name: main.attributes[name] for name in _LISTS if name in main.attributes}
        key = self._take_tags(main.entry_block)
        if key is not None:
            # Returning the real key lets `finish` find it again in the passes' own copy.
            main.entry_block.add_argument(key.type, ir.Location.name("rounding_key"))
            _set_results(main, [*_returned(main), key])
        dtypes = {str(getattr(kind, "element_type", "")) for kind in set(main.type.inputs)}
        self.has_narrow_argument = not dtypes.isdisjoint(FORMATS)
        donated = {n: {"jax.buffer_donor": ir.BoolAttr.get(True)} for n in self._donated(main)}
        paths = {n: {"jax.result_info": ir.StringAttr.get(t.path)} for n, t in self.results.items()}
        self.annotate(donated, paths)
        for number, tag in (self._refs(main) | self.arguments).items():
            main.arguments[number].set_location(ir.Location.name(tag.path))

    def annotate(
        self, arguments: dict[int, dict[str, Any]], results: dict[int, dict[str, Any]]
    ) -> None:
        """Add attributes for the passes to read. `finish` drops them."""
        main = main_of(self.module)
        counts = (len(main.type.inputs), len(main.type.results))
        for name, count, added in zip(_LISTS, counts, (arguments, results), strict=True):
            given = main.attributes.get(name) or ()
            entries = [{each.name: each.attr for each in entry} for entry in given]
            entries += [{}] * (count - len(entries))
            merged = [ir.DictAttr.get(entry | added.get(n, {})) for n, entry in enumerate(entries)]
            main.attributes[name] = ir.ArrayAttr.get(merged)

    def finish(self, module: ir.Module) -> ir.Module:
        """Give `module`, which the passes made from this entry's, its old signature."""
        main = main_of(module)
        if self.key is not None:
            *results, key = _returned(main)
            block = main.entry_block
            _move_to_start(key, block)
            block.arguments[len(block.arguments) - 1].replace_all_uses_with(key)
            block.erase_argument(len(block.arguments) - 1)
            _set_results(main, results)
        for name in _LISTS:
            del main.attributes[name]
            if name in self._saved:
                main.attributes[name] = self._saved[name]
        return module

    def _take_tags(self, block: ir.Block) -> ir.Value | None:
        found = {op.result: tag for op in block if (tag := read_tag(op.operation)) is not None}
        self.tags = list(found.values())
        for number, value in enumerate(_returned(block.owner) if found else ()):
            source = next((each for each in _views(value) if each in found), None)
            if source is not None and found[source].kind in ("result", "ref"):
                self.results[number] = found[source]
        key = None
        for value, tag in found.items():
            op = value.owner.operation
            (operand,) = op.operands
            if tag.kind == "argument":
                *_, source = _views(operand)
                if isinstance(source.owner, ir.Block):
                    self.arguments[ir.BlockArgument(source).arg_number] = tag
            elif tag.kind == "key" and key is None:
                key, self.key = operand, tag
            value.replace_all_uses_with(operand)
            op.erase()
        return key

    def _refs(self, main: Any) -> dict[int, Tag]:
        """The tags of refs' last values, by the arguments that those are aliased to."""
        described = enumerate(main.attributes["arg_attrs"])
        aliases = {d[_ALIAS].value: number for number, d in described if _ALIAS in d}
        return {aliases[n]: t for n, t in self.results.items() if t.kind == "ref" and n in aliases}

    def _donated(self, main: Any) -> list[int]:
        """A ref has no tag on its way in, but its last value is evidently the same thing."""
        refs = [main.type.results[n] for n, tag in self.results.items() if tag.kind == "ref"]
        return [
            number
            for number, kind in enumerate(main.type.inputs)
            if (self.arguments[number].is_donated if number in self.arguments else kind in refs)
        ]


def _views(value: ir.Value) -> list[ir.Value]:
    """`value`, and those that it is up to the sharding and layout ops that JAX wraps it in."""
    chain = [value]
    while not isinstance(owner := chain[-1].owner, ir.Block) and owner.operation.name in (
        "sdy.sharding_constraint",
        "stablehlo.custom_call",
    ):
        if len(owner.operands) != 1 or owner.operands[0].type != value.type:
            break
        chain.append(owner.operands[0])
    return chain


def _terminator(function: Any) -> Any:
    operations = function.regions[0].blocks[0].operations
    return operations[len(operations) - 1]


def _returned(function: Any) -> list[ir.Value]:
    return list(_terminator(function).operands)


def _set_results(function: Any, values: Sequence[ir.Value]) -> None:
    old = _terminator(function)
    func.ReturnOp(list(values), loc=old.location, ip=ir.InsertionPoint(old))
    old.operation.erase()
    kind = ir.FunctionType.get(list(function.arguments.types), [value.type for value in values])
    function.attributes["function_type"] = ir.TypeAttr.get(kind)


def _move_to_start(value: ir.Value, block: ir.Block) -> None:
    """Move the few integer ops that compute `value` ahead of all others."""
    needed = set(walk([value], lambda each: getattr(each.owner, "operands", ())))
    ops = [op for op in block if not needed.isdisjoint(op.results)]
    for op in reversed(ops):
        if op != block.operations[0]:
            op.move_before(block.operations[0])
