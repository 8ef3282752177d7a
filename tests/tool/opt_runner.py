"""Run bf16-opt from a test: in this process, which is fast, or as the real command."""

import contextlib
import io
import os
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from bf16lower_tools import main
from bf16lower_tools.diagnostics import Console
from bf16lower_tools.job import run_job

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = Path(sysconfig.get_path("scripts"))
COMMAND = str(SCRIPTS / "bf16-opt")
ENVIRONMENT = {**os.environ, "PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"}


@dataclass(frozen=True)
class Run:
    status: int
    data: bytes
    messages: str

    @property
    def text(self):
        return self.data.decode()


def call_main(*arguments, stdin=b""):
    """`main` as it is, with its streams captured. It forks, so JAX must not be running."""
    source = io.TextIOWrapper(io.BytesIO(stdin.encode() if isinstance(stdin, str) else stdin))
    output, messages = io.TextIOWrapper(io.BytesIO()), io.StringIO()
    with (
        mock.patch("sys.stdin", source),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(messages),
    ):
        status = main.main([str(argument) for argument in arguments])
    return Run(status, output.buffer.getvalue(), messages.getvalue())


def attempt(*arguments, stdin=b""):
    """`main` without its child process."""
    with mock.patch.object(main, "run_isolated", lambda *job: run_job(*job, Console())):
        return call_main(*arguments, stdin=stdin)


def opt(*arguments, stdin=b""):
    """A run that must succeed."""
    run = attempt(*arguments, stdin=stdin)
    assert run.status == 0, run.messages
    return run


def command(*arguments, stdin=b"", **options):
    done = subprocess.run(
        [COMMAND, *map(str, arguments)], input=stdin, capture_output=True, timeout=300, **options
    )
    return Run(done.returncode, done.stdout, done.stderr.decode())


def the_error(run):
    """The one message of a refusal."""
    assert (run.status, run.data) == (1, b"")
    (line,) = run.messages.splitlines()
    assert ": error: " in line
    return line
