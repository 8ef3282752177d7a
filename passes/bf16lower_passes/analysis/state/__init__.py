"""Which values are state: the same thing from one step to the next, updated."""

from bf16lower_passes.analysis.state.finding import (
    Carried,
    Piece,
    State,
    narrow_dtypes,
    state_cuts,
    states_of,
)

__all__ = ["Carried", "Piece", "State", "narrow_dtypes", "state_cuts", "states_of"]
