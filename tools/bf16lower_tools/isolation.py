"""Do the work in a child process, since native code may abort or hang on a damaged file."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from bf16lower_tools import limits
from bf16lower_tools.arguments import Request
from bf16lower_tools.diagnostics import READING, Console, JobResult, ToolError, gist


class _ChildConsole(Console):
    def __init__(self, parent: Connection, input_size: int) -> None:
        self.parent = parent
        self.input_size = input_size
        self.activity = "starting"
        self.restrictions = contextlib.ExitStack()

    def log(self, text: str) -> None:
        self.parent.send(("log", text))

    def begin(self, activity: str) -> None:
        super().begin(activity)
        self.restrictions.close()
        if activity == READING:
            self.restrictions.enter_context(_memory_cap(limits.memory_to_read(self.input_size)))
        self.parent.send(("begin", activity))


def run_isolated(request: Request, data: bytes) -> JobResult:
    # A fork costs nothing here, and is safe: this process has loaded no native library.
    processes = multiprocessing.get_context("spawn" if sys.platform == "win32" else "fork")
    receiver, sender = processes.Pipe(duplex=False)
    child = processes.Process(target=_work, args=(request, data, receiver, sender))  # type: ignore[attr-defined,unused-ignore]
    child.start()
    sender.close()
    activity, deadline, has_failed = "starting", None, False
    try:
        while receiver.poll(deadline and max(deadline - time.monotonic(), 0)):
            kind, content = receiver.recv()
            if kind == "result":
                return content
            if kind == "log":
                sys.stderr.write(content)
                has_failed |= ": error: " in content
            else:
                activity, has_failed = content, False
                allowed = limits.seconds_to_read(len(data))
                deadline = time.monotonic() + allowed if activity == READING else None
        raise _failure(activity, f"it took more than {allowed:.0f} s")
    except (EOFError, ConnectionError):  # On Windows, polling raises BrokenPipeError.
        child.join()
        if has_failed:  # A reader can refuse a file, and then abort as it cleans up.
            return JobResult(ok=False)
        raise _failure(activity, _cause_of_death(child.exitcode or 0)) from None
    finally:
        child.kill()
        child.join()
        receiver.close()


def _work(request: Request, data: bytes, unused_end: Connection, parent: Connection) -> None:
    unused_end.close()  # So that a send fails, and does not block, if the parent is gone.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers it.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if not request.debug:
        silence = os.open(os.devnull, os.O_WRONLY)
        os.dup2(silence, 1)
        os.dup2(silence, 2)
    console = _ChildConsole(parent, len(data))
    try:
        from bf16lower_tools.job import run_job

        result = run_job(request, data, console)
    except Exception as error:
        traceback.print_exc()
        console.restrictions.close()
        failure = _failure(console.activity, f"{type(error).__name__}: {gist(error)}")
        console.log(failure.diagnostic.render(request.name))
        result = JobResult(ok=False)
    parent.send(("result", result))


def _cause_of_death(status: int) -> str:
    if status >= 0:
        return f"native code exited with status {status}"
    if signal.Signals(-status).name == "SIGKILL":
        return "the process was killed, perhaps for lack of memory"
    return f"native code stopped with {signal.Signals(-status).name}"


def _failure(activity: str, cause: str) -> ToolError:
    if "memory" in cause.lower():
        remedy = "use a machine with more memory" + (
            ", or export it again if the file is small" if activity == READING else ""
        )
    elif activity == READING:
        remedy = "the file is probably damaged, so export it again"
    else:
        remedy = "run again with --debug, and report it as a bug if the input is sound"
    return ToolError(f"{activity} failed ({cause}); {remedy}.")


@contextlib.contextmanager
def _memory_cap(extra_bytes: int) -> Iterator[None]:
    if sys.platform != "linux":
        yield
        return
    import resource

    data_pages = int(Path("/proc/self/statm").read_text().split()[5])
    cap = data_pages * resource.getpagesize() + extra_bytes
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY or cap < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
