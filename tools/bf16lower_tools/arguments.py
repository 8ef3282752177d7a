"""The command line. Nothing here imports JAX or MLIR, so `--help` answers at once."""

import argparse
import dataclasses
import difflib
import inspect
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from bf16lower_passes.declarations import Pipeline
from bf16lower_passes.policy import Policy, suggest
from bf16lower_tools.diagnostics import PROGRAM, ToolError
from bf16lower_tools.formats.detect import FORMATS, Format
from bf16lower_tools.pass_options import (
    DECLARED,
    STOCK,
    Step,
    build_step,
    default_text,
    split_pipeline,
    value_syntax,
)

REPORTS = ("text", "json", "html")


def _flag(text: str, value: str | None = None, default: Any = None) -> Any:
    """`value` names what follows the flag. A switch has none."""
    text += f" (default: {default})" if default else ""
    return dataclasses.field(default=default if value else False, metadata={"flag": (value, text)})


@dataclass(frozen=True)
class Request:
    """What one command asks for."""

    input: str = "-"
    output: str = "-"
    steps: tuple[Step, ...] = ()
    emit: Format = _flag(f"the output's format: {', '.join(FORMATS)}", "FORMAT", "mlir")
    report: str | None = _flag(
        "print the decisions in place of the IR; --report alone is text", "text|json|html"
    )
    check: bool = _flag("run the module before and after, and print each result's error")
    inputs: str | None = _flag(
        "the arguments for --check (default: seeded random ones)", "FILE.npz"
    )
    tolerance: float = _flag("the largest error that --check accepts", "X", 0.02)
    split_input_file: bool = _flag("treat the text between '// -----' lines as separate inputs")
    verify_diagnostics: bool = _flag("match diagnostics with the input's expected-* comments")
    allow_unregistered_dialect: bool = _flag("accept generic ops of unknown dialects")
    mlir_print_op_generic: bool = _flag("print ops in the generic form")
    mlir_print_debuginfo: bool = _flag("print locations")
    mlir_print_local_scope: bool = _flag("print locations and attributes in place, not as aliases")
    mlir_print_ir_after_all: bool = _flag("print the IR on standard error after each pass")
    mlir_timing: bool = _flag("print the time of each step on standard error")
    debug: bool = _flag("show tracebacks and XLA's own log")
    version: bool = _flag("print the versions of bf16lower, jaxlib and StableHLO")
    help: bool = _flag("print this")

    @property
    def name(self) -> str:
        """The input, as diagnostics call it."""
        return "<stdin>" if self.input == "-" else self.input.encode(errors="replace").decode()

    @property
    def target(self) -> str:
        """The target of the last pass that has one."""
        targets = [step.target for step in self.steps if hasattr(step, "target")]
        return targets[-1] if targets else Pipeline.target


