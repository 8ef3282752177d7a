"""Pickle a decorated function as a plain one pickles: by name if another process can import it,
and otherwise, with cloudpickle, by value."""

import copyreg
import operator
import sys
from collections.abc import Callable
from typing import Any

# Gives the function itself, if this process has it, and the arguments that would make it anew.
Recipe = Callable[[], tuple[Any, tuple[Any, ...]]]


class _ThisProcessOnly:
    """Holds a value that is None in any copy."""

    def __init__(self, value: Any = None) -> None:
        self.value = value

    def __reduce__(self) -> Any:
        return _ThisProcessOnly, ()


def recipe_for(function: Any, arguments: tuple[Any, ...]) -> Recipe:
    """For the `_recipe` of a function of `__main__`. Only the pickler knows whether the other side
    has that module. Given a plain function, pickle sends its name, and cloudpickle its value."""
    original = _ThisProcessOnly(function)

    def recipe() -> tuple[Any, tuple[Any, ...]]:
        return original.value, arguments

    recipe.__module__, recipe.__qualname__ = "__main__", f"{function.__qualname__}._recipe"
    return recipe


def reduce(function: Any, arguments: tuple[Any, ...]) -> Any:
    """For the `__reduce__` of `function`, which `arguments` would make anew."""
    module, name = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
    try:
        has_name = operator.attrgetter(name)(sys.modules[module]) is function
    except (AttributeError, KeyError):
        has_name = False
    if has_name and module != "__main__":
        return name
    state = function._recipe if has_name else arguments
    return copyreg.__newobj__, (type(function),), state  # type: ignore[attr-defined]


def restore(function: Any, state: Recipe | tuple[Any, ...]) -> None:
    """For its `__setstate__`."""
    original, arguments = state() if callable(state) else (None, state)
    if original is None:
        function.__init__(*arguments)
    else:
        function.__dict__ = original.__dict__
