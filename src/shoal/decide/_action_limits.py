"""Each action's `limit`: over all rules, and with `limit_by`, for each value apart.

`find_hold` only looks. An allowance is used up by `sent` alone, and `give_back` undoes that.
"""

from collections import OrderedDict
from hashlib import blake2b
from math import inf
from typing import Any

from msgspec import Struct, convert, to_builtins

from shoal.board import to_json
from shoal.decide._clock import Clock
from shoal.decide.expression import Expression
from shoal.decide.governor import NoticeHold
from shoal.decide.notice import Notice
from shoal.decide.policy import ActionPolicy
from shoal.decide.saved_state import Allowance, SavedState, entry_name
from shoal.decide.scope import IT_KEY, UNKNOWN, Scope
from shoal.time_limit import time_limited
from shoal.units import format_duration

MAX_ACCOUNTS = 100_000  # of one action, within its window
_UNKNOWN_ACCOUNT = "(no value)"
_ACCOUNT_CHARACTERS = 100


class _Account(Struct, array_like=True):
    """What one value of `limit_by` has used."""

    runs: list[tuple[float, str]]  # when, and for which decision
    exhausted_at: float | None = None


class _Accounts:
    """Those of one action. An account is forgotten once all its runs have left the window."""

    def __init__(self, action: str, count: int, span: float, saved: SavedState) -> None:
        self.count, self.span = count, span
        self._saved, self._group = saved.packed, f"accounts {action}"
        stored = convert(self._saved.load_group(self._group), dict[str, _Account])
        self.by_name = OrderedDict(sorted(stored.items(), key=lambda item: item[1].runs[-1]))
        self._owners = {id: name for name, each in stored.items() for _, id in each.runs}

    def free_at(self, name: str, now: float) -> float:
        """When there will be room for it. If that is `now` or earlier, there is."""
        while self.by_name:
            oldest, account = next(iter(self.by_name.items()))
            if (ends := account.runs[-1][0] + self.span) > now:
                is_full = len(self.by_name) >= MAX_ACCOUNTS or self._saved.spare_chunks < 0
                if is_full and name not in self.by_name:
                    return ends
                break
            self._keep(oldest, [])
        runs = self.by_name[name].runs if name in self.by_name else []
        return runs[-self.count][0] + self.span if len(runs) >= self.count else now

    def use(self, name: str, now: float, id: str) -> None:
        account = self.by_name.setdefault(name, _Account([]))
        self.by_name.move_to_end(name)
        if account.exhausted_at is not None and account.exhausted_at + self.span <= now:
            account.exhausted_at = None
        self._keep(name, [*(run for run in account.runs if run[0] + self.span > now), (now, id)])

    def give_back(self, id: str) -> None:
        if name := self._owners.get(id):
            self._keep(name, [run for run in self.by_name[name].runs if run[1] != id])

    def exhaust(self, name: str, now: float) -> None:
        if account := self.by_name.get(name):
            account.exhausted_at = now
            self._keep(name, account.runs)

    def _keep(self, name: str, runs: list[tuple[float, str]]) -> None:
        account = self.by_name[name]
        for _, id in account.runs:
            self._owners.pop(id, None)
        self._owners.update((id, name) for _, id in runs)
        account.runs = runs
        if not runs:
            del self.by_name[name]
        self._saved.put(
            entry_name(self._group, name), lambda: to_builtins(account) if runs else None
        )


