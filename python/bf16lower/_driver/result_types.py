"""What the decorator must know about a module before it can give its results their types."""

from jaxlib.mlir import ir

from bf16lower_passes.analysis.program import Caller, Program
from bf16lower_passes.declarations import Pipeline, UpcastSoftmaxXent
from bf16lower_passes.ir.inlining import copy_module
from bf16lower_passes.pipeline import run_passes


def widened_results(module: ir.Module, pipeline: Pipeline, caller: Caller) -> set[int]:
    """The results that `widen_results` returns as f32."""
    upcast = UpcastSoftmaxXent(widen_results=True, keep=pipeline.keep, state=pipeline.state)
    rewritten = run_passes(module, [upcast], caller=caller).module
    before, after = (ir.SymbolTable(m.operation)["main"].type.results for m in (module, rewritten))
    return {index for index, type_ in enumerate(before) if after[index] != type_}


def state_results(module: ir.Module, pipeline: Pipeline, caller: Caller) -> set[int]:
    """The results that are updated bf16 state."""
    from bf16lower_passes.analysis.state import State

    program = Program(copy_module(module), caller)
    return {piece.result for piece in State(program, "bf16", pipeline.state).pieces}
