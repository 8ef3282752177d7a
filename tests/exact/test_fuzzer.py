"""The fuzzer's share of CI. `fuzz_rewrites.py` runs any number of programs."""

import dataclasses
from collections import Counter

import pytest
from fuzz_rewrites import failures, fault_of, low_thresholds, shrunk
from miscompiles import MISCOMPILES
from odd_programs import Case, Step, random_case

from bf16lower_passes.exact import Rewrite
from support import on_x86

pytestmark = [on_x86, pytest.mark.onednn]
SEEDS, AT_A_TIME = range(160), 20


@pytest.mark.parametrize("first", SEEDS[::AT_A_TIME])
@pytest.mark.slow
def test_odd_programs_give_what_jit_gives(first):
    tally = Counter()
    assert list(failures(range(first, first + AT_A_TIME), tally)) == []
    assert len(tally.keys() & set(Rewrite)) >= 8


@pytest.mark.parametrize("name", MISCOMPILES)
@pytest.mark.slow
def test_those_programs_show_a_miscompile(name):
    miscompile = MISCOMPILES[name]
    is_convolved = miscompile.rewrite in (Rewrite.FUSED_SUMS, Rewrite.CHANNELS_LAST)
    regions = ["convolutions"] if is_convolved else ["attention", "shared_bias", "wide_layer"]
    cases = (case for case in map(random_case, SEEDS) if case.region in regions)
    with low_thresholds(), miscompile.present():
        assert any(map(fault_of, cases))


def test_a_matmul_that_a_plan_only_moves_is_lowered():
    """Its original is erased, so the report cannot name that as recomputed."""
    steps = (Step(1, "scatter", 552011),)
    case = Case("shared_bias", 4020, steps, "checkpoint", has_gradient=True, budget="min")
    with low_thresholds():
        assert fault_of(case) == ""


def test_a_failure_is_shrunk_to_the_step_that_causes_it(monkeypatch):
    steps = tuple(Step(0, op, 0) for op in ("unary", "pad", "reverse"))
    case = dataclasses.replace(random_case(0), steps=steps, frame="scan", has_gradient=True)
    monkeypatch.setattr("fuzz_rewrites.fault_of", lambda c: c.has_gradient and steps[1] in c.steps)
    smallest = shrunk(case)
    assert (smallest.steps, smallest.frame, smallest.has_gradient) == (steps[1:2], "plain", True)


def test_a_function_that_cannot_be_lowered_is_a_failure(monkeypatch):
    monkeypatch.setattr("bf16lower_passes.transforms.precision.autocast.run", None)
    assert "cannot lower" in fault_of(random_case(0))
