"""What the passes changed in one program, what they declined, and why."""

import dataclasses
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from bf16lower_passes.decisions import Action, Decision, NextStep, Source
from bf16lower_passes.files import write_atomically
from bf16lower_passes.footprint import Footprint, Held
from bf16lower_passes.policy import Policy, stored_fields
from bf16lower_passes.report.html import render_fragment, render_page
from bf16lower_passes.report.summary import Contents, Totals
from bf16lower_passes.report.text import render_text

FORMAT = "bf16lower-report"
FORMAT_VERSION = 1


@dataclass(frozen=True, repr=False)
class Report(Contents):
    """The decisions made for one signature of a function. It prints as one screen.

    Attributes:
        name: the function, or the file that the module came from.
        policy: the policy in force, or None where passes were chosen one by one.
        target: the hardware that the decisions were made for.
        decisions: everything that was changed or declined, in the order of the passes.
        check: whether and how the result was checked against f32. Empty for a module on disk.
        memory: what one call takes on one device. None unless `--bf16-fit-memory` ran.
        next_steps: the changes that would save most, best first. Only `step.report` looks for them.
    """

    @classmethod
    def combined(cls, reports: Sequence["Report"]) -> "Report":
        """The last of `reports`, with the decisions of the functions that are nested in it."""
        decisions = tuple(each for report in reversed(reports) for each in report.decisions)
        return dataclasses.replace(reports[-1], decisions=decisions)

    @property
    def narrowed_share(self) -> float:
        """The share of matmul and convolution FLOPs with narrow operands; 0 if there are none."""
        return Totals.of(self.decisions).narrowed_share

    @property
    def regions_widened(self) -> int:
        """How many regions of fragile 16-bit code now run in f32."""
        return Totals.of(self.decisions).regions_widened

    @property
    def wire_bytes_before(self) -> int:
        """The bytes that one device sends in one call of the program as it was written."""
        return Totals.of(self.decisions).wire_bytes_before

    @property
    def wire_bytes_after(self) -> int:
        """The bytes that one device sends in one call of the lowered program."""
        return Totals.of(self.decisions).wire_bytes_after

    def __repr__(self) -> str:
        return self.to_text()

    def to_text(self, full: bool = False) -> str:
        """One screen of text or, with `full`, every decision and its op identifier."""
        return render_text(self, full=full)

    def to_html(self) -> str:
        """A page that shows the decisions beside the source lines, and loads nothing."""
        return render_page(self.name, [self])

    def _repr_html_(self) -> str:
        return render_fragment(self)

    def to_json(self) -> str:
        """Versioned JSON with the totals and every decision."""
        totals, steps = Totals.of(self.decisions), self.next_steps
        document = {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "name": self.name,
            "policy": None if self.policy is None else stored_fields(self.policy),
            "target": self.target,
            "check": self.check,
            "totals": {
                "narrowed_share": totals.narrowed_share,
                **dataclasses.asdict(totals),
                "state": self.state,
            },
            **({"memory": dataclasses.asdict(self.memory)} if self.memory else {}),
            **({"next_steps": list(map(dataclasses.asdict, steps))} if steps else {}),
            "decisions": [dataclasses.asdict(decision) for decision in self.decisions],
        }
        return json.dumps(document, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Report":
        """Read what `to_json` wrote."""
        remedy = "pass the text that Report.to_json gives"
        try:
            document = json.loads(text)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"This report is not JSON ({error}); {remedy}.") from None
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError(f"This JSON is not a report; {remedy}.")
        if type(document.get("version")) is not int:
            raise ValueError(f"This report has no version number; {remedy}.")
        if document["version"] != FORMAT_VERSION:
            raise ValueError(
                f"This report has format version {document.get('version')}, but this bf16lower "
                f"reads version {FORMAT_VERSION}; upgrade bf16lower."
            )
        try:
            policy = document["policy"]
            return cls(
                name=_checked("name", document["name"], str),
                policy=None if policy is None else Policy(**policy),
                target=_checked("target", document["target"], str),
                decisions=tuple(map(_read_decision, document["decisions"])),
                check=_checked("check", document.get("check", ""), str),
                memory=_read_memory(document.get("memory")),
                next_steps=tuple(
                    _read_record(NextStep, _checked("a step", each, dict))
                    for each in document.get("next_steps", ())
                ),
            )
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise ValueError(f"This report is damaged ({cause}); {remedy}.") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole report as `.html`, `.json` or `.txt`, by the extension of `path`."""
        match Path(path).suffix.lower():
            case ".html" | ".htm":
                text = self.to_html()
            case ".json":
                text = self.to_json()
            case ".txt":
                text = self.to_text(full=True)
            case _:
                raise ValueError(
                    f"The name {os.fspath(path)!r} does not say which form to save; "
                    "end it in .html, .json or .txt."
                )
        write_atomically(path, (text + "\n").encode(errors="backslashreplace"))


def _checked(name: str, value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{name} cannot be {value!r}")
    return value


def _read_record(kind: Any, entry: Any) -> Any:
    """Fields that a later release adds to version 1 are skipped."""
    types = {field.name: field.type for field in dataclasses.fields(kind)} | {"action": str}
    known = {name: value for name, value in entry.items() if name in types}
    return kind(**{name: _checked(name, value, types[name]) for name, value in known.items()})


def _with_sources(entry: Any) -> Any:
    return _checked("an entry", entry, dict) | {
        name: _read_record(Source, _checked(name, entry[name], dict))
        for name in ("source", "library_source")
        if entry.get(name) is not None
    }


def _read_decision(entry: Any) -> Decision:
    decision: Decision = _read_record(Decision, _with_sources(_checked("a decision", entry, dict)))
    if decision.action not in get_args(Action):
        raise ValueError(f"action cannot be {decision.action!r}")
    return decision


def _read_memory(entry: Any) -> Footprint | None:
    if entry is None:
        return None
    rest = dict(_checked("memory", entry, dict))
    lists = {
        name: tuple(_checked(name, size, int) for size in rest.pop(name))
        for name in ("live_before", "live")
    }
    largest = tuple(_read_record(Held, _with_sources(each)) for each in rest.pop("largest"))
    memory: Footprint = _read_record(Footprint, rest)
    return dataclasses.replace(memory, largest=largest, **lists)  # type: ignore[arg-type]
