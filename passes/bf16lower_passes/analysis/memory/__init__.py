"""What is alive at each op, in bytes on one device. Whatever trades memory asks this."""

from bf16lower_passes.analysis.memory.budget import MemoryBudget
from bf16lower_passes.analysis.memory.liveness import Liveness
from bf16lower_passes.analysis.memory.work import Work

__all__ = ["Liveness", "MemoryBudget", "Work"]
