"""What each result of a program is, and so how it is to be judged."""

from bf16lower_passes.analysis.results.kinds import ResultKind, result_kinds, rounds_anything

__all__ = ["ResultKind", "result_kinds", "rounds_anything"]
