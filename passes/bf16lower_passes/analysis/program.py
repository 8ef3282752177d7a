"""A module as the passes see it: its graph, its entry points, and the decisions so far."""

import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from jaxlib.mlir import ir

from bf16lower_passes.analysis.scalars import Scalars
from bf16lower_passes.decisions import Action, Decision
from bf16lower_passes.ir import locations
from bf16lower_passes.ir.editor import Editor
from bf16lower_passes.ir.inlining import inline_calls
from bf16lower_passes.ir.nodes import Block, Node, Value
from bf16lower_passes.ir.op_table import Role

Analysis = TypeVar("Analysis")


@dataclass(frozen=True)
class Caller:
    """What the decorator knows about a function, and its IR does not say."""

    name: str
    seed: int = 0
    # "given": the last argument is the key, followed by this device's index along each of
    # `manual_axes`. "missing": there is none. "outer": an enclosing decorator will round.
    key: Literal["given", "missing", "outer"] = "missing"
    lanes: int = 0  # How many leading axes `vmap` may have added to the results.
    scalars: tuple[int, ...] = ()  # The arguments that are one number in each lane.
    manual_axes: tuple[str, ...] = ()  # Those of an enclosing `shard_map`.
    varying: tuple[frozenset[str], ...] = ()  # For each argument, the axes along which it differs.
    id_prefix: str = ""
    hides_shardings: bool = False  # An enclosing trace will decide how some argument is sharded.


@dataclass(frozen=True)
class Entry:
    """A function that is called from outside."""

    name: str
    body: Block

    @property
    def results(self) -> list[Value]:
        return self.body.terminator.inputs

    def argument_path(self, index: int) -> str:
        return locations.name_of(self.body.arguments[index].handle.location) or f"%arg{index}"

    def result_path(self, index: int) -> str:
        path = self.attribute("res_attrs", index, "jax.result_info")
        return f"result[{index}]" if path is None else str(path.value)

    def attribute(self, kind: str, index: int, name: str) -> Any:
        attributes = self.body.handle.owner.attributes
        if kind in attributes and name in attributes[kind][index]:
            return attributes[kind][index][name]
        return None


class Program(Editor):
    def __init__(self, module: ir.Module, caller: Caller | None = None) -> None:
        entries = inline_calls(module)
        super().__init__(module)
        self.caller = caller
        self.entries = [Entry(n, body) for n, body in self.functions.items() if n in entries]
        self.decisions: list[Decision] = []
        self.stage = ""
        self.key_added = False
        self.rounded_results: set[Node] = set()  # Contractions that autocast gave a bf16 result.
        self.kernels: dict[Any, ir.Module] = {}
        self.matched_patterns: set[str] = set()
        self._analyses: dict[Any, tuple[int, Any]] = {}
        numbers = caller.scalars if caller else ()
        self._lane_scalars = tuple(self.entries[0].body.arguments[n] for n in numbers)
        self.ids = self._number_contractions()

    def analysis(self, compute: Callable[..., Analysis], *arguments: Any) -> Analysis:
        """`compute(self, *arguments)`, computed again only after an edit."""
        key = (compute, arguments)
        if key not in self._analyses or self._analyses[key][0] != self.version:
            self._analyses[key] = (self.version, compute(self, *arguments))
        result: Analysis = self._analyses[key][1]
        return result

    @property
    def scalars(self) -> Scalars:
        return self.analysis(Scalars, self._lane_scalars)

    def has_dtype(self, dtypes: Iterable[str]) -> bool:
        wanted = frozenset(dtypes)
        return any(value.dtype in wanted for value in self.values.values())

    def record(self, action: Action, node: Node | None, reason: str, **details: Any) -> None:
        where: dict[str, Any] = {"op": ""}
        if node is not None:
            location = node.op.location
            where = {
                "op": node.name,
                "id": self.ids.get(node, ""),
                "scope": locations.scope_of(location).replace(f"{locations.SETTLED_SCOPE}/", ""),
                "source": locations.source_of(location),
            }
        self.decisions.append(Decision(self.stage, action, reason=reason, **(where | details)))

    def _number_contractions(self) -> dict[Node, str]:
        """Identifiers count contractions in program order, so they do not depend on shapes."""
        counts: Counter[str] = Counter()
        prefix = self.caller.id_prefix if self.caller else ""
        ids = {}
        for node in self.with_role(Role.CONTRACTION):
            kind = "conv" if "conv" in node.name else "matmul"
            ids[node] = f"{prefix}{kind}#{counts[kind]}"
            counts[kind] += 1
        return ids


class Keep:
    """Tells which ops the user has put out of reach."""

    def __init__(self, program: Program, patterns: tuple[str, ...]) -> None:
        self._program = program
        self._ids = frozenset(patterns)
        self._globs = {p: re.compile(fnmatch.translate(p)) for p in patterns}
        self._by_scope: dict[str, str] = {}
        self._scopes: dict[Node, str] = {}

    def reason(self, node: Node) -> str:
        """Why `node` is to stay as it is, or "" if nothing says so."""
        identifier = self._program.ids.get(node)
        if identifier in self._ids:
            self._program.matched_patterns.add(identifier)
            return "the policy's keep names it"
        scope = self._scope(node)
        if scope not in self._by_scope:
            self._by_scope[scope] = self._reason_for_scope(scope)
        return self._by_scope[scope]

    def is_settled(self, node: Node) -> bool:
        return locations.SETTLED_SCOPE in self._scope(node).split("/")

    def covers(self, node: Node) -> bool:
        return bool(self.reason(node)) or self.is_settled(node)

    def _scope(self, node: Node) -> str:
        if node not in self._scopes:
            self._scopes[node] = locations.scope_of(node.op.location)
        return self._scopes[node]

    def _reason_for_scope(self, scope: str) -> str:
        parts = scope.split("/")
        runs = {"/".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j)}
        matches = [p for p, glob in self._globs.items() if p in runs or any(map(glob.match, runs))]
        self._program.matched_patterns.update(matches)
        if locations.KEEP_F32_SCOPE in parts:
            return "it is inside keep_f32"
        return f"the policy keeps {matches[0]!r}" if matches else ""
