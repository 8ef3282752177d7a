"""Native code that aborts, hangs or eats memory ends in a message, like any other failure."""

import json
import subprocess
import sys

import pytest

# A stand-in for the job, so that the faults do not depend on bugs in one version of jaxlib.
SCRIPT = """
import json, os, sys, time, types
from bf16lower_tools import limits
from bf16lower_tools import main
from bf16lower_tools.diagnostics import READING
import contextlib, io
from multiprocessing.connection import Connection

FAULTS = {
    "abort": (READING, os.abort),
    "hang": (READING, lambda: time.sleep(600)),
    "memory": (READING, lambda: bytearray(2**32)),
    "late abort": ("running the passes", os.abort),
    "refusal, then abort": (READING, os.abort),
    "bug": ("running the passes", lambda: {}["key"]),
    "broken pipe": ("running the passes", lambda: os._exit(3)),
}

def receive_as_on_windows(pipe):
    return pipe.message

def poll_as_on_windows(pipe, timeout, receive=Connection.recv):
    try:
        pipe.message = receive(pipe)
    except EOFError:
        raise BrokenPipeError(109, "The pipe has been ended") from None
    return True

def run_job(request, data, console):
    activity, fault = FAULTS[name]
    console.begin(activity)
    os.write(2, b"noise from native code")
    if "refusal" in name:
        console.log("<stdin>: error: it is damaged; export it again.")
    fault()

sys.modules["bf16lower_tools.job"] = types.SimpleNamespace(run_job=run_job)
seen = {}
for name in FAULTS:
    limits.seconds_to_read = lambda size: 1 if name == "hang" else 60
    if name == "broken pipe":  # It is the last.
        Connection.poll, Connection.recv = poll_as_on_windows, receive_as_on_windows
    with contextlib.redirect_stderr(io.StringIO()) as messages:
        seen[name] = main.main([]), messages.getvalue()
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        input=b"",
        capture_output=True,
        timeout=120,
        cwd=tmp_path_factory.mktemp("faults"),
    )
    assert done.stderr == b""
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("fault", "cause", "remedy"),
    [
        ("abort", "reading the input failed (native code stopped with SIGABRT)", "export it again"),
        ("hang", "reading the input failed (it took more than 1 s)", "export it again"),
        ("memory", "reading the input failed (MemoryError", "more memory"),
        ("late abort", "running the passes failed (native code stopped with SIGABRT)", "--debug"),
        ("refusal, then abort", "it is damaged", "export it again"),
        ("bug", "running the passes failed (KeyError: 'key')", "--debug"),
        ("broken pipe", "running the passes failed (native code exited with status 3)", "--debug"),
    ],
)
def test_a_fault_becomes_one_message(seen, fault, cause, remedy):
    if fault == "memory" and sys.platform != "linux":
        pytest.skip("memory is capped only on Linux")
    status, messages = seen[fault]
    (line,) = messages.splitlines()
    assert status == 1
    assert line.startswith(f"<stdin>: error: {cause}")
    assert remedy in line
