"""How large and how deeply nested an input may be. Real models stay far below these."""

import itertools
import re

from bf16lower_tools.diagnostics import ToolError

MAX_INPUT_BYTES = 4 * 2**30
MAX_BRACKET_DEPTH = 1000  # The native parsers recurse, and overflow the stack some way past this.
MAX_REGION_DEPTH = 100

_NOT_SYNTAX = re.compile(rb'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"|//[^\n]*|->|<=')
_OTHER_BYTES = bytes(byte for byte in range(256) if byte not in b"([{<>}])")
_STEPS = bytes.maketrans(b"([{<>}])", b"\x01" * 4 + b"\xff" * 4)


def seconds_to_read(size: int) -> float:
    """Past this, a parser is taken to be stuck on a damaged file."""
    return 20 + size / 2**20


def memory_to_read(size: int) -> int:
    """Past this, a parser is taken to be following a damaged length."""
    return 2 * 2**30 + 100 * size


def check_size(size: int) -> None:
    if size > MAX_INPUT_BYTES:
        raise ToolError(
            f"the input is past the limit of {MAX_INPUT_BYTES // 2**30} GiB; export the weights "
            "as arguments, not as constants."
        )


def check_brackets(text: str) -> None:
    steps = _NOT_SYNTAX.sub(b"", text.encode()).translate(_STEPS, _OTHER_BYTES)
    if max(itertools.accumulate(memoryview(steps).cast("b")), default=0) > MAX_BRACKET_DEPTH:
        raise ToolError(
            f"brackets nest past the limit of {MAX_BRACKET_DEPTH} levels; flatten the program, "
            "or export it again if the file is damaged."
        )


def check_region_depth(depth: int) -> None:
    if depth > MAX_REGION_DEPTH:
        raise ToolError(
            f"regions nest past the limit of {MAX_REGION_DEPTH} levels; flatten the program's "
            "loops and branches."
        )