class ActionLimits:
    """`account` is what `account_of` gave. An action with no `limit_by` ignores it."""

    def __init__(self, actions: dict[str, ActionPolicy], clock: Clock, saved: SavedState) -> None:
        self._actions, self._clock, self._saved = actions, clock, saved
        self._allowances: dict[str, Allowance] = {}
        self._accounts: dict[str, _Accounts] = {}
        self._by: dict[str, Expression] = {}
        for name, action in actions.items():
            if action.limit and action.limit_by:
                self._accounts[name] = _Accounts(name, *action.limit, saved)
                self._by[name] = Expression(action.limit_by)
            elif action.limit:
                self._allowances[name] = Allowance(saved, f"limit {name}", *action.limit)
        self._exhausted_at: dict[str, float] = saved.load("exhausted") or {}

    def account_of(self, action: str, notice: Notice, arguments: dict[str, Any] | None) -> str:
        """Runs for which `limit_by` has no value share one account, so that none escapes."""
        if action not in self._by:
            return ""
        settings = self._actions[action]
        fields = (settings.parameters or {}).get("properties", {})
        names = {IT_KEY: notice.key, **notice.inputs}
        names |= {"rule": notice.rule, "topic": notice.topic, "key": notice.key}
        names |= {"message": notice.message}
        names |= {name: each["default"] for name, each in fields.items() if "default" in each}
        names |= arguments or notice.arguments or {}
        if settings.event and notice.event:
            names[settings.event] = to_json(notice.event[0])
        if not (text := _text_of(self._by[action], names)):
            return _UNKNOWN_ACCOUNT
        if len(text) > _ACCOUNT_CHARACTERS:
            return f"{text[:60]}…{blake2b(text.encode(), digest_size=8).hexdigest()}"
        return text

    def find_hold(self, action: str, account: str) -> NoticeHold | None:
        now = self._clock.present
        limit: Allowance | _Accounts
        if action in self._accounts:
            limit = self._accounts[action]
            until, whose = limit.free_at(account, now), f" for {account}"
            if account not in limit.by_name and until > now:
                return NoticeHold(until, f"{action} has no room for another value of `limit_by`")
        elif action in self._allowances:
            limit = self._allowances[action]
            until, whose = limit.free_at(now), ""
        else:
            return None
        rate = f"{limit.count}/{format_duration(limit.span)}"
        reason = f"{action} has reached its limit of {rate}{whose}"
        return NoticeHold(until, reason) if until > now else None

    def sent(self, action: str, account: str, id: str) -> None:
        if accounts := self._accounts.get(action):
            accounts.use(account, self._clock.present, id)
        elif allowance := self._allowances.get(action):
            allowance.use(self._clock.present, id)
            # In a long flood, each run that the sliding window lets by is not a new exhaustion.
            if self._exhausted_at.get(action, inf) + allowance.span <= self._clock.present:
                del self._exhausted_at[action]
                self._saved.put("exhausted", self._exhausted_at.copy)

    def lacks_values(self, action: str) -> bool:
        """Whether it has runs in its window, and `limit_by` had a value for none of them."""
        names = self._accounts[action].by_name if action in self._accounts else ()
        return len(names) == 1 and _UNKNOWN_ACCOUNT in names

    def give_back(self, action: str, id: str) -> None:
        if limit := self._accounts.get(action) or self._allowances.get(action):
            limit.give_back(id)

    def has_run_exhausted(self, action: str, account: str, since: float | None) -> bool:
        """Whether `exhausted` has run for the present exhaustion, and not before `since`."""
        at = self._exhausted_at.get(action)
        if accounts := self._accounts.get(action):
            if (own := accounts.by_name.get(account)) is None:
                return True
            at = own.exhausted_at
        return at is not None and (since is None or at >= since)

    def ran_exhausted(self, action: str, account: str) -> None:
        if accounts := self._accounts.get(action):
            return accounts.exhaust(account, self._clock.present)
        self._exhausted_at[action] = self._clock.present
        self._saved.put("exhausted", self._exhausted_at.copy)


@time_limited
def _text_of(expression: Expression, names: dict[str, Any]) -> str:
    try:
        value = expression.bind(Scope(names))()
    except Exception:  # as of a field that the event lacks
        return ""
    text = "" if value is UNKNOWN or value is None else str(to_json(value))
    return text.encode(errors="backslashreplace").decode()
