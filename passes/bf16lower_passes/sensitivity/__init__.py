"""May this value be rounded to this format?

Operands, stored activations, the wire and the upcast pass all ask `Sensitivity`. The answers come
from the files in `rules/`.
"""

from bf16lower_passes.sensitivity.analysis import Sensitivity

__all__ = ["Sensitivity"]
