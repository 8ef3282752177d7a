"""The kinds of hardware that the passes tell apart, and what each can do."""

import functools
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

from bf16lower_kernels.native.instructions import InstructionSet, features_ruled_out
from bf16lower_passes.policy import suggest

Target = Literal["cpu", "cpu-bf16", "gpu", "gpu-old", "tpu", "unknown"]
TARGETS: tuple[Target, ...] = get_args(Target)
# With up to this many rows, a CPU's product is bound by reading its weights, so bf16 ones stay so.
FEW_ROWS = 64
# With up to this many, even a CPU that emulates the bf16 kernels gains from them.
FEW_EMULATED_ROWS = 8
FEWEST_WEIGHTS = 2**16  # In a smaller matrix, neither matters.


@dataclass(frozen=True)
class AttentionTiles:
    """When attention is tiled on a target, and how finely."""

    shortest: int  # The fewest queries, and keys, that repay computing the scores twice.
    fewest_scores: int  # On one device, over all heads and sequences.
    rows: int  # How many queries a tile has, or up to twice that in a long sequence.
    elements: int  # A tile takes as many heads and sequences as fit in this many scores.
    most_scores: int = 2**26  # So many are tiled at any length, although that takes longer.
    most_elements: float = math.inf  # What a memory budget allows a tile, even with fewer rows.


@dataclass(frozen=True)
class FusedAttention:
    """An attention kernel, and the shapes that it takes."""

    kernel: str  # Its name in `bf16lower_kernels.attention`.
    title: str
    platform: str  # The one that JAX lowers it for.
    length_step: int  # The numbers of queries and of keys are multiples of this.
    has_windows: bool
    head_sizes: range = range(8, 129, 8)
    shortest: int = 512  # The fewest queries, and keys, that repay it.
    has_segments: bool = False  # Or else it has the keys' lengths, and packing takes a mask.
    repeats_bias: bool = True  # Or else it takes one for every head and sequence.
    dtype: str = "bf16"  # Of its operands and results.
    instructions: InstructionSet | None = None  # For our own.


@dataclass(frozen=True)
class Hardware:
    """What a target and its compiler do. A pass reads these fields, never a target's name."""

    is_accelerator: bool  # Or else its IR must be legalized for XLA's CPU backend.
    has_bf16_dots: bool
    has_f16_dots: bool
    has_narrow_convolutions: bool
    rounds_f32_operands: bool  # Unless the matmul asks for HIGHEST precision.
    tile_rows: int  # Enough to repay reading a matmul's weights once for each tile.
    fewest_tile_rows: int  # What is still worth the memory, where there are few rows in all.
    attention_tiles: AttentionTiles
    large_bytes: int  # An array that the report names if it is held whole.
    has_narrow_collectives: bool  # Or else it promotes 16-bit floats to f32 on the wire.
    hoists_accumulated_sums: bool  # It sends what a loop only accumulates once, after the loop.
    # When it holds enough gradients at a time to gain from storing them in bf16.
    holds_gradients: Literal["always", "if sharded", "never"]
    fused_attention: FusedAttention | None = None
    # A convolution with an f32 result runs wholly in f32, as cuDNN's do.
    lacks_mixed_convolutions: bool = False
    drops_cast_pairs: bool = False  # It deletes f32 → bf16 → f32, and so stores the f32.
    rematerializes_operands: bool = False  # An extra pass over memory costs less than saving one.
    fuses_one_hot: bool = False  # It stores less for a comparison with an iota than for a scatter.
    copies_in_bitcast: bool = False  # Next to a collective, a bitcast is a pass over memory.
    copies_in_reshape: bool = False  # So a stored result is widened only after it.
    is_torus: bool = False  # An all-to-all crowds its middle links, where a ring uses them all.
    # Up to so many devices add in bf16, by the collective that it overlaps with other work.
    largest_native_sum: int = 0
    node_size: int | None = None  # Devices with fast links between them, and slow ones to others.
    smallest_message: int | None = None  # In bytes, if latency and not topology limits fan-out.
    largest_bucketed: int | None = None  # In bytes, if flattening an array into a bucket copies it.
    branches_cheaply: bool = False  # Or else it waits for the host to read each predicate.
    runs_breadth_first: bool = False  # It starts each op as early as it can, whatever that holds.
    sums_by_library: bool = False  # Then what a sum shares with other ops is stored.
    vector_bits: int | None = None  # The width that XLA's loops should use, if not its default.


