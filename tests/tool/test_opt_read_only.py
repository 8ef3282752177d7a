"""A file that its owner has made read-only is not replaced, although its folder allows that."""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest
from opt_runner import attempt

from bf16lower import Policy

NOBODY = 65534
MODULE = "func.func @main() { return }"


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory() as folder:  # Only its owner can reach pytest's own.
        os.chmod(folder, 0o777)
        yield Path(folder, "out")


@contextlib.contextmanager
def without_privileges():
    """Root may write to any file."""
    if not hasattr(os, "geteuid") or os.geteuid():
        yield
        return
    try:
        os.seteuid(NOBODY)
    except OSError:
        pytest.skip("root is the only user here")
    try:
        yield
    finally:
        os.seteuid(0)


def save_policy(path):
    try:
        Policy().save(path)
    except PermissionError as error:
        return str(error)
    return ""


def write_module(path):
    run = attempt("-o", path, stdin=MODULE)
    assert run.status == bool(run.messages)
    return run.messages


@pytest.mark.parametrize("write", [save_policy, write_module])
def test_a_read_only_file_is_not_replaced(write, path):
    write(path.with_name("first"))  # Another user may not be able to import what this needs.
    with without_privileges():
        assert write(path) == "" and path.read_text()
        path.write_text("mine")
        path.chmod(0o444)
        refusal = write(path)
    assert str(path) in refusal and "Permission denied" in refusal
    assert path.read_text() == "mine"
