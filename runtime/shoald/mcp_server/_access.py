"""What an agent may see and touch.

A decision or an explanation tells of the keys that its rule reads, if only by being there. So
unless `read` has "*", a rule is seen only if all that it reads may be read.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from shoal.board import matches, to_json
from shoal.decide.compiled import CompiledRule, compile_rules
from shoal.decide.expression import Expression
from shoal.decide.policy import Policy
from shoal.decide.scope import IT, IT_KEY, TIME_OF_DAY
from shoal.errors import ShoalError
from shoald.config import Config
from shoald.config.mcp import McpConfig
from shoald.process import rule_keys
from shoald.process.secrets import hidden_in

Record = dict[str, Any]

_OWN = "shoal."
# The other fields may quote an action's output, or other instances of the rule.
_PLAIN_FIELDS = frozenset(
    "id time rule outcome decided system score reason message inputs topic key action task until "  # noqa: SIM905
    "exhausted group escalation approval arguments".split()
)
_OTHER_RULES = re.compile(r"(; | \()also held: [^()]*\)$")


def allows(patterns: Iterable[str], key: str) -> bool:
    """No pattern reaches Shoal's own keys, which hold the approvals and the rules' commands."""
    return not key.startswith(_OWN) and any(matches(pattern, key) for pattern in patterns)


def without_secrets(config: Config, value: Any) -> Any:
    """The value as JSON-able data, with the config's secrets taken out of its text and names."""
    return hidden_in(to_json(value), config.hide)


class VisibleRules:
    """Use it where the policy's own functions can be parsed."""

    def __init__(self, allowed: McpConfig, policy: Policy) -> None:
        self._read = allowed.read
        self.is_everything = "*" in allowed.read
        self._compiled = {} if self.is_everything else compile_rules(policy)
        self.rules = {
            rule.name: rule
            for rule in policy.rules
            if self.is_everything or self._is_visible(self._compiled[rule.name])
        }

    def has_instance(self, rule: str, key: str | None) -> bool:
        if self.is_everything or rule not in self.rules:
            return self.is_everything
        return not (key and self.rules[rule].for_each) or allows(self._read, key)

    def shown(self, record: Record) -> Record | None:
        """A decision as the agent may see it, if it may at all."""
        if self.is_everything:
            return {name: value for name, value in record.items() if name != "case"}
        if record["rule"].startswith(rule_keys.AGENT_RULE):  # the agent wrote its message
            inputs = {}
        elif self.has_instance(record["rule"], record.get("key")) and self._is_readable(record):
            inputs = record["inputs"]
        else:
            return None
        message = _OTHER_RULES.sub(lambda found: ")" * (found[1] == "; "), record["message"])
        plain = {name: value for name, value in record.items() if name in _PLAIN_FIELDS}
        return plain | {"inputs": inputs, "message": message}

    def _is_visible(self, compiled: CompiledRule) -> bool:
        """An instance of its own `for_each` is judged by its key. All else must be readable."""
        needed, seen = [compiled], {compiled}
        for each in needed:
            rule = each.rule
            keys = {*each.keys, *rule.context} - {IT, IT_KEY, TIME_OF_DAY}
            if rule.evidence or not all(allows(self._read, key) for key in keys):
                return False
            mixes_instances = each is not compiled or rule.group or rule.learn or rule.topic
            if rule.for_each and mixes_instances and not self._covers(rule.for_each):
                return False
            others = {*each.others.values(), *each.inhibited_by} - seen
            needed += others
            seen |= others
        return True

    def _covers(self, glob: str) -> bool:
        """Whether every key that matches may be read."""
        fixed = re.split(r"[*?\[]", glob)[0]
        return not glob.startswith(_OWN) and any(
            pattern == glob or (pattern.endswith("*") and matches(pattern, fixed))
            for pattern in self._read
        )

    def _is_readable(self, record: Record) -> bool:
        """By what the record itself names, since its rule may have been edited since."""
        if "inputs" not in record:
            return False
        keys = {record["trace"]["key"], *record.get("group", ())} - {None}
        if self.rules[record["rule"]].by:  # whose groups hold values, and not keys
            keys = {record["trace"]["key"]} - {None}
        elif record["key"]:
            keys.add(record["key"])
        for term in record["inputs"]:
            keys |= _keys_in(term)
        return all(allows(self._read, key) for key in keys - {IT, IT_KEY, TIME_OF_DAY})


def _keys_in(term: str) -> set[str]:
    """A decision's inputs are named by a key, or by the call of a function."""
    if "(" not in term:
        return {term}
    with suppress(ShoalError):
        return set(Expression(term).keys)
    return {_OWN}  # it cannot be told what it read