_CPU = Hardware(
    is_accelerator=False,
    has_bf16_dots=False,
    has_f16_dots=False,
    has_narrow_convolutions=False,
    rounds_f32_operands=False,
    tile_rows=256,
    fewest_tile_rows=256,
    attention_tiles=AttentionTiles(shortest=1024, fewest_scores=2**22, rows=256, elements=2**19),
    large_bytes=2**26,
    has_narrow_collectives=False,
    hoists_accumulated_sums=False,
    holds_gradients="never",
    smallest_message=4096,
    branches_cheaply=True,
    runs_breadth_first=True,
    sums_by_library=True,
)
_ACCELERATOR = Hardware(
    is_accelerator=True,
    has_bf16_dots=True,
    has_f16_dots=True,
    has_narrow_convolutions=True,
    rounds_f32_operands=True,
    tile_rows=4096,
    fewest_tile_rows=2048,
    attention_tiles=AttentionTiles(
        shortest=1024, fewest_scores=2**26, rows=256, elements=2**25, most_scores=2**28
    ),
    large_bytes=2**30,
    has_narrow_collectives=True,
    hoists_accumulated_sums=True,
    holds_gradients="always",
    fuses_one_hot=True,
    node_size=8,
)
_GPU = replace(
    _ACCELERATOR, lacks_mixed_convolutions=True, drops_cast_pairs=True, rematerializes_operands=True
)
_CUDNN = FusedAttention("cudnn", "cuDNN's fused kernel", "cuda", length_step=2, has_windows=True)
_PALLAS = FusedAttention(
    "pallas",
    "JAX's flash attention kernel",
    "tpu",
    length_step=128,
    has_windows=False,
    has_segments=True,
    repeats_bias=False,
)
HARDWARE: dict[Target, Hardware] = {
    "cpu": _CPU,
    "cpu-bf16": replace(_CPU, has_bf16_dots=True, vector_bits=512),
    "gpu": replace(_GPU, largest_native_sum=8, fused_attention=_CUDNN),
    "gpu-old": replace(_GPU, has_bf16_dots=False, rounds_f32_operands=False),
    "tpu": replace(
        _ACCELERATOR,
        fused_attention=_PALLAS,
        holds_gradients="if sharded",
        copies_in_bitcast=True,
        copies_in_reshape=True,
        is_torus=True,
        largest_bucketed=2**18,
    ),
    "unknown": replace(
        _ACCELERATOR,
        has_bf16_dots=False,
        has_f16_dots=False,
        hoists_accumulated_sums=False,
        holds_gradients="never",
    ),
}
ACCELERATORS = tuple(name for name, hardware in HARDWARE.items() if hardware.is_accelerator)

_BF16_DOT_FLAGS = {"avx512_bf16", "amx_bf16"}
_GPU_PLATFORMS = ("gpu", "cuda", "rocm")
# NVIDIA's cards before Ampere and AMD's before the MI100, for a device that tells only its name.
_OLD_CARDS = re.compile(
    r"Tesla|GTX|TITAN|RTX 20\d\d\b(?! Ada)|Quadro|\b(?:[KMP]\d\d?|T4G?|[PV]100|MI[256]\d)\b", re.I
)


def check_target(target: object) -> None:
    if target not in TARGETS:
        raise ValueError(f"There is no target {target!r}; {suggest(target, TARGETS)}.")


def detect_target(platform: str, device: object = None) -> Target:
    """The target for one of JAX's lowering platforms, and its real or abstract device if known."""
    if platform == "cpu":
        return "cpu-bf16" if _host_has_bf16_dots() else "cpu"
    if platform in _GPU_PLATFORMS:
        return "gpu" if _gpu_has_bf16_dots(device) else "gpu-old"
    return "tpu" if platform == "tpu" else "unknown"


@functools.cache
def has_early_cpu_backend() -> bool:
    """Before jaxlib 0.12.1 it fuses and merges ops through barriers, and bf16 dots crash it."""
    from jaxlib.version import __version__

    return tuple(map(int, re.findall(r"\d+", __version__)[:3])) < (0, 12, 1)


def _gpu_has_bf16_dots(device: object) -> bool:
    capability = str(getattr(device, "compute_capability", ""))
    if nvidia := re.fullmatch(r"(\d+)\.\d+", capability):
        return int(nvidia[1]) >= 8
    if amd := re.match(r"gfx([0-9a-f]+)", capability):
        return 0x908 <= int(amd[1], 16) < 0x1000 or int(amd[1], 16) >= 0x1100
    return not _OLD_CARDS.search(getattr(device, "device_kind", ""))


@functools.cache
def _host_has_bf16_dots() -> bool:
    try:
        flags = Path("/proc/cpuinfo").read_text().split()
    except OSError:
        return False
    return not _BF16_DOT_FLAGS.isdisjoint(flags) and "avx512bf16" not in features_ruled_out()
