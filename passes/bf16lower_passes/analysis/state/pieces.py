"""The two kinds of state."""

from dataclasses import dataclass

from bf16lower_passes.analysis.program import Entry
from bf16lower_passes.ir.nodes import Node, Value

STEPS = "it takes a small step"
DESCENDS = "a gradient with respect to it is added to it"


@dataclass(frozen=True)
class Piece:
    """An argument and a result that is computed from it."""

    entry: Entry
    argument: int
    result: int
    reason: str

    @property
    def name(self) -> str:
        return self.entry.argument_path(self.argument)

    @property
    def value(self) -> Value:
        return self.entry.results[self.result]

    @property
    def demands_key(self) -> bool:
        """Whether having no noise for it is an error. Release 0.1.0 ran the others without."""
        return self.reason != DESCENDS and self.value.dtype == "bf16"


@dataclass(frozen=True)
class Carried:
    """A loop's carry that takes steps, and that is no argument's way to its result."""

    link: Node
    argument: int  # Its bit, after those of the arguments.
    name: str
    reason: str
    demands_key = False

    @property
    def value(self) -> Value:
        return self.link.inputs[1]
