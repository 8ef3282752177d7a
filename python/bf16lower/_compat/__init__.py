"""Every use that the decorator makes of JAX's private modules, attributes and protocols.

Nothing private is touched at import. `require` tells whether all of it is there.
"""

# ruff: noqa: F403
from bf16lower._compat.computations import *
from bf16lower._compat.hooks import *
from bf16lower._compat.jits import *
from bf16lower._compat.names import *
from bf16lower._compat.rules import *
from bf16lower._compat.runtime import *
