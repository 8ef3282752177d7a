"""The entry point: read the input's bytes, have a child process do the job, write the output."""

import os
import signal
import sys
from collections.abc import Sequence
from typing import BinaryIO

from bf16lower_passes.files import write_atomically
from bf16lower_tools import limits
from bf16lower_tools.arguments import Request, help_text, parse_arguments
from bf16lower_tools.diagnostics import PROGRAM, ToolError
from bf16lower_tools.isolation import run_isolated

_CHUNK_BYTES = 2**24


def main(argv: Sequence[str] | None = None) -> int:
    subject = PROGRAM
    # Exiting by an exception also ends the child.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        request = parse_arguments(sys.argv[1:] if argv is None else argv)
        if request.help or request.version:
            _write("-", (help_text() if request.help else _version_text()).encode())
            return 0
        _check_destination(request)
        subject = request.name
        return _run(request)
    except ToolError as error:
        sys.stderr.write(error.diagnostic.render(subject))
        return 1
    except BrokenPipeError:
        # The reader has what it wanted. Python must not complain again as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, previous)


def _run(request: Request) -> int:
    result = run_isolated(request, _read(request.input))
    if result.output is not None and (result.ok or request.output == "-"):
        _write(request.output, result.output)
    if result.table:
        try:
            _write("-", result.table.encode())
        except BrokenPipeError:
            if result.ok:
                raise
    return 0 if result.ok else 1


def _check_destination(request: Request) -> None:
    """Refuse now what would otherwise fail only after the work is done."""
    if request.output == "-":
        is_binary = request.emit not in ("mlir", "hlo")
        if is_binary and request.check:
            raise ToolError("--check prints its table in place of the IR; name a file with -o.")
        if is_binary and sys.stdout and sys.stdout.isatty():
            raise ToolError(f"--emit={request.emit} is binary; name a file with -o.")
    elif os.path.isdir(request.output):
        raise ToolError("the output is a directory; name a file in it.", request.output)
    elif not os.path.isdir(os.path.dirname(request.output) or "."):
        raise ToolError("the output's directory does not exist; create it first.", request.output)


def _read(path: str) -> bytes:
    if os.path.isdir(path):
        raise ToolError("the input is a directory; name one file in it.")
    try:
        if path == "-":
            return _read_stream(sys.stdin.buffer) if sys.stdin else b""
        with open(path, "rb") as file:
            limits.check_size(os.fstat(file.fileno()).st_size)
            return _read_stream(file)
    except OSError as error:
        raise ToolError(f"cannot read the input ({error.strerror}); check the path.") from None
    except MemoryError:
        raise ToolError("the input does not fit in memory; use a larger machine.") from None


def _read_stream(stream: BinaryIO) -> bytes:
    chunks: list[bytes] = []
    size = 0
    while chunk := stream.read(_CHUNK_BYTES):
        size += len(chunk)
        limits.check_size(size)
        chunks.append(chunk)
        # A short read is the end: a terminal would wait for a second one. No format starts with
        # eight zeros, so a device that gives nothing else need not be read to the limit.
        if len(chunk) < _CHUNK_BYTES or chunks[0].startswith(bytes(8)):
            break
    return b"".join(chunks)


def _write(path: str, data: bytes) -> None:
    try:
        if path != "-":
            write_atomically(path, data)
        elif sys.stdout:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        if path == "-":
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        message = f"cannot write the output ({error.strerror}); name another file with -o."
        raise ToolError(message, "<stdout>" if path == "-" else path) from None


def _version_text() -> str:
    from importlib.metadata import version

    from jaxlib.mlir.dialects import stablehlo

    libraries = f"jaxlib {version('jaxlib')}, StableHLO {stablehlo.get_current_version()}"
    return f"{PROGRAM} {version('bf16lower')} ({libraries})\n"
