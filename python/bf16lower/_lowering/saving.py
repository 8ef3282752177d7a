"""A program that calls kernels of this process alone is serialized in a form that calls none."""

import dataclasses
from collections.abc import Callable, Iterable

from jax.interpreters import mlir
from jaxlib.mlir import ir

from bf16lower._lowering.rewriting import Rewritten
from bf16lower_passes.ir.inlining import copy_module
from bf16lower_passes.rewrites.libraries import Library, libraries_called

FOR_SAVING = {"is_saved": True, "is_serialized": True}  # Fields of `Caller`.


def libraries_in(parts: Iterable[Rewritten]) -> list[Library]:
    return libraries_called(decision for part in parts for decision in part.report.decisions)


def can_be_saved(parts: Iterable[Rewritten]) -> bool:
    return all(library.can_be_saved() for library in libraries_in(parts))


def with_portable_callees(module: ir.Module, nested: Iterable[Rewritten]) -> ir.Module:
    """A copy of `module`, whose decorated functions are `nested`."""
    with module.context, ir.Location.unknown():
        copy = copy_module(module)
        for make_portable in filter(None, (each.make_portable for each in nested)):
            make_portable(copy)
    return copy


def replace_function(symbol: str, portable: Callable[[], ir.Module], module: ir.Module) -> None:
    symbols = ir.SymbolTable(module.operation)
    if symbol in symbols:  # JAX drops a function that nothing calls.
        new = mlir.merge_mlir_modules(
            module, f"{symbol}_portable", copy_module(portable()), symbols
        )
        for function in module.body.operations:
            ir.SymbolTable.replace_all_symbol_uses(symbol, new, function.operation)
        symbols.erase(symbols[symbol])


def without_modules(parts: Iterable[Rewritten]) -> list[Rewritten]:
    """To hold for as long as their program lives."""
    return [dataclasses.replace(each, module=None) for each in parts]
