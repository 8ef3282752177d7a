"""Find the exact rewrite that has made a result wrong. That is a bug of ours."""

import contextlib

from jax.errors import JaxRuntimeError

from bf16lower._check.examiner import USABLE_SHARE
from bf16lower._check.subject import Subject
from bf16lower._lowering.marks import without_rounding
from bf16lower_passes.exact import Rewrite
from bf16lower_passes.judging import Judge


def faulty_rewrites(call: Subject, judge: Judge, first: Judge) -> frozenset[Rewrite]:
    """Those to turn off: one if that is enough, or else all. None if rounding is to blame.

    `call` is known to be wrong only if its `judge` is the `first`, which gave the verdict.
    """
    changes, everything = call.record.changes, frozenset(Rewrite)

    def is_right_without(rewrites: frozenset[Rewrite]) -> bool:
        return _is_right(call.under(disabled=call.settings.disabled | rewrites), judge)

    if not changes.rewrites or (judge is not first and _is_right(call, judge)):
        return frozenset()
    if not changes.are_exact:
        unrounded = call.under(policy=without_rounding(call.settings.policy))
        if not is_right_without(everything) or _is_right(unrounded, judge):
            return frozenset()
    each_alone = (frozenset([each]) for each in Rewrite if each in changes.rewrites)
    return next(filter(is_right_without, (*each_alone, everything)), frozenset())


def _is_right(call: Subject, judge: Judge) -> bool:
    """A program that would not fit in memory is not run, and is no remedy."""
    memory, free = call.record.report.memory, USABLE_SHARE * call.devices.free_bytes()
    if not call.devices.any(memory is not None and memory.temporaries > free):
        with contextlib.suppress(JaxRuntimeError):
            return judge.excess(call.lowered()()) <= 1
    return False
