"""The command line."""

import argparse
import atexit
import dataclasses
import os
import sys
from pathlib import Path
from typing import NoReturn

from bf16lower._jitting.policies import get_policy, set_policy
from bf16lower._launcher.allocator import keep_freed_memory
from bf16lower._launcher.import_hook import after_import
from bf16lower._launcher.job import REPORT_SUFFIXES, Job
from bf16lower._launcher.program import run_as_main
from bf16lower_passes.budgets import as_budget
from bf16lower_passes.policy import NAMED_POLICIES, Policy, suggest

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
    if path.suffix.lower() not in REPORT_SUFFIXES or path.is_dir():
        raise ValueError(f"--report cannot be {name!r}; name a file ending in .html, .json or .txt")
    if not path.parent.is_dir():
        raise ValueError(f"the directory of the report {name!r} does not exist; create it first")
    return path
