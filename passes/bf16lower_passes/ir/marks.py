"""The attributes by which a pass tells later passes, or its own second run, what it did."""

from enum import StrEnum


class Mark(StrEnum):
    """A boolean attribute on an op. `Editor.mark` sets one, and `Node.has` tests it."""

    NARROWED = "bf16lower.narrowed"  # Its operands were f32, and its result is yet to be judged.
    STORED = "bf16lower.stored"  # Its result was f32, so devices must not add it up in bf16.
    SHORT = "bf16lower.short"  # It has HIGHEST precision as that is free, and does not need it.
    EDGE = "bf16lower.edge"  # A cast at the edge of a region that a pass retyped.
    TILED = "bf16lower.tiled"  # A contraction that runs on one tile.
    SHORTCUT = "bf16lower.shortcut"  # A test of whether work can be skipped. No result hangs on it.
    WIRE = "bf16lower.wire"  # A collective that --bf16-collectives wrote.
    NOISE = "bf16lower.noise"  # A barrier that keeps a word of the noise out of XLA's fusions.
    SOLVER = "bf16lower.solver"  # It stands at the edge of a solver that is written out as loops.
    PACED = "bf16lower.paced"  # A barrier that holds ops back until their results are needed.
    REPEATED = "bf16lower.repeated"  # A copy of a forward op, in the backward pass.
    LEGAL = "bf16lower.legal"  # An op that --bf16-legalize-cpu wrote.
