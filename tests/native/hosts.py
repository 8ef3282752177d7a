"""The instruction sets that this CPU can run, and programs lowered for them."""

import re

import pytest

from bf16lower_kernels.native.instructions import INSTRUCTION_SETS, this_cpu

RUNNABLE = [each for each in INSTRUCTION_SETS.values() if this_cpu().runs(each)]
# bf16 in f32's instructions stands in where the CPU has none for it.
RUNNABLE += [each.in_floats() for each in RUNNABLE[-1:]]
each_set = pytest.mark.parametrize("isa", RUNNABLE, ids=lambda isa: isa.name)
needs_avx2 = pytest.mark.skipif(not RUNNABLE, reason="the native kernels need AVX2")
TARGETS = ["cpu"] + ["cpu-bf16"] * bool(this_cpu().best(is_int16=False))
each_target = pytest.mark.parametrize("target", TARGETS)


def kernels_in(lowered):
    """The kinds of native call in what `.lower` gave, once for each call."""
    return re.findall(r"@bf16lower\$(\w+)\$", lowered.as_text())