# For each flag, the name of its value and its help. The first three are read into other fields.
_FLAGS: dict[str, tuple[str | None, str]] = {
    "pass-pipeline": ("TEXT", "passes, like 'builtin.module(bf16-autocast{matmul=all},cse)'"),
    "policy": ("FILE", "a saved Policy, which gives the defaults of the passes' options"),
    "emit-bytecode": (None, "the same as --emit=bytecode"),
} | {
    f.name.replace("_", "-"): f.metadata["flag"] for f in dataclasses.fields(Request) if f.metadata
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ToolError(f"{message}; see {PROGRAM} --help.")


def parse_arguments(argv: Sequence[str]) -> Request:
    files, words, passes = _sort_words(argv)
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("-o", dest="output")
    for name, (value, _) in _FLAGS.items():
        parser.add_argument(f"--{name}", action="store" if value else "store_true")
    given = vars(parser.parse_args(words))

    if len(files) > 1:
        raise ToolError(
            f"there is one input, but {files[0]!r} and {files[1]!r} were both given; name the "
            "output with -o, and quote a pass's options, as in --bf16-pipeline='a=1 b=2'."
        )
    if given.pop("emit_bytecode", False) and given.setdefault("emit", "bytecode") != "bytecode":
        raise ToolError(f"--emit-bytecode contradicts --emit={given['emit']}; drop one.")
    for name, choices in (("emit", FORMATS), ("report", REPORTS)):
        if name in given and given[name] not in choices:
            raise ToolError(f"--{name} cannot be {given[name]!r}; {suggest(given[name], choices)}.")
    for name in ("inputs", "tolerance"):
        if name in given and "check" not in given:
            raise ToolError(f"--{name} belongs to --check; add --check.")
    if "tolerance" in given:
        given["tolerance"] = _tolerance(given["tolerance"])
    if "report" in given and "emit" in given:
        raise ToolError("--report prints in place of the IR; drop --report or --emit.")
    if "split_input_file" in given and given.get("emit", "mlir") not in ("mlir", "hlo"):
        raise ToolError(
            f"--split-input-file cannot join {given['emit']} outputs; emit mlir or hlo."
        )

    policy = _load_policy(given.pop("policy")) if "policy" in given else None
    if not passes and (policy or "report" in given or "check" in given):
        passes = [(Pipeline.flag(), "")]
    steps = tuple(build_step(name, options, policy) for name, options in passes)
    return Request(input=files[0] if files else "-", steps=steps, **given)


def _sort_words(argv: Sequence[str]) -> tuple[list[str], list[str], list[tuple[str, str]]]:
    """The files, the flags as argparse wants them spelled, and the passes in order."""
    files: list[str] = []
    words: list[str] = []
    passes: list[tuple[str, str]] = []
    rest = iter(argv)
    for word in rest:
        # As in mlir-opt, one dash is as good as two.
        name, has_value, value = word.lstrip("-").partition("=")
        if word == "--":
            files += rest
        elif word == "-" or not word.startswith("-"):
            files.append(word)
        elif name in DECLARED or name in STOCK:
            passes.append((name, value))
        elif name == "report":
            words.append(f"--report={value if has_value else 'text'}")
        elif name == "h":
            words.append("--help")
        elif name == "o" or (name in _FLAGS and _FLAGS[name][0]):
            value = value if has_value else next(rest, "")
            if not value or (not has_value and value.startswith("--")):
                raise ToolError(f"{word.rstrip('=')} needs a value; see {PROGRAM} --help.")
            if name == "pass-pipeline":
                passes += split_pipeline(value)
            else:
                words.append(f"-o={value}" if name == "o" else f"--{name}={value}")
        elif name in _FLAGS:
            words.append(f"--{name}{has_value}{value}")
        else:
            raise ToolError(f"there is no pass or flag --{name}; {_nearest_flag(name)}.")
    return files, words, passes


def _nearest_flag(name: str) -> str:
    if name.replace("-", "_") in (field.name for field in dataclasses.fields(Pipeline)):
        return f"it is an option of a pass, so write --{Pipeline.flag()}='{name}=...'"
    nearest = difflib.get_close_matches(name, [*DECLARED, *STOCK, *_FLAGS], n=1, cutoff=0.5)
    return f"the nearest is --{nearest[0]}" if nearest else f"see {PROGRAM} --help"


def _tolerance(text: str) -> float:
    try:
        tolerance = float(text)
    except ValueError:
        tolerance = math.nan
    if not tolerance >= 0:
        raise ToolError(f"--tolerance cannot be {text!r}; use a number, 0 or more, like 0.01.")
    return tolerance


def _load_policy(path: str) -> Policy:
    try:
        return Policy.load(path)
    except OSError as error:
        remedy = "name a file that Policy.save wrote"
        raise ToolError(f"cannot read the policy ({error.strerror}); {remedy}.", path) from None
    except ValueError as error:
        raise ToolError(str(error)) from None


def help_text() -> str:
    lines = [
        f"usage: {PROGRAM} [INPUT] [-o OUTPUT] [passes] [flags]",
        "",
        "Run bf16lower's passes on MLIR text or bytecode, a StableHLO portable artifact, HLO text",
        "or a proto, or a serialized jax.export. INPUT and OUTPUT default to -, the standard",
        "streams. --policy, --report and --check imply --bf16-pipeline if no pass is named.",
        "",
        "passes, which run in the order given, as --pass or --pass='option=value option=value':",
    ]
    for name, kind in DECLARED.items():
        lines += _entry(f"--{name}", inspect.cleandoc(kind.__doc__ or ""))
        for field in dataclasses.fields(kind):
            default = default_text(field.default)
            text = field.metadata["help"] + (f" (default: {default})" if default else "")
            lines += _entry(f"    {field.name}={value_syntax(field.type)}", text)
    lines += ["", "MLIR's own passes:"]
    for name, text in STOCK.items():
        lines += _entry(f"--{name}", text)
    lines += ["", "flags:", *_entry("-o OUTPUT", "write here, whole or not at all; may be INPUT")]
    for name, (value, text) in _FLAGS.items():
        lines += _entry(f"--{name}={value}" if value else f"--{name}", text)
    return "\n".join(lines) + "\n"


def _entry(term: str, text: str) -> list[str]:
    margin = 42
    first, *rest = textwrap.wrap(" ".join(text.split()), 100 - margin)
    return [f"  {term} ".ljust(margin) + first, *(" " * margin + line for line in rest)]
