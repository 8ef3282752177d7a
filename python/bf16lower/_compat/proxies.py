"""Stand-ins for JAX's stages and executables."""

import copy
from collections.abc import Callable, Sequence
from typing import Any


class Proxy:
    """Leaves the slots of JAX's class unset, so that each is read from the real object."""

    _real: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_real":
            raise AttributeError(name)
        return getattr(self._real, name)


class SavedCompiled(Proxy):
    """A `jax.stages.Compiled` of which `serialize_executable` saves what `for_saving` gives."""

    def for_saving(self) -> Any:
        raise NotImplementedError

    @property
    def _executable(self) -> Any:
        return _SavedExecutable(self._real._executable, self.for_saving)


class _SavedExecutable(Proxy):
    def __init__(self, real: Any, for_saving: Callable[[], Any]) -> None:
        self._real, self.for_saving = real, for_saving

    @property
    def _unloaded_executable(self) -> Any:
        return self.for_saving()


def unloaded_executable(compiled: Any) -> tuple[Any, int]:
    """What `serialize_executable` saves, and how many constants lead its operands."""
    return compiled._executable._unloaded_executable, len(compiled._params.const_args)


class ExecutableWithInput(Proxy):
    """An executable, loaded or not, whose caller leaves out the operands that `supplied` gives."""

    _constants: int

    def supplied(self) -> Sequence[Any]:
        raise NotImplementedError

    def load(self) -> Any:
        loaded = copy.copy(self)
        loaded._real = self._real.load()
        return loaded

    @property
    def _unloaded_executable(self) -> Any:
        unloaded = copy.copy(self)
        unloaded._real = self._real._unloaded_executable
        return unloaded

    def create_cpp_call(self, *_: Any) -> None:
        """JAX then goes through `call`."""

    def call(self, *operands: Any) -> Any:
        first = self._constants
        return self._real.call(*operands[:first], *self.supplied(), *operands[first:])
