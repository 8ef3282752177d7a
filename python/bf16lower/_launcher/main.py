"""The command line."""

from __future__ import annotations

import argparse
import atexit
import ctypes
import dataclasses
import importlib.abc
import importlib.util
import os
import platform
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from bf16lower._jitting.policies import get_policy, set_policy
from bf16lower._launcher.job import Job
from bf16lower._launcher.program import run_as_main
from bf16lower_passes.budgets import as_budget
from bf16lower_passes.policy import NAMED_POLICIES, Policy, suggest
from bf16lower_passes.report.document import FORMS

PROGRAM = "python -m bf16lower"
_USAGE = (
    f"{PROGRAM} [--policy NAME_OR_FILE] [--memory-budget SIZE] [--report FILE] "
    "(script.py | -m module) [args]"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{PROGRAM}: error: {message.rstrip('.')}.\n")


def main() -> None:
    parser = _Parser(
        prog=PROGRAM,
        usage=_USAGE,
        description="Run a Python program with its jits, pmaps and loops lowered.",
        allow_abbrev=False,
    )
    names = ", ".join(NAMED_POLICIES)
    parser.add_argument("--policy", metavar="NAME_OR_FILE", help=f"{names}, or a saved Policy")
    sizes = "for one call on each device: like 12GiB, or auto, min or off"
    parser.add_argument("--memory-budget", metavar="SIZE", help=sizes)
    parser.add_argument("--report", metavar="FILE", help="save all reports as .html, .json or .txt")
    parser.add_argument("-m", action="store_true", help="the program is a module's name")
    own, program = _split(sys.argv[1:])
    options = parser.parse_args(own)
    if not program:
        parser.error(f"there is no program to run; write {_USAGE}")
    try:
        if not (options.m or os.path.exists(program[0])):
            raise ValueError(f"there is no file {program[0]!r}; check the path, or use -m module")
        if options.policy is not None:
            set_policy(_policy(options.policy))
        if options.memory_budget is not None:
            budget = as_budget(options.memory_budget, "--memory-budget")
            set_policy(dataclasses.replace(get_policy(), memory_budget=budget))
        job = Job(None if options.report is None else _report_path(options.report))
    except ValueError as error:
        parser.error(str(error))
    keep_freed_memory()
    after_import("jax", job.start)
    atexit.register(job.finish)  # It runs last, after the program's threads and handlers.
    if (fault := run_as_main(program, options.m)) is not None:
        atexit.unregister(job.finish)
        sys.exit(f"{PROGRAM}: error: {fault}; check the program's name.")


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Our words, and the program with its own. Those may look like ours."""
    count = 0
    while count < len(words) and words[count].startswith("-"):
        word = words[count]
        count += 2 if word in ("--policy", "--memory-budget", "--report") else 1
        if word in ("-m", "--"):
            break
    return [word for word in words[:count] if word != "--"], words[count:]


def _policy(name: str) -> Policy:
    if name in NAMED_POLICIES:
        return NAMED_POLICIES[name]
    try:
        return Policy.load(name)
    except OSError as error:
        remedy = f"name a file that Policy.save wrote, or {suggest(name, NAMED_POLICIES)}"
        raise ValueError(f"cannot read the policy {name!r} ({error.strerror}); {remedy}") from None


def _report_path(name: str) -> Path:
    """Refuse now what would otherwise fail only after the program has run."""
    path = Path(name).absolute()  # The program may change its directory.
    if path.suffix.lower() not in FORMS or path.is_dir():
        raise ValueError(f"--report cannot be {name!r}; name a file ending in .html, .json or .txt")
    if not path.parent.is_dir():
        raise ValueError(f"the directory of the report {name!r} does not exist; create it first")
    return path


# Spare a process the page faults of XLA's CPU backend.
#
# XLA allocates a call's temporaries afresh, and glibc hands large blocks back to the system, so
# each call faults all its pages in again.

# Each of glibc's variables, with its number in `mallopt` and the value that keeps freed memory.
SETTINGS = {
    "MALLOC_MMAP_MAX_": (-4, 0),
    "MALLOC_TRIM_THRESHOLD_": (-1, -1),
    "MALLOC_ARENA_MAX": (-8, 1),  # Any other arena maps its large blocks all the same.
}


def keep_freed_memory() -> None:
    """Call this before any thread starts. A user's own settings of the allocator stand."""
    is_set = not SETTINGS.keys().isdisjoint(os.environ)
    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] == "glibc" and not (is_set or is_tuned) and _runs_on_the_cpu():
        for parameter, value in SETTINGS.values():
            ctypes.CDLL(None).mallopt(parameter, value)


def _runs_on_the_cpu() -> bool:
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return platforms.startswith("cpu")
    return not any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))


# Act once a module has been imported, without importing it.
#
# JAX reads its environment variables as it is imported, and scripts set them in their first lines.


def after_import(name: str, action: Callable[[], None]) -> None:
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action
        self._is_searching = False

    def find_spec(self, fullname: str, *_: Any) -> ModuleSpec | None:  # type: ignore[override]
        if fullname != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                execute(module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self._action()

            spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec
