"""One command's work, from the input's bytes to the output's."""

import dataclasses
import itertools
import re
import time
from typing import TypeVar

from jaxlib.mlir import ir

from bf16lower_passes.decisions import Decision, PassError
from bf16lower_passes.declarations import Pass, Pipeline
from bf16lower_passes.exact import Changes
from bf16lower_passes.footprint import Held
from bf16lower_passes.pipeline import Outcome, run_passes
from bf16lower_passes.policy import Policy
from bf16lower_passes.report import Report
from bf16lower_passes.targets import ACCELERATORS
from bf16lower_tools import compat
from bf16lower_tools.arguments import Request
from bf16lower_tools.diagnostics import (
    READING,
    Console,
    Diagnostic,
    JobResult,
    ToolError,
    mismatches,
)
from bf16lower_tools.formats import hlo, signature
from bf16lower_tools.formats.detect import Format, detect
from bf16lower_tools.formats.dialects import run_pipeline
from bf16lower_tools.formats.mlir_errors import UNNAMED_BUFFER, explained
from bf16lower_tools.formats.reading import Input, read_program
from bf16lower_tools.formats.writing import module_text, write_program
from bf16lower_tools.pass_options import StockPass

_SPLIT_LINE = re.compile(r"^[ \t]*// -----(?!-).*$", re.MULTILINE)

Placed = TypeVar("Placed", Decision, Held)


def run_job(request: Request, data: bytes, console: Console) -> JobResult:
    """Do what `request` asks in this process. Messages go to `console`."""
    job = _Job(request, console)
    try:
        console.begin(READING)
        kind, content = detect(data)
        results = [job.run(kind, part) for part in _parts(kind, content, request)]
    except ToolError as error:
        console.log(error.diagnostic.render(request.name))
        return JobResult(ok=False)
    if request.mlir_timing:
        console.log(job.timing_table())
    outputs = [result.output or b"" for result in results]
    separator = b"" if request.report else b"// -----\n"
    return JobResult(
        ok=all(result.ok for result in results),
        output=separator.join(outputs) if any(outputs) else None,
        table="".join(result.table for result in results),
    )


def _parts(kind: Format, content: bytes | str, request: Request) -> list[bytes | str]:
    if not (request.split_input_file and isinstance(content, str)):
        return [content]
    parts = _SPLIT_LINE.split(content)
    # Blank lines stand in for the parts before, so that diagnostics give the file's line numbers.
    starts = itertools.accumulate((part.count("\n") for part in parts), initial=0)
    return ["\n" * start + part for start, part in zip(starts, parts, strict=False)]


