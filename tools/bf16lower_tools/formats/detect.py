"""Tell an input's format by its content, and decode text however it was saved."""

import json
import re
from typing import Literal, get_args

from bf16lower_tools.diagnostics import ToolError

Format = Literal["mlir", "bytecode", "portable", "hlo", "hlo-proto", "jax-export"]
FORMATS: tuple[Format, ...] = get_args(Format)

HEAD_BYTES = 4096
_MLIR_MAGIC = b"ML\xefR"
_PORTABLE = re.compile(_MLIR_MAGIC + rb".StableHLO_v(\d{1,9})\.(\d{1,9})\.(\d{1,9})\0", re.DOTALL)
_HLO_START = re.compile(r"^[ \t]*(?:HloModule|ENTRY)\s", re.MULTILINE)
_CONTROL = re.compile(r"[\0-\x08\x0e-\x19\x1b-\x1f]")
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9")
_LENGTH_DELIMITED = 2


def detect(data: bytes) -> tuple[Format, bytes | str]:
    """The format, with the text decoded or the binary unwrapped."""
    if data.startswith(_MLIR_MAGIC):
        return ("portable" if _PORTABLE.match(data) else "bytecode"), data
    if data.startswith(_ARCHIVES):
        raise ToolError("this is a compressed file or an archive; unpack it first.")
    if proto := _hlo_module_proto(data):
        return "hlo-proto", proto
    # A flatbuffer has no magic, but begins with a small offset, and an export holds an artifact.
    if data[2:4] == b"\0\0" and _PORTABLE.search(data):
        return "jax-export", data
    text = _decode(data)
    if re.match(r"ML.{1,3}R\s", text):
        raise ToolError(
            "this is MLIR bytecode that was saved as text, which damages it; write it with -o, "
            "not with a shell's redirection."
        )
    if _CONTROL.search(text, 0, HEAD_BYTES):
        raise ToolError(
            "this is not MLIR, a StableHLO artifact, HLO or a serialized jax.export, or it is "
            "cut short; export the module again."
        )
    if not text.strip():
        raise ToolError("the input is empty; give a file that holds a module.")
    if text.startswith("version https://git-lfs"):
        raise ToolError("this is a Git LFS pointer, not the file itself; run `git lfs pull`.")
    return ("hlo" if _HLO_START.search(text) else "mlir"), text


def artifact_version(data: bytes) -> tuple[int, ...]:
    match = _PORTABLE.match(data)
    if not match:
        raise ToolError("the StableHLO artifact has a damaged header; export the module again.")
    return tuple(map(int, match.groups()))


def _decode(data: bytes) -> str:
    # IR begins with ASCII, as JSON does. Only its names and comments hold anything else.
    text = data.decode(json.detect_encoding(data), errors="replace")
    text = text.lstrip("\ufeff").rstrip("\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _hlo_module_proto(data: bytes) -> bytes | None:
    """The HloModuleProto, which XLA's dumps wrap in an HloProto, and that in an HloSnapshot."""
    message = memoryview(data)
    for _ in range(3):
        fields = _proto_fields(message)
        if 1 not in fields:
            break
        # A module's first field is its name, and a wrapper's is what it wraps.
        if fields.keys() >= {2, 3, 4} and not _proto_fields(fields[1]).keys() >= {1}:
            return bytes(message)
        message = fields[1]
    return None


def _proto_fields(message: memoryview) -> dict[int, memoryview]:
    """A protobuf message's length-delimited fields by number; none if it is not a message."""
    fields: dict[int, memoryview] = {}
    at = 0
    try:
        while at < len(message):
            tag, at = _varint(message, at)
            if tag & 7 == 0:
                _, at = _varint(message, at)
            elif tag & 7 == _LENGTH_DELIMITED:
                size, at = _varint(message, at)
                fields.setdefault(tag >> 3, message[at : at + size])
                at += size
            else:
                return {}
            if 1 not in fields:
                return {}
    except IndexError:
        return {}
    return fields if at == len(message) else {}


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        value |= (message[at + count] & 0x7F) << 7 * count
        if message[at + count] < 0x80:
            return value, at + count + 1
    raise IndexError(at)
