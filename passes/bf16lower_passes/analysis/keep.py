"""Which ops the user has put out of the passes' reach."""

import fnmatch
import re

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.ir import locations
from bf16lower_passes.ir.nodes import Node

_REMEDY = "take it out of keep or keep_f32"


class Patterns:
    """Matches scope patterns and op identifiers, as `Policy.keep` and `Policy.narrow` hold."""

    def __init__(self, program: Program, patterns: tuple[str, ...]) -> None:
        self._program = program
        self._globs = {p: re.compile(fnmatch.translate(p)) for p in patterns}
        self._by_scope: dict[str, list[str]] = {}

    def covers(self, node: Node) -> bool:
        if not self._globs:
            return False
        return self.names(node) or bool(self.matching(self._program.scope_of(node)))

    def names(self, node: Node) -> bool:
        identifier = self._program.ids.get(node, "")
        if identifier in self._globs:
            self._program.matched_patterns.add(identifier)
        return identifier in self._globs

    def matching(self, scope: str) -> list[str]:
        if scope not in self._by_scope:
            parts = scope.split("/")
            runs = {"/".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j)}
            self._by_scope[scope] = [
                p for p, glob in self._globs.items() if p in runs or any(map(glob.match, runs))
            ]
            self._program.matched_patterns.update(self._by_scope[scope])
        return self._by_scope[scope]


class Keep:
    """Applies `Policy.keep` and `keep_f32` to ops, and knows those of a nested decorator."""

    def __init__(self, program: Program, patterns: tuple[str, ...]) -> None:
        self._program = program
        self._patterns = Patterns(program, patterns)
        self._by_scope: dict[str, Reason | None] = {}

    def reason(self, node: Node) -> Reason | None:
        """Why `node` is to stay as it is, if anything says so."""
        if self._patterns.names(node):
            return Reason("keep", "the policy's keep names it", _REMEDY)
        scope = self._program.scope_of(node)
        if scope not in self._by_scope:
            self._by_scope[scope] = self._reason_for_scope(scope)
        return self._by_scope[scope]

    def is_settled(self, node: Node) -> bool:
        """Whether a nested `precision_lower` has applied its own policy to `node`."""
        return locations.SETTLED_SCOPE in self._program.scope_of(node).split("/")

    def covers(self, node: Node) -> bool:
        return self.reason(node) is not None or self.is_settled(node)

    def _reason_for_scope(self, scope: str) -> Reason | None:
        matches = self._patterns.matching(scope)
        if locations.KEEP_F32_SCOPE in scope.split("/"):
            return Reason("keep", "it is inside keep_f32", _REMEDY)
        return Reason("keep", f"the policy keeps {matches[0]!r}", _REMEDY) if matches else None
