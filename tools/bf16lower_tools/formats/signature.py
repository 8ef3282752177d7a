"""A module's entry point, and the types and attributes of its arguments and results."""

import io
from typing import Any

import ml_dtypes
import numpy as np
from jaxlib.mlir import ir

from bf16lower_passes.formats import numpy_name
from bf16lower_passes.ir.inlining import visibility_of
from bf16lower_tools.diagnostics import ToolError


def entry_point(module: ir.Module) -> Any:
    """`main`, or else the first public function."""
    functions = [
        op for op in module.body if op.operation.name == "func.func" and not op.is_external
    ]
    named_main = [op for op in functions if op.name.value == "main"]
    public = [op for op in functions if visibility_of(op) == "public"]
    if not functions:
        raise ToolError("the module has no function to run; give one with a `func.func @main`.")
    return (named_main or public or functions)[0]


def bytecode(module: ir.Module) -> bytes:
    buffer = io.BytesIO()
    module.operation.write_bytecode(buffer)
    return buffer.getvalue()


def clone(module: ir.Module) -> ir.Module:
    return ir.Module.parse(bytecode(module))


def rename(module: ir.Module, function: Any, name: str) -> None:
    ir.SymbolTable.replace_all_symbol_uses(function.name.value, name, module.operation)
    ir.SymbolTable.set_symbol_name(function, name)


def with_main(module: ir.Module) -> ir.Module:
    """The module, or a copy whose entry point is called `main`, as XLA and JAX require."""
    if entry_point(module).name.value != "main":
        module = clone(module)
        rename(module, entry_point(module), "main")
    return module


def argument_attributes(function: Any) -> list[dict[str, ir.Attribute]]:
    return _attribute_lists(function, "arg_attrs", len(function.type.inputs))


def result_attributes(function: Any) -> list[dict[str, ir.Attribute]]:
    return _attribute_lists(function, "res_attrs", len(function.type.results))


def _attribute_lists(function: Any, name: str, count: int) -> list[dict[str, ir.Attribute]]:
    if name not in function.attributes:
        return [{} for _ in range(count)]
    return [{named.name: named.attr for named in entry} for entry in function.attributes[name]]


def set_argument_attributes(function: Any, attributes: list[dict[str, ir.Attribute]]) -> None:
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, attributes)))


def move_last_argument(function: Any, index: int) -> None:
    """Give the last argument this position, by sending those from there on behind it."""
    block = function.entry_block
    attributes = argument_attributes(function)
    for _ in range(len(attributes) - 1 - index):
        old = block.arguments[index]
        old.replace_all_uses_with(block.add_argument(old.type, old.location))
        block.erase_argument(index)
    attributes.insert(index, attributes.pop())
    set_argument_attributes(function, attributes)
    kind = ir.FunctionType.get(list(block.arguments.types), function.type.results)
    function.attributes["function_type"] = ir.TypeAttr.get(kind)


def is_token(kind: ir.Type) -> bool:
    return str(kind) == "!stablehlo.token"


def dtype_of(kind: ir.Type) -> np.dtype:
    """The NumPy dtype of a tensor's elements."""
    if isinstance(kind, ir.RankedTensorType):
        name = numpy_name(str(kind.element_type).replace("si", "i"))
        if hasattr(ml_dtypes, name) or name in np.sctypeDict:
            return np.dtype(getattr(ml_dtypes, name, name))
    raise ToolError(
        f"the entry point takes or returns {kind}, which no JAX array can hold; wrap it in a "
        "`main` of plain tensors."
    )


def device_count(module: ir.Module) -> int:
    partitions = module.operation.attributes.get("mhlo.num_partitions")
    return partitions.value if isinstance(partitions, ir.IntegerAttr) else 1
