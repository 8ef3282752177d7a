"""The instruction sets that the kernels are built for, and which of them this CPU gains from."""

import functools
import os
import platform
import re
import sys
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class InstructionSet:
    """One way to multiply pairs of 16-bit numbers, and add them into 32 bits."""

    name: str
    lanes: int  # Of 32 bits, in a register.
    product: Literal["vpmaddwd", "vpdpwssd", "vdpbf16ps", "vfmadd"]
    features: tuple[str, ...]  # As LLVM names them.

    @property
    def is_int16(self) -> bool:
        """Or else the numbers are bf16."""
        return self.product in ("vpmaddwd", "vpdpwssd")

    @property
    def panel(self) -> int:
        """The columns of a result that are summed in registers at a time."""
        return 2 * self.lanes

    @property
    def strip(self) -> int:
        """The rows of that tile, which then fills half of the registers."""
        return self.lanes // 2

    def in_floats(self) -> "InstructionSet":
        """For what int16 cannot hold, such as a NaN: bf16 pairs, multiplied at f32's speed."""
        return replace(self, name=f"{self.name}-floats", product="vfmadd")


_AVX2 = ("avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
# The better come first.
INSTRUCTION_SETS = {
    each.name: each
    for each in (
        InstructionSet("avx512-bf16", 16, "vdpbf16ps", (*_AVX512, "avx512bf16")),
        InstructionSet("avx512-vnni", 16, "vpdpwssd", (*_AVX512, "avx512vnni")),
        InstructionSet("avx512", 16, "vpmaddwd", _AVX512),
        InstructionSet("avx-vnni", 8, "vpdpwssd", (*_AVX2, "avxvnni")),
        InstructionSet("avx2", 8, "vpmaddwd", _AVX2),
    )
}

# How many times f32's multiply-adds a core does with `vpmaddwd` and an add, by its ports. Haswell,
# Broadwell and Zen 1 and 2 have one such multiplier to two of f32's. Intel's later cores have two,
# and with 256 bits a third port for the add, which 512 bits close.
_SPEED_BY_FAMILY = {
    re.compile(r"znver([3-9]|\d\d)"): {8: 2.0, 16: 2.0},
    re.compile(r".*(lake|rapids).*"): {8: 1.5, 16: 1.0},
}
# What XLA's own limit, `--xla_cpu_max_isa`, rules out. A lower one rules out everything.
_FEATURES_ABOVE = {
    "AVX2": {"avx512f", "avxvnni", "avx512vnni", "avx512bf16", "amx-bf16"},
    "AVX512": {"avxvnni", "avx512vnni", "avx512bf16", "amx-bf16"},
    "AVX512_VNNI": {"avx512bf16", "amx-bf16"},
    "AVX512_BF16": {"amx-bf16"},
    "AMX": set(),
    "AMX_FP16": set(),
}


@dataclass(frozen=True)
class Cpu:
    """A CPU, as LLVM names its family and its features."""

    family: str
    features: frozenset[str]

    def runs(self, instructions: InstructionSet) -> bool:
        return self.features.issuperset(instructions.features)

    def best(self, is_int16: bool) -> InstructionSet | None:
        fitting = (each for each in INSTRUCTION_SETS.values() if each.is_int16 == is_int16)
        return next(filter(self.runs, fitting), None)

    def speed(self, instructions: InstructionSet) -> float:
        """Its most multiply-adds a cycle, as a multiple of those in f32."""
        if instructions.product != "vpmaddwd":
            return 2.0
        known = (
            by_width for name, by_width in _SPEED_BY_FAMILY.items() if name.fullmatch(self.family)
        )
        return next(known, {}).get(instructions.lanes, 1.0)

    @property
    def has_matrix_unit(self) -> bool:
        """Then the libraries' bf16 products are several times as fast as any of ours."""
        return "amx-bf16" in self.features


def features_ruled_out() -> set[str]:
    """By XLA's flags, which hold our kernels as they hold its own."""
    limits = re.findall(r"--xla_cpu_max_isa=(\w+)", os.environ.get("XLA_FLAGS", ""))
    everything = {"avx2", *_FEATURES_ABOVE["AVX2"]}
    return _FEATURES_ABOVE.get(limits[-1].upper(), everything) if limits else set()


@functools.cache
def this_cpu() -> Cpu:
    """It has no features unless it is an x86 under a system whose C library the kernels call."""
    if platform.machine() != "x86_64" or sys.platform == "win32":
        return Cpu(platform.machine(), frozenset())
    from llvmlite import binding

    features = {name for name, is_there in binding.get_host_cpu_features().items() if is_there}
    return Cpu(binding.get_host_cpu_name(), frozenset(features - features_ruled_out()))


def core_count() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
