"""What is alive at each op, in bytes on one device. Whatever trades memory asks this."""

from bf16lower_passes.analysis.memory.liveness import Liveness

__all__ = ["Liveness"]
