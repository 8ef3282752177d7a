"""Inline calls, so that each call site gets its own decisions. XLA would inline them anyway.

MLIR's own inliner either canonicalizes, which rounds the exact constants, or skips shared callees.
"""

import graphlib
import re
from typing import Any

from jaxlib.mlir import ir

from bf16lower_passes.decisions import PassError
from bf16lower_passes.ir.locations import called_from

MAX_OPS = 2_000_000

_PLACEMENT = re.compile(r"sharding|memory_kind|frontend_attributes")
_SYMBOL_HOLDERS = {"stablehlo.composite": "decomposition"}
_SYMBOL_HOLDERS["stablehlo.custom_call"] = "called_computations"


def copy_module(module: ir.Module) -> ir.Module:
    copy = ir.Module.create(module.operation.location)
    for name in module.operation.attributes:
        copy.operation.attributes[name] = module.operation.attributes[name]
    for op in module.body.operations:
        op.operation.clone(ir.InsertionPoint(copy.body))
    return copy


def nested_ops(op: ir.Operation) -> list[ir.Operation]:
    """`op` and everything in it, in the order of the text."""
    found: list[ir.Operation] = []

    def visit(nested: ir.Operation) -> ir.WalkResult:
        found.append(nested)
        return ir.WalkResult.ADVANCE

    op.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def visibility_of(function: ir.Operation) -> str:
    return getattr(function.attributes.get("sym_visibility"), "value", "public")


def signature_attribute(function: Any, kind: str, index: int, name: str) -> Any:
    """One attribute of an argument or a result, or None. `kind` is "arg_attrs" or "res_attrs"."""
    listed = function.attributes.get(kind)
    return listed[index][name] if listed is not None and name in listed[index] else None


def inline_calls(module: ir.Module) -> set[str]:
    """Inline every plain call, and return the names of the functions that are entry points."""
    functions = {
        op.attributes["sym_name"].value: op.operation
        for op in module.body.operations
        if op.operation.name == "func.func"
    }
    inlinable = {name for name, function in functions.items() if _is_inlinable(function)}
    calls: dict[str, list[ir.Operation]] = {}
    sizes: dict[str, int] = {}
    referenced: set[str] = set()
    for name, function in functions.items():
        ops = nested_ops(function)
        sizes[name], calls[name] = len(ops), []
        for op in ops:
            if _is_plain_call(op, inlinable):
                calls[name].append(op)
            else:
                referenced.update(_symbols(op))
    callees = {name: [_callee(call) for call in ops] for name, ops in calls.items()}
    called = {callee for names in callees.values() for callee in names}
    entries = {
        name
        for name, function in functions.items()
        if visibility_of(function) == "public" or not (name in called or name in referenced)
    }
    order = _callers_first(callees, sizes)
    for name in order:
        if name in entries or name in referenced:
            pending = calls[name]
            while pending:
                call = pending.pop()
                pending += _inline(call, functions[_callee(call)], inlinable)
    for name in called - entries - referenced:
        functions[name].erase()
    return entries - referenced


def _callers_first(callees: dict[str, list[str]], sizes: dict[str, int]) -> list[str]:
    try:
        order = list(graphlib.TopologicalSorter(callees).static_order())
    except graphlib.CycleError as error:
        raise PassError(
            f"@{error.args[1][0]} calls itself, which XLA cannot run; write it as a loop."
        ) from None
    for name in order:
        sizes[name] += sum(sizes[callee] for callee in callees[name])
        if sizes[name] > MAX_OPS:
            raise PassError(
                f"@{name} has more than {MAX_OPS:,} ops once its calls are inlined; "
                "use a loop such as lax.scan for its repeated parts."
            )
    return order[::-1]


def _inline(call: ir.Operation, callee: ir.Operation, inlinable: set[str]) -> list[ir.Operation]:
    """Put a copy of `callee`'s body in place of `call`, and return the calls in that copy."""
    copy = callee.clone(ir.InsertionPoint(callee)).operation
    site = call.location
    inner_calls = []
    for op in nested_ops(copy):
        op.location = called_from(op.location, site)
        if _is_plain_call(op, inlinable):
            inner_calls.append(op)
    body = copy.regions[0].blocks[0]
    for argument, operand in zip(body.arguments, call.operands, strict=True):
        argument.replace_all_uses_with(operand)
    *ops, terminator = body.operations
    for op in ops:
        op.operation.move_before(call)
    for result, returned in zip(call.results, terminator.operands, strict=True):
        result.replace_all_uses_with(returned)
    call.erase()
    copy.erase()
    return inner_calls


def _callee(call: ir.Operation) -> str:
    return str(call.attributes["callee"].value)


def _is_plain_call(op: ir.Operation, inlinable: set[str]) -> bool:
    """A call's attributes, such as where it is to run, would be lost by inlining it."""
    return op.name == "func.call" and len(op.attributes) == 1 and _callee(op) in inlinable


def _is_inlinable(function: ir.Operation) -> bool:
    attributes = function.attributes
    text = "".join(str(attributes[n]) for n in ("arg_attrs", "res_attrs") if n in attributes)
    return len(function.regions[0].blocks) == 1 and not _PLACEMENT.search(text)


def _symbols(op: ir.Operation) -> list[str]:
    name = op.name
    if name.startswith(("stablehlo.", "chlo.", "sdy.", "func.func")):
        holders = [_SYMBOL_HOLDERS[name]] if name in _SYMBOL_HOLDERS else []
    else:
        holders = list(op.attributes)
    symbols = []
    for holder in holders:
        if holder in op.attributes:
            attribute = op.attributes[holder]
            items = attribute if isinstance(attribute, ir.ArrayAttr) else [attribute]
            symbols += [item.value for item in items if isinstance(item, ir.FlatSymbolRefAttr)]
    return symbols
