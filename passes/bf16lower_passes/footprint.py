"""The report's record of the memory that one call takes on one device."""

from dataclasses import dataclass

from bf16lower_passes.budgets import byte_size
from bf16lower_passes.decisions import OVER_BUDGET, Decision, Source, whereabouts


@dataclass(frozen=True)
class Held:
    """The values of one type, from one source line, that are alive at the peak."""

    type: str  # Like "bf16[16,512,1024]", or "shards of" that.
    count: int
    bytes: int  # Of them all.
    op: str
    scope: str = ""
    source: Source | None = None
    library_source: Source | None = None

    @property
    def label(self) -> str:
        """Like "12 × bf16[16,512,1024]"."""
        return f"{self.count} × {self.type}" if self.count > 1 else self.type

    @property
    def place(self) -> str:
        at = {"source": self.source, "library_source": self.library_source}
        return whereabouts(Decision("", "kept", "", "", scope=self.scope, **at))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Footprint:
    """In bytes. "Arguments" include the results that do not take a donated argument's place."""

    arguments_before: int
    temporaries_before: int
    arguments: int
    temporaries: int
    budget: int | None = None
    is_compiled: bool = False  # The last two sizes are the compiler's, and not estimates.
    largest: tuple[Held, ...] = ()
    # The estimated temporaries, at even intervals over the call's kernels.
    live_before: tuple[int, ...] = ()
    live: tuple[int, ...] = ()

    @property
    def total(self) -> int:
        return self.arguments + self.temporaries

    def shortfall(self) -> Decision | None:
        """The warning, if this is the least that is possible and is over the budget."""
        if self.budget is None or self.total <= self.budget:
            return None
        holders = [f"{byte_size(self.arguments)} of arguments and results"]
        holders += [
            f"{byte_size(each.bytes)} of {each.label}{each.place and ' from '}{each.place}"
            for each in self.largest[:2]
            if each.bytes <= self.temporaries  # Or the estimate is far off.
        ]
        reason = (
            f"its memory budget of {byte_size(self.budget)} cannot be met: the least that is "
            f"possible is {byte_size(self.total)}, held by {', '.join(holders)}"
        )
        remedy = "raise the budget, or use a smaller batch"
        if self.arguments > self.temporaries:
            remedy = (
                "raise the budget, or donate the state, store it with to_bf16 or shard it; if "
                "jax.grad is taken of this function, decorate the one that takes it"
            )
        return Decision("bf16-fit-memory", "warning", "", reason, remedy, code=OVER_BUDGET)
