"""Which values are state: the same thing from one step to the next, updated."""

from bf16lower_passes.analysis.state.finding import *  # noqa: F403
