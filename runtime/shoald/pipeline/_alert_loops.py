"""Which rules an alert can set off, so that the failures of their actions cannot alert for ever."""

import re
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase

from shoal.decide.rule import Rule
from shoald.config import Config
from shoald.config.rules import sources
from shoald.kinds import Action
from shoald.kinds.action.set import SetAction
from shoald.process import approval_keys, keys

KeyName = tuple[str, bool]  # its fixed text, and whether more may follow


def rules_after_alerts(config: Config) -> frozenset[str]:
    """Those that read `shoal.alert`, or a key that an action of such a rule writes, and so on."""
    if not any(map(_may_read_alerts, config.rule)):  # which spares parsing thousands of rules
        return frozenset()
    readers: dict[KeyName, list[Rule]] = defaultdict(list)
    for rule in config.rule:
        for name in _read(rule):
            readers[name].append(rule)
    found: set[str] = set()
    unfollowed, actions = [(keys.ALERT, False)], set[str]()
    while unfollowed:
        written = unfollowed.pop()
        for read in [read for read in readers if _may_be_same(read, written)]:
            for rule in readers.pop(read):
                found.add(rule.name)
                names: list[str | None] = [*rule.runs]
                while names:
                    if (action := names.pop()) and action not in actions:
                        actions.add(action)
                        unfollowed += _written(config.action[action])
                        if approve := config.action[action].approve:
                            found |= {
                                action + approval_keys.RULE,
                                action + approval_keys.UNAPPROVED,
                            }
                            names.append(approve.via)
                        names += config.action[action].exhausted, config.action[action].on_failure
    return frozenset(found)


def _may_read_alerts(rule: Rule) -> bool:
    is_named = any(keys.ALERT in text for _, _, text in sources(rule))
    return is_named or fnmatchcase(keys.ALERT, rule.for_each or "")


def _read(rule: Rule) -> set[KeyName]:
    names = {(key, False) for _, parse, text in sources(rule) for key in parse(text).keys}
    return names | ({(re.split(r"[*?\[]", rule.for_each)[0], True)} if rule.for_each else set())


def _written(action: Action) -> Iterator[KeyName]:
    yield from ((key, False) for key in action.result_keys)
    if isinstance(action, SetAction):
        yield action.key.partition("{")[0], "{" in action.key


def _may_be_same(one: KeyName, other: KeyName) -> bool:
    return one[0] == other[0] or any(
        is_open and whole.startswith(start)
        for (start, is_open), (whole, _) in ((one, other), (other, one))
    )
