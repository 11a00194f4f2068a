"""Applies rules until none fires."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from typing import Final, cast

from ...base.errors import BAD_DATA, Diagnostic, MeshwrightError
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.edit import erase, is_unused
from ...ir.graph import GraphOp, walk
from ...ir.op import Op
from ...ir.validation import verify_op
from .attempt import Attempt
from .editor import Editor
from .evaluate import Bindings
from .log import Miss, RuleLog
from .patterns import Patterns
from .replacement import Replacement
from .search import Search
from .syntax import RuleText

_FIRINGS_PER_OP: Final = 10
_SPARE_FIRINGS: Final = 500


class CompiledRule:
    def __init__(self, patterns: Patterns, text: RuleText) -> None:
        self.text, self.name = text, text.name
        self.search = Search(patterns, text)
        self.replacement = Replacement(patterns.scope, text, self.search)


class Driver:
    """A worklist of ops. Earlier rules have priority at each op."""

    def __init__(self, rules: Sequence[CompiledRule], graph: GraphOp, log: RuleLog) -> None:
        self.rules = [rule for rule in rules if rule.name not in log.disabled]
        self.graph, self.log = graph, log
        self.by_kind: dict[str, list[CompiledRule]] = {}
        self.editor = Editor(graph)
        self.limit = _SPARE_FIRINGS + _FIRINGS_PER_OP * len(self.editor.position)
        self.history: list[CompiledRule] = []
        for rule in self.rules:
            if rule.name in log.explained:
                log.misses.setdefault(rule.name, {})

    def run(self) -> int:
        # A rewrite queues its neighbours. A pattern can reach further, so sweep until none fires.
        before = -1
        while before < len(self.history):
            before = len(self.history)
            queue = deque(op for op in walk(self.graph.block) if self._rules_for(op))
            queued = set(queue)
            while queue:
                op = queue.popleft()
                queued.remove(op)
                if op.parent is not None and not is_unused(op):
                    touched = dict.fromkeys(self._visit(op))
                    news = [each for each in touched if each not in queued]
                    queue.extendleft(reversed(news))
                    queued.update(news)
        return len(self.history)

    def _rules_for(self, op: Op) -> list[CompiledRule]:
        kind = op.kind
        if kind not in self.by_kind:
            self.by_kind[kind] = [
                rule
                for rule in self.rules
                if (rule.search.kinds is None and op.results) or kind in (rule.search.kinds or ())
            ]
        return self.by_kind[kind]

    def _visit(self, op: Op) -> Sequence[Op]:
        self.log.declined.pop(op, None)
        for rule in self._rules_for(op):
            attempt = Attempt(op, rule.name in self.log.explained)
            for bindings in rule.search(attempt):
                if (touched := self._rewrite(rule, bindings, attempt)) is not None:
                    self._count(rule, op)
                    return touched
            if attempt.explains:
                place = attempt.place or rule.text.place
                reason = attempt.reason or "the ops do not match"
                self.log.misses[rule.name][op] = Miss(attempt.progress, op.place, place, reason)
        return ()

    def _rewrite(self, rule: CompiledRule, bindings: Bindings, attempt: Attempt) -> list[Op] | None:
        root = attempt.root
        previous = cast("Op | None", root.prev_op)
        try:
            changes = rule.replacement(bindings, Builder(root))
            new = _between(previous, root)
            for op in new:
                verify_op(op)
            return self.editor.commit(root, new, changes)
        except (MeshwrightError, *BAD_DATA) as error:
            for op in reversed(_between(previous, root)):
                erase(op)
            if isinstance(error, Declined):
                attempt.refuse(rule.text, str(error))
                self.log.declined[root] = str(error)
                return None
            if not isinstance(error, MeshwrightError):
                raise rule.text.error(f"{rule.name} cannot be computed: {error}") from error
            if error.place.file == rule.text.place.file and error.place.node is None:
                raise
            reason = f"it would build an invalid op ({error.message})"
            attempt.refuse(rule.text, reason)
            message = f"{rule.name} did not fire at {root.label}: {reason}"
            self.log.faults.setdefault(rule.name, Diagnostic("warning", message, rule.text.place))
            return None

    def _count(self, rule: CompiledRule, root: Op) -> None:
        self.log.fired[rule.name] += 1
        self.log.misses.get(rule.name, {}).pop(root, None)
        self.history.append(rule)
        if len(self.history) > self.limit:
            recent = [each for each, _ in Counter(self.history[-100:]).most_common()]
            others = ", ".join(other.name for other in recent[1:])
            raise recent[0].text.error(
                f"rule {recent[0].name} never stops firing{' in turn with ' * bool(others)}{others}"
                "; add a condition that its own result fails, or use --disable-rule"
            )


def _between(previous: Op | None, root: Op) -> list[Op]:
    """The ops that were inserted before `root`."""
    ops: list[Op] = []
    op = root.prev_op
    while op is not previous and op is not None:
        ops.append(cast("Op", op))
        op = op.prev_op
    return ops[::-1]
