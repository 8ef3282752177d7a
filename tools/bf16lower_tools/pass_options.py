"""Passes from their spelling on the command line: `name=value` options, and pipelines."""

import dataclasses
import re
import shlex
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

from bf16lower_passes.budgets import Budget, as_budget
from bf16lower_passes.declarations import PASSES, Pass
from bf16lower_passes.policy import Policy, suggest
from bf16lower_tools.diagnostics import ToolError

DECLARED = {kind.flag(): kind for kind in PASSES}
STOCK = {
    "canonicalize": "fold constants and simplify",
    "cse": "merge repeated ops",
    "inline": "inline calls",
    "strip-debuginfo": "drop locations",
    "symbol-dce": "drop private functions that nothing calls",
}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_ANCHOR = re.compile(r"\s*(?:builtin\.module|func\.func|any)\s*\(")
_ELEMENT = re.compile(
    r"""\s*([\w.-]+)\s*(?:\{((?:"[^"]*"|'[^']*'|\{[^{}]*\}|[^{}"'])*)\})?\s*(?=[,)]|$)"""
)
_SEPARATOR = re.compile(r"\s*[,)]\s*")


@dataclass(frozen=True)
class StockPass:
    """One of MLIR's own passes."""

    name: str
    options: str = ""


Step = Pass | StockPass


def build_step(name: str, options: str, policy: Policy | None) -> Step:
    """The pass of this name. `policy` gives the options that `options` leaves out."""
    if name in STOCK:
        return StockPass(name, options)
    if name not in DECLARED:
        raise ToolError(f"there is no pass {name!r}; {suggest(name, [*DECLARED, *STOCK])}.")
    fields = {field.name: field for field in dataclasses.fields(DECLARED[name])}
    values = {key: getattr(policy, key) for key in fields if policy and hasattr(policy, key)}
    for word in _words(name, options):
        spelled, has_value, text = word.partition("=")
        key = spelled.replace("-", "_")
        if key not in fields:
            raise ToolError(f"--{name} has no option {spelled!r}; {suggest(key, fields)}.")
        kind = fields[key].type
        if not has_value and kind is not bool:
            raise ToolError(f"--{name}'s {key} needs a value; write {key}={value_syntax(kind)}.")
        if any(f",{other}=" in text for other in fields):
            raise ToolError(
                f"--{name}'s options are separated by spaces; quote them, as in --{name}='a=1 b=2'."
            )
        values[key] = _value(f"--{name}'s {key}", text if has_value else "true", kind)
    return DECLARED[name](**values)


def split_pipeline(text: str) -> list[tuple[str, str]]:
    """The names and options in `builtin.module(a{x=1},b)`. Every pass runs on the whole module."""
    found: list[tuple[str, str]] = []
    at = depth = 0
    while at < len(text) and depth >= 0:
        if match := _ANCHOR.match(text, at):
            depth += 1
        elif match := _SEPARATOR.match(text, at):
            depth -= ")" in match[0]
        elif match := _ELEMENT.match(text, at):
            found.append((match[1], match[2] or ""))
        else:
            break
        at = match.end()
    if depth or text[at:].strip():
        raise ToolError(
            f"--pass-pipeline cannot be read past character {at}; write it like "
            "'builtin.module(bf16-autocast{matmul=all},cse)'."
        )
    return found


def value_syntax(kind: Any) -> str:
    """How a value of an option's type is written."""
    if kind == Budget:
        return "SIZE|auto|min|off"
    kind = _without_none(kind)
    if get_origin(kind) is Literal:
        return "|".join(get_args(kind))
    if get_origin(kind) is tuple:
        return value_syntax(get_args(kind)[0]) + ",..."
    return {bool: "true|false", int: "N", str: "TEXT"}[kind]


def default_text(value: object) -> str:
    """An option's default as it is written, or nothing where it is unset."""
    return "" if value is None or value == () else str(value).lower()


def _words(name: str, options: str) -> list[str]:
    lexer = shlex.shlex(options, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = lexer.escape = ""  # Op identifiers hold a "#".
    try:
        return list(lexer)
    except ValueError:
        raise ToolError(f"--{name}'s options have an open quote; close it.") from None


def _without_none(kind: Any) -> Any:
    return get_args(kind)[0] if type(None) in get_args(kind) else kind


def _value(option: str, text: str, kind: Any) -> Any:
    if kind == Budget:
        try:
            return as_budget(text, option)
        except ValueError as error:
            raise ToolError(str(error)) from None
    kind = _without_none(kind)
    if get_origin(kind) is tuple:
        entries = text.removeprefix("{").removesuffix("}").split(",")
        return tuple(_value(option, entry.strip(), get_args(kind)[0]) for entry in entries if entry)
    if get_origin(kind) is Literal and text not in get_args(kind):
        raise ToolError(f"{option} cannot be {text!r}; {suggest(text, get_args(kind))}.")
    if kind is bool:
        if text.lower() not in _BOOLEANS:
            raise ToolError(f"{option} cannot be {text!r}; use true or false.")
        return _BOOLEANS[text.lower()]
    if kind is int:
        if not re.fullmatch(r"[0-9]{1,19}", text):
            raise ToolError(f"{option} cannot be {text!r}; use a whole number, 0 or more.")
        return int(text)
    return text
