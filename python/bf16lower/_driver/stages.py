"""JAX's ahead-of-time stages, with the rounding key hidden. All else is passed through."""

from typing import Any

import jax

from bf16lower._driver import compat
from bf16lower._numerics.keys import Counter, key_words

_BY_ARGUMENT = ("args_info", "in_avals", "input_shardings", "input_formats")


class _Stage:
    def __init__(self, stage: Any, counter: Counter, is_keyed: bool) -> None:
        self._stage = stage
        self._counter = counter
        self._is_keyed = is_keyed

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_stage":
            raise AttributeError(name)
        if self._is_keyed and name in _BY_ARGUMENT:
            args, kwargs = getattr(self._stage, name)
            return args[1:], kwargs
        if self._is_keyed and name == "in_tree":
            return jax.tree.structure(self.args_info)
        if self._is_keyed and name == "donate_argnums":
            return tuple(number - 1 for number in self._stage.donate_argnums)
        return getattr(self._stage, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self._stage)})


class Compiled(_Stage):
    """As `jax.stages.Compiled`. It takes `rounding_key`, and shares its function's counter."""

    def __call__(self, *args: Any, rounding_key: Any = None, **kwargs: Any) -> Any:
        key = self._counter.take() if rounding_key is None else key_words(rounding_key)
        return self._stage(key, *args, **kwargs) if self._is_keyed else self._stage(*args, **kwargs)


class Lowered(_Stage):
    """As `jax.stages.Lowered`."""

    def compile(self, *args: Any, **kwargs: Any) -> Compiled:
        return Compiled(self._stage.compile(*args, **kwargs), self._counter, self._is_keyed)


class Traced(_Stage):
    """As `jax.stages.Traced`."""

    def __init__(self, keyless: Any, counter: Counter, keyed: Any | None) -> None:
        super().__init__(keyless, counter, is_keyed=False)
        self._keyed = keyed

    def lower(self, **options: Any) -> Any:
        if compat.is_export(options):  # An export has no counter, so it is like an outer jit.
            return self._stage.lower(**options)
        stage = self._stage if self._keyed is None else self._keyed
        return Lowered(stage.lower(**options), self._counter, self._keyed is not None)