class _Job:
    def __init__(self, request: Request, console: Console) -> None:
        self.request = request
        self.console = console
        self.diagnostics: list[Diagnostic] = []
        self.seconds: dict[str, float] = {}
        self.clock = time.perf_counter()

    def run(self, kind: Format, content: bytes | str) -> JobResult:
        self.diagnostics = []
        with compat.make_context() as context, ir.Location.unknown():
            context.allow_unregistered_dialects = self.request.allow_unregistered_dialect
            try:
                result = self.process(kind, content)
            except ToolError as error:
                self.diagnostics.append(error.diagnostic)
                result = JobResult(ok=False)
        if self.request.verify_diagnostics:
            self.diagnostics = mismatches(
                content if isinstance(content, str) else "", self.diagnostics
            )
            result = dataclasses.replace(result, ok=not self.diagnostics)
        for diagnostic in dict.fromkeys(self.diagnostics):
            self.console.log(diagnostic.render(self.request.name))
        return result

    def process(self, kind: Format, content: bytes | str) -> JobResult:
        request = self.request
        self.console.begin(READING)
        needs_values = request.check or not request.report
        program = read_program(kind, content, request.name, needs_values=needs_values)
        if kind == "mlir" and not request.split_input_file and _is_only_comments(str(content)):
            raise ToolError("the input has only comments; give a file that holds a module.")
        self.lap("read")

        self.console.begin("running the passes")
        outcome = self.transform(program.module)
        if not request.report:
            self.diagnostics += [_warning(d) for d in outcome.decisions if d.action == "warning"]

        table, ok = "", True
        if request.check:
            from bf16lower_tools.checking.check import check

            self.console.begin("running the module for --check")
            table, findings = check(program, outcome, request)
            self.diagnostics += findings
            ok = all(finding.severity != "error" for finding in findings)
            self.lap("check")
            if request.output == "-":
                if not request.report:
                    return JobResult(ok, table=table)
                self.console.log(table)
                table = ""

        self.console.begin("writing the output")
        if request.report:
            output = _report(request, outcome).encode()
        else:
            output = write_program(program, outcome, request)
            self.diagnostics += _export_warnings(program, outcome, request)
        self.lap("write")
        return JobResult(ok, output, table)

    def transform(self, module: ir.Module) -> Outcome:
        total = Outcome(module, (), changed=False, key_added=False)
        for _, group in itertools.groupby(self.request.steps, lambda step: isinstance(step, Pass)):
            steps = list(group)
            ours = [step for step in steps if isinstance(step, Pass)]
            stock = [step for step in steps if isinstance(step, StockPass)]
            last = (
                self.run_ours(total.module, ours) if ours else self.run_stock(total.module, stock)
            )
            total = Outcome(
                last.module,
                total.decisions + last.decisions,
                total.changed or last.changed,
                total.key_added or last.key_added,
                total.changes | last.changes,
                last.memory or total.memory,
            )
        return total

    def run_ours(self, module: ir.Module, passes: list[Pass]) -> Outcome:
        try:
            outcome = run_passes(
                module, passes, after_stage=lambda stage, now: self.after(stage.flag(), now)
            )
        except PassError as error:
            raise ToolError(str(error)) from None
        except (RuntimeError, UnicodeDecodeError) as error:
            if not compat.is_decoding_error(error):
                raise
            raise ToolError(
                "a name in the module is not UTF-8; correct it, or export the module again."
            ) from None
        if outcome.key_added:
            hlo.add_key_layout(outcome.module)
        with explained("the passes left invalid IR", "report this as a bug in bf16lower"):
            outcome.module.operation.verify()
        self.lap("verify")
        return outcome

    def run_stock(self, module: ir.Module, passes: list[StockPass]) -> Outcome:
        module = signature.clone(module)  # --check runs the original.
        for stock in passes:
            with explained(f"--{stock.name} failed", "check its options, or leave it out"):
                run_pipeline(module, f"{stock.name}{{{stock.options}}}")
            self.after(stock.name, module)
        return Outcome(
            module, (), changed=True, key_added=False, changes=Changes(has_other_edits=True)
        )

    def after(self, name: str, module: ir.Module) -> None:
        self.lap(name)
        if self.request.mlir_print_ir_after_all:
            text = module_text(module, self.request)
            self.console.log(f"// -----// IR Dump After {name} //----- //\n{text}\n")
            self.lap("print IR")

    def lap(self, name: str) -> None:
        started, self.clock = self.clock, time.perf_counter()
        self.seconds[name] = self.seconds.get(name, 0) + self.clock - started

    def timing_table(self) -> str:
        total = sum(self.seconds.values()) or 1e-9
        rows = [*self.seconds.items(), ("Total", total)]
        lines = [f"{time:10.4f} ({time / total:6.1%})  {name}\n" for name, time in rows]
        return "Execution time report\n  ----Wall Time----  ----Name----\n" + "".join(lines)


def _is_only_comments(text: str) -> bool:
    return not re.search(r"^[ \t]*(?!//)\S", text, re.MULTILINE)


def _warning(decision: Decision) -> Diagnostic:
    reason = decision.reason.rstrip(".")
    text = f"{decision.path}: {reason}" if decision.path else reason
    text += f"; {decision.remedy.rstrip('.')}." if decision.remedy else "."
    if not (source := decision.source):
        return Diagnostic("warning", text)
    file = "" if source.file == UNNAMED_BUFFER else source.file
    return Diagnostic("warning", text, file, source.line, source.column)


def _export_warnings(program: Input, outcome: Outcome, request: Request) -> list[Diagnostic]:
    if request.emit != "jax-export" or program.exported is None or not outcome.changed:
        return []
    messages = []
    if program.exported.has_vjp():
        messages.append(
            "the export's derivative belongs to the old module, and is dropped; export the "
            "gradient as a function of its own."
        )
    narrowed = any(decision.action == "narrowed" for decision in outcome.decisions)
    if narrowed and "cpu" in program.exported.platforms and request.target in ACCELERATORS:
        messages.append(
            f"this export can run on a CPU, where matmuls narrowed for a {request.target} may be "
            "slow or fail; pass target=cpu or target=cpu-bf16 if it will."
        )
    return [Diagnostic("warning", message) for message in messages]


def _report(request: Request, outcome: Outcome) -> str:
    policy = None
    if len(request.steps) == 1 and isinstance(pipeline := request.steps[0], Pipeline):
        names = [
            field.name for field in dataclasses.fields(Policy) if hasattr(pipeline, field.name)
        ]
        policy = Policy(**{name: getattr(pipeline, name) for name in names})
    named = tuple(_with_file_name(decision, request.name) for decision in outcome.decisions)
    if memory := outcome.memory:
        largest = tuple(_with_file_name(held, request.name) for held in memory.largest)
        memory = dataclasses.replace(memory, largest=largest)
    report = Report(request.name, policy, request.target, named, memory=memory)
    render = {"text": report.__str__, "json": report.to_json, "html": report.to_html}
    return render[request.report or "text"]().rstrip("\n") + "\n"


def _with_file_name(entry: Placed, name: str) -> Placed:
    if entry.source and entry.source.file == UNNAMED_BUFFER:
        return dataclasses.replace(entry, source=dataclasses.replace(entry.source, file=name))
    return entry
