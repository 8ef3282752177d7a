"""What the decorator must learn from the passes before it can give its results their types."""

from collections.abc import Iterable

from bf16lower._lowering.entry import Entry, main_of
from bf16lower_passes.analysis.program import Caller, Program
from bf16lower_passes.analysis.state import State
from bf16lower_passes.declarations import Pipeline, UpcastSoftmaxXent
from bf16lower_passes.pipeline import run_passes


def widened_results(entry: Entry, pipeline: Pipeline, caller: Caller) -> set[int]:
    """The results that `widen_results` returns as f32."""
    upcast = UpcastSoftmaxXent(
        widen_results=True, keep=pipeline.keep, state=pipeline.state, narrow=pipeline.narrow
    )
    rewritten = run_passes(entry.module, [upcast], caller=caller).module
    before, after = (main_of(module).type.results for module in (entry.module, rewritten))
    return _numbers(entry, (index for index, kind in enumerate(before) if after[index] != kind))


def state_results(entry: Entry, pipeline: Pipeline, caller: Caller) -> set[int]:
    """The results that are updated bf16 state."""
    state = State(Program(entry.module, caller), "bf16", pipeline.state)
    return _numbers(entry, (piece.result for piece in state.pieces))


def _numbers(entry: Entry, indices: Iterable[int]) -> set[int]:
    """From places in the module's signature to places among the function's own results."""
    tags = (entry.results.get(index) for index in indices)
    return {tag.number for tag in tags if tag is not None and tag.kind == "result"}
