"""The one judge of results, for the decorator's check, `compare`, `tune` and `bf16-opt --check`."""

from bf16lower_passes.judging.exact import ExactJudge
from bf16lower_passes.judging.gaps import Digest, Expected
from bf16lower_passes.judging.judge import Judge
from bf16lower_passes.judging.verdicts import Verdict

__all__ = ["Digest", "ExactJudge", "Expected", "Judge", "Verdict"]
