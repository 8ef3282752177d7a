"""The kinds of hardware that the passes tell apart, and what each can do."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

from bf16lower_passes.policy import suggest

Target = Literal["cpu", "cpu-bf16", "gpu", "tpu"]
TARGETS: tuple[Target, ...] = get_args(Target)


@dataclass(frozen=True)
class AttentionTiles:
    """When attention is tiled on a target, and how finely."""

    shortest: int  # The fewest queries, and keys, that repay computing the scores twice.
    fewest_scores: int  # On one device, over all heads and sequences.
    rows: int  # How many queries a tile has.
    elements: int  # A tile takes as many heads and sequences as fit in this many scores.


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
    has_narrow_collectives: bool  # Or else it promotes 16-bit floats to f32 on the wire.
    hoists_accumulated_sums: bool  # It sends what a loop only accumulates once, after the loop.
    # When it holds enough gradients at a time to gain from storing them in bf16.
    holds_gradients: Literal["always", "if sharded", "never"]
    # A convolution with an f32 result runs wholly in f32, as cuDNN's do.
    lacks_mixed_convolutions: bool = False
    drops_cast_pairs: bool = False  # It deletes f32 → bf16 → f32, and so stores the f32.
    rematerializes_operands: bool = False  # An extra pass over memory costs less than saving one.
    is_torus: bool = False  # An all-to-all crowds its middle links, where a ring uses them all.
    smallest_message: int | None = None  # In bytes, if latency and not topology limits fan-out.
    largest_bucketed: int | None = None  # In bytes, if flattening an array into a bucket copies it.


_CPU = Hardware(
    is_accelerator=False,
    has_bf16_dots=False,
    has_f16_dots=False,
    has_narrow_convolutions=False,
    rounds_f32_operands=False,
    tile_rows=256,
    fewest_tile_rows=256,
    attention_tiles=AttentionTiles(shortest=1024, fewest_scores=2**22, rows=256, elements=2**19),
    has_narrow_collectives=False,
    hoists_accumulated_sums=False,
    holds_gradients="never",
    smallest_message=4096,
)
_ACCELERATOR = Hardware(
    is_accelerator=True,
    has_bf16_dots=True,
    has_f16_dots=True,
    has_narrow_convolutions=True,
    rounds_f32_operands=True,
    tile_rows=4096,
    fewest_tile_rows=2048,
    attention_tiles=AttentionTiles(shortest=1024, fewest_scores=2**26, rows=256, elements=2**25),
    has_narrow_collectives=True,
    hoists_accumulated_sums=True,
    holds_gradients="always",
)
HARDWARE: dict[Target, Hardware] = {
    "cpu": _CPU,
    "cpu-bf16": replace(_CPU, has_bf16_dots=True),
    "gpu": replace(
        _ACCELERATOR,
        lacks_mixed_convolutions=True,
        drops_cast_pairs=True,
        rematerializes_operands=True,
    ),
    "tpu": replace(
        _ACCELERATOR, holds_gradients="if sharded", is_torus=True, largest_bucketed=2**18
    ),
}
ACCELERATORS = tuple(name for name, hardware in HARDWARE.items() if hardware.is_accelerator)

_BF16_DOT_FLAGS = {"avx512_bf16", "amx_bf16"}


def check_target(target: object) -> None:
    if target not in TARGETS:
        raise ValueError(f"There is no target {target!r}; {suggest(target, TARGETS)}.")


def detect_target(platform: str) -> Target:
    """The target for one of JAX's lowering platforms."""
    if platform == "cpu":
        return "cpu-bf16" if _host_has_bf16_dots() else "cpu"
    return "tpu" if platform == "tpu" else "gpu"


@functools.cache
def _host_has_bf16_dots() -> bool:
    try:
        return not _BF16_DOT_FLAGS.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return False
