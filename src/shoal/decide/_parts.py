"""The parts of a firing: one for each action of a list, and one for the escalation."""

from collections.abc import Collection, Mapping

from shoal.decide.compiled import CompiledRule
from shoal.decide.instance import ESCALATION, Firing, RuleInstance
from shoal.decide.notice import Notice
from shoal.decide.policy import ActionPolicy
from shoal.decide.rule import Rule

_PROGRESS = "due waiting deferrals verdict topic sent last message settled exhausted".split()  # noqa: SIM905


def action_of(compiled: CompiledRule, part: str | None) -> str:
    if part == ESCALATION and compiled.rule.escalate:
        return compiled.rule.escalate.action
    return part or compiled.action


def instance_of(notice: Notice, rules: Mapping[str, CompiledRule]) -> RuleInstance | None:
    compiled = rules.get(notice.rule)
    return compiled.instances.get(notice.key) if compiled else None


def firing_of(notice: Notice, rules: Mapping[str, CompiledRule]) -> Firing | None:
    """The firing that the notice is about, or its part of that, if it goes on."""
    if notice.firing_since is None or not (instance := instance_of(notice, rules)):
        return None
    firing = instance.firing
    return firing.part(notice.part) if firing and firing.since == notice.firing_since else None


def told_actions(compiled: CompiledRule, firing: Firing) -> set[str]:
    """Those that have been run for the firing."""
    parts = firing.named_parts()
    sent = {action_of(compiled, name) for name, part in parts if part.sent is not None}
    return sent | {part.exhausted for _, part in parts if part.exhausted}


def resolving_actions(
    rule: Rule, told: Collection[str], actions: Mapping[str, ActionPolicy]
) -> list[str]:
    """Those of `resolved` that are due. Nobody hears of the end of what was kept from them."""
    own = {*rule.action_names, *([rule.escalate.action] if rule.escalate else ())}
    pages = {name for name in rule.action_names if actions[name].disturbs}
    may_disturb = not pages or not pages.isdisjoint(told)
    return [
        name
        for name in rule.resolved_names
        if name in told or (name not in own and (may_disturb or not actions[name].disturbs))
    ]


def fit_parts(compiled: CompiledRule, firing: Firing, now: float) -> bool:
    """Give a restored firing the parts that its rule now has. Returns whether they changed.

    A new action takes over from an old one, so a reload tells nobody of the firing again.
    """
    old = firing.parts or {}
    if tuple(old) == compiled.parts:
        return False
    dropped = [part for name, part in old.items() if name not in compiled.parts]
    model = next(iter([*dropped, *old.values()]), firing)

    def take_over(heir: Firing, part: Firing) -> Firing:
        for name in _PROGRESS:
            setattr(heir, name, getattr(part, name))
        if heir.waiting == "model":  # the answer is addressed to another part
            heir.waiting, heir.due = None, now
        return heir

    firing.parts = {
        name: old.get(name) or take_over(Firing(firing.since, now), model)
        for name in compiled.parts
    } or None
    if firing.parts:
        firing.verdict = firing.sent = None
    else:
        take_over(firing, old.get(compiled.action, model))
    return True
