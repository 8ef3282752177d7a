"""A short run of the readers' fuzz."""

import subprocess
import sys
from pathlib import Path

from bf16lower_tools.formats.detect import FORMATS


def test_mutated_inputs_neither_crash_nor_hang():
    script = Path(__file__).with_name("fuzz_readers.py")
    done = subprocess.run(
        [sys.executable, script, "--count=15"], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert [line.partition(":")[0] for line in done.stdout.splitlines()] == list(FORMATS)
