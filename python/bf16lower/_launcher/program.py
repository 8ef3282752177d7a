"""Run a program as `python` would, in a `__main__` that lasts until the process ends.

`runpy.run_path` would take that module away again before `atexit` saves a checkpoint.
"""

import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
from types import ModuleType, TracebackType
from typing import Any

_OURS = (__name__, "runpy", "importlib._bootstrap_external")


def run_as_main(words: list[str], is_module: bool) -> BaseException | None:
    """`words` are the program's name and its arguments. Returns why it was not found, if so."""
    sys.modules["__main__"] = main = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    sys.argv[:] = ["-m", *words[1:]] if is_module else words
    try:
        if is_module:
            _run_module(words[0], sets_argv=True)
        else:
            _run_path(os.path.join(os.getcwd(), words[0]), vars(main))
    except SystemExit as error:
        if main.__loader__ is None and type(error.__context__).__module__ == "runpy":
            return error.__context__
        raise
    except Exception as error:
        frames = _programs_frames(error.__traceback__)
        if frames is None and isinstance(error, OSError):
            return error
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)
    return None


def _run_module(name: str, sets_argv: bool) -> None:
    runpy._run_module_as_main(name, sets_argv)  # type: ignore[attr-defined]  # As `python -m` does.


def _run_path(path: str, names: dict[str, Any]) -> None:
    is_package = pkgutil.get_importer(path) is not None  # A directory, or a zip file.
    if is_package or not sys.flags.safe_path:
        first = path if is_package else os.path.dirname(os.path.realpath(path))
        sys.path[: int(not sys.flags.safe_path)] = [first]
    if is_package:
        return _run_module("__main__", sets_argv=False)
    if path.endswith(".pyc"):
        loader: Any = importlib.machinery.SourcelessFileLoader("__main__", path)
        code = loader.get_code("__main__")
    else:
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        code = compile(loader.get_data(path), path, "exec", dont_inherit=True)
    names.update(__file__=path, __cached__=None, __loader__=loader)
    exec(code, names)


def _programs_frames(frames: TracebackType | None) -> TracebackType | None:
    while frames is not None and frames.tb_frame.f_globals.get("__name__") in _OURS:
        frames = frames.tb_next
    return frames
