"""Run a function on fixed arguments, as written or under any policy, and consume nothing."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from bf16lower._driver.decorator import precision_lower
from bf16lower._jitting.counter import key_of_step
from bf16lower._jitting.policies import get_policy
from bf16lower._lowering import hooks
from bf16lower._numerics.casts import check_callable
from bf16lower_passes.policy import Policy, as_policy
from bf16lower_passes.report import Report


class Trial:
    """One compiled form of the function. `leading` are arguments that come before the user's."""

    def __init__(self, jitted: Any, args: Sequence[Any], *leading: Any) -> None:
        self._jitted, self._args, self._leading = jitted, args, leading
        lowered = jitted.lower(*leading, *args)
        self._compiled = lowered.compile()
        self._donates = any(info.donated for info in jax.tree.leaves(lowered.args_info))

    def run(self, *leading: Any) -> Any:
        return self.timed(*leading)[0]

    def timed(self, *leading: Any) -> tuple[Any, float]:
        args = jax.block_until_ready([self._fresh(argument) for argument in self._args])
        start = time.perf_counter()
        results = jax.block_until_ready(self._jitted(*(leading or self._leading), *args))
        return results, time.perf_counter() - start

    @property
    def memory(self) -> int:
        """Bytes on one device: arguments, results and temporaries, less what they share."""
        used = self._compiled.memory_analysis()
        held = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
        return int(held + used.temp_size_in_bytes)

    def _fresh(self, argument: Any) -> Any:
        def copy(leaf: Any) -> Any:
            if isinstance(leaf, jax.Ref):
                return jax.new_ref(leaf[...])
            return leaf.copy() if self._donates and isinstance(leaf, jax.Array) else leaf

        has_arrays = any(isinstance(x, jax.Array | jax.Ref) for x in jax.tree.leaves(argument))
        return jax.tree.map(copy, argument) if has_arrays else argument


class Trials:
    """`fun` may be plain, jitted or decorated. A decorator's policy and options are honoured."""

    def __init__(
        self, caller: str, fun: Callable[..., Any], args: Sequence[Any], policy: Policy | str | None
    ) -> None:
        check_callable(caller, fun)
        if args and isinstance(args[-1], Policy):
            raise TypeError(f"{caller} would pass the policy to your function; write policy=.")
        if (cause := hooks.install()) is not None:
            raise RuntimeError(f"{caller} cannot run on this JAX ({cause}); upgrade bf16lower.")
        from bf16lower._driver.function import LoweredFunction

        decorated = fun if isinstance(fun, LoweredFunction) else precision_lower(fun)
        self._function, self._boxed = decorated._for_arguments(args, {})
        self._args = self._boxed.args
        self.policy = (decorated._policy or get_policy()) if policy is None else as_policy(policy)

    def original(self) -> Trial:
        return Trial(self._function._forms().plain, self._args)

    def lowered(self, policy: Policy) -> Trial:
        forms = self._function._forms(policy=policy)
        key = key_of_step(0, forms.placement(self._args, {}))
        return Trial(forms.keyed(len(self._args)), self._args, key)

    def gated(self, identifiers: tuple[str, ...]) -> Callable[[set[str]], Any]:
        """A function that runs with just the given ones of `identifiers` narrowed."""

        def key(narrowed: set[str]) -> tuple[np.ndarray, np.ndarray]:
            words = np.array([0, 0, *(each in narrowed for each in identifiers)], np.uint32)
            return words, np.zeros_like(words)

        forms = self._function._forms(policy=self.policy, gated=identifiers)
        trial = Trial(forms.keyed(len(self._args)), self._args, key(set()))
        return lambda narrowed: trial.run(key(narrowed))

    def report(self) -> Report:
        return self._function._report(self._function._forms(policy=self.policy), self._args, {})

    def results(self, returned: Any) -> Any:
        """What the user's function returned, of all that a trial returns."""
        return self._boxed.results(returned) if self._boxed.is_needed else returned
