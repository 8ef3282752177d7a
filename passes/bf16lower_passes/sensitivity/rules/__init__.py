"""One file for each kind of value that needs its bits. Each lists its rules in `RULES`."""

import functools
import importlib
import pkgutil

from bf16lower_passes.sensitivity.rule import Rule


@functools.cache
def all_rules() -> tuple[Rule, ...]:
    """The rules of every file here, in the order of the files' names."""
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return tuple(rule for n in names for rule in importlib.import_module(f"{__name__}.{n}").RULES)
