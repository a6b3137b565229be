"""A rule's instances: one, or one for each key of `for_each`, each with its own state."""

from collections.abc import Callable
from enum import Enum
from functools import partial
from math import inf
from typing import Any, Literal

from msgspec import Struct, convert, to_builtins

from shoal.decide._clock import Clock, Timer
from shoal.decide._function_state import CallSite, FunctionState, number
from shoal.decide._key_cache import CachedKey, KeyCache, Recent
from shoal.decide._reboot import CarriedFiring, digest
from shoal.decide.compiled import CompiledRule
from shoal.decide.expression import Expression
from shoal.decide.rule import Rule
from shoal.decide.saved_state import VOLATILE, SavedState, entry_name
from shoal.decide.scope import IT, IT_KEY, TIME_OF_DAY, UNKNOWN, Scope, StatefulCall, Thunk
from shoal.decide.template import Template
from shoal.time_limit import time_limited

Wait = Literal["model", "deferral", "limit", "governor", "rule", "group"]
ESCALATION = "/escalation"  # the name of that part of a firing, which no action can have


class InstanceState(Enum):
    """`RuleInstance.evaluate` moves between these. An unknown `when` neither fires nor clears.

    QUIET    -> PENDING  `when` is true, but not yet for as long or as often as `for` asks
    PENDING  -> QUIET    that progress is lost
    either   -> FIRING   `when` and `for` are met, and the cooldown is over
    FIRING   -> QUIET    `clear` is true; or, with no `clear`, `when` is false
    FIRING   -> CLEARED  the same, while `when` is still true: it must not fire again at once
    CLEARED  -> QUIET    `when` or `clear` is false

    An `each` rule gives a notice for each event, and is FIRING only for the sake of other rules.
    """

    QUIET = "quiet"
    PENDING = "pending"
    FIRING = "firing"
    CLEARED = "cleared"


QUIET, PENDING, FIRING, CLEARED = InstanceState  # a global is read faster than an enum's member


class Verdict(Struct, array_like=True):
    """A judgement that a notice should go out, if the limits let it."""

    action: str
    score: float
    reason: str
    system: Literal["fast", "slow"] = "fast"
    was_unsure: bool = False
    wording: str | None = None
    annoyance: float = 0.0
    asked: float | None = None
    answered: float | None = None
    cases: list[dict[str, Any]] | None = None  # those that decided, if it was learned
    arguments: dict[str, Any] | None = None  # that the model gave the action
    event: str | None = None  # a digest of the event that was judged, if an action takes it
    evidence: dict[str, str] | None = None  # that the model was shown


class Firing(Struct, array_like=True, omit_defaults=True):
    """One stay in the FIRING state, and how far its notice has come.

    If `action` is a list, each action's notice goes its own way, as a `Firing` in `parts`. The
    whole then only sums those up. An escalation is a part too, but has a timer of its own.
    """

    since: float
    due: float | None  # when to notify, or notify again
    waiting: Wait | None = None  # what its notice waits for
    deferrals: int = 0
    verdict: Verdict | None = None  # of a notice that is held
    topic: str = ""
    sent: str | None = None  # the message, once one has gone out
    last: str = ""  # the latest outcome and its reason
    digests: dict[str, int] = {}  # of the values on which it fired, by key
    parts: "dict[str, Firing] | None" = None  # by action
    escalation: "Firing | None" = None  # from the first notice on
    acknowledged: tuple[str, float] | None = None  # by whom, and when
    message: str = ""  # of a notice that waits, in case its values are gone by then
    is_hold_told: bool = False  # by a digest, or by `exhausted`
    settled: float | None = None  # when its latest notice was sent or silenced
    exhausted: str | None = None  # the action that ran in its place, if that is owed the all-clear

    def part(self, name: str | None) -> "Firing | None":
        if name is None:
            return None if self.parts else self
        return self.escalation if name == ESCALATION else (self.parts or {}).get(name)

    def named_parts(self) -> "list[tuple[str | None, Firing]]":
        """Each notice's progress, after the name by which `part` finds it."""
        found: list[tuple[str | None, Firing]] = (
            [*self.parts.items()] if self.parts else [(None, self)]
        )
        return [*found, (ESCALATION, self.escalation)] if self.escalation else found

    def sum_up(self) -> None:
        if parts := (self.parts or {}).values():
            self.due = min((part.due for part in parts if part.due is not None), default=None)
            self.waiting = next((part.waiting for part in parts if part.waiting), None)
            self.last = next((part.last for part in parts if part.last), "")


class RuleInstance(Scope):
    """A rule's expressions, bound to their keys and to their functions' states."""

    is_router = False  # see `_by`

    def __init__(
        self,
        compiled: CompiledRule,
        key: str | None,
        clock: Clock,
        cache: KeyCache,
        on_timer: Callable[["RuleInstance"], None],
        on_error: Callable[[str, str], None],
    ) -> None:
        self.compiled, self.rule, self.key = compiled, compiled.rule, key
        self.timer = Timer((compiled.rank, key or ""), partial(on_timer, self))
        self.is_each = self.rule.on == "each"
        # Such an instance is always QUIET, so the engine need only test `when`.
        self.is_stateless = self.is_each and not (
            key or self.rule.for_ or self.rule.cooldown or compiled.is_observed
        )
        self._clock, self._cache, self._on_error = clock, cache, on_error

        self.state = QUIET
        self.firing: Firing | None = None  # exactly while FIRING
        self.carried: CarriedFiring | None = None  # if that firing began before a reboot
        self.true_since: float | None = None  # of `when`, if `for` is a duration
        self.recent_results = 0  # of `when`, a bit a write, if `for` is "N of M"
        self.last_sent: float | None = None

        self.it: CachedKey | None = None  # the key of `for_each`
        self._bind()

    def _bind(self) -> None:
        compiled, key, cache = self.compiled, self.key, self._cache
        self.cached_keys: dict[str, CachedKey] = {}
        self._function_states: dict[tuple[str, str, float], FunctionState] = {}
        self._samplers: list[tuple[set[CachedKey], Callable[[], None]]] = []
        self.inputs: dict[str, Thunk] = {}  # all that it reads, to be shown in a decision
        self.it = None if key is None else self._use(IT)
        self.when = compiled.when.bind(self, self.inputs)
        self.clear = compiled.clear and compiled.clear.bind(self, self.inputs)
        self.causes = self._use_all(compiled.causes)
        self.watched = self._watched()
        self.value, self.urgency = (
            part.bind(self, self.inputs) if isinstance(part, Expression) else part
            for part in (compiled.value, compiled.urgency)
        )
        self.message = self._bind_template(compiled.message, "message")
        self.resolved_message = self._bind_template(compiled.resolved_message, "resolved_message")
        self.topic = self._bind_template(compiled.topic, "topic")
        self.inputs.update({name: self.read(name) for name in compiled.action_keys})
        self.attached = {key if n == IT and key else n: self.read(n) for n in self.rule.attach}
        self.context = {n: self.read(n) for n in self.rule.context} if compiled.may_ask else {}
        for cached in self.watched:
            cached.readers.append(self)
            if len(cached.readers) > 1 and cached.readers[-2].timer.order > self.timer.order:
                cached.readers.sort(key=lambda reader: reader.timer.order)
        if compiled.may_ask:
            for cached in self.cached_keys.values():
                cache.keep_recent(cached, is_deep=not compiled.is_sure)

    def _bind_template(self, template: Template | None, field: str) -> Callable[[], str] | None:
        if template is None:
            return None
        return template.bind(self, self.inputs, partial(self.report, field=field))

    def _watched(self) -> set[CachedKey]:
        if self.rule.on == "heartbeat":
            return {self.it} if self.it else set()  # only to notice that the key has gone
        if self.is_each:
            return self.causes
        clear = self.compiled.clear
        return self.causes | self._use_all(
            self.compiled.when.keys.union(clear.keys if clear else ())
        )

    def _use_all(self, names: frozenset[str]) -> set[CachedKey]:
        return {self._use(name) for name in names - {IT_KEY, TIME_OF_DAY}}

    @property
    def read_by_when(self) -> set[CachedKey]:
        return self._use_all(self.compiled.when.keys)

    def event(self, cause: CachedKey | None) -> tuple[str, Any]:
        """The name and the value of the event that its actions take."""
        keys = {name: self._use(name) for name in sorted(self.compiled.event_keys)}
        caused = [name for name, each in keys.items() if cause and each.key == cause.key]
        name = caused[0] if caused else max(keys, key=lambda name: keys[name].time)
        return keys[name].key, keys[name].value

    def recent_values(self) -> dict[str, Recent]:
        """The latest writes of each key that it reads, for the model."""
        return {key: cached.recent for key, cached in self.cached_keys.items() if cached.recent}

    def _use(self, name: str) -> CachedKey:
        key = self.key if name == IT and self.key else name
        if key not in self.cached_keys:
            self.cached_keys[key] = self._cache.use(key)
        return self.cached_keys[key]

    def read(self, name: str) -> Thunk:
        if name == IT_KEY:
            return lambda: self.key or UNKNOWN
        if name == TIME_OF_DAY:
            return self._clock.time_of_day
        cached = self._use(name)
        return lambda: cached.value

    def state_of(self, call: StatefulCall) -> FunctionState:
        if (identity := call.identity) not in self._function_states:
            source, followed = call.bind(self), self._use_all(call.keys)
            self._function_states[identity] = state = self._new_state(call, source, followed)
            if sample := getattr(state, "sample", None):
                self._samplers.append((followed, sample))
                for cached in followed:
                    if self not in cached.samplers[-1:]:
                        cached.samplers.append(self)
        return self._function_states[identity]

    def _new_state(
        self, call: StatefulCall, source: Thunk, followed: set[CachedKey]
    ) -> FunctionState:
        # The name leaves out `for` and thresholds, so that tuning those keeps a window's samples.
        name = f"{call.state.saved_as(call)} {(self.rule.name, self.key, call.text, call.span)!a}"
        cache, is_routed = self._cache, not self.compiled.routed.isdisjoint(call.keys)
        site = CallSite(
            call,
            name,
            source,
            followed,
            self._clock,
            cache.saved,
            cache,
            self._sees_firing,
            is_routed,
        )
        state: FunctionState = call.state(site)
        return state

    def _sees_firing(self, name: str) -> bool:
        other = self.compiled.others[name]
        is_paired = self.key and other.is_paired_with(self.compiled)
        return self.key in other.firing if is_paired else bool(other.firing)

    @time_limited
    def seed(self) -> None:
        for state in self._function_states.values():
            try:
                state.seed()
            except Exception as error:
                self.report(error)

    @time_limited
    def sample(self, written: list[CachedKey]) -> None:
        for followed, sample in self._samplers:
            if not followed.isdisjoint(written):
                try:
                    sample()
                except Exception as error:
                    self.report(error)

    def evaluate(self, is_counted: bool) -> bool:
        """Test `when`, and change state accordingly. Returns whether a notice is due.

        `is_counted` says that this result is one of the M in `for = "N of M"`. If the answer may
        change with time alone, `clock.wake` is lowered to when it may.
        """
        truth = self.test(self.when)
        if self.state is QUIET and not (truth or self.compiled.of_writes):
            return False  # by far the commonest case
        clock = self._clock
        if self.is_each:
            has_for = self.compiled.for_seconds or self.compiled.of_writes
            is_met = self._meets_for(truth, is_counted) if has_for else truth
            if self.compiled.is_observed and bool(is_met) != (self.state is FIRING):
                self.enter(FIRING if is_met else QUIET)
            return bool(is_met) and (self.last_sent is None or clock.now >= self.cooldown_end)
        if self.state is CLEARED and (
            truth is False or not self.clear or self.test(self.clear) is False
        ):
            self.enter(QUIET)
        if self.state is FIRING:
            if self.has_cleared(truth):
                self.reset(CLEARED if truth else QUIET)
        elif self.state is not CLEARED and self._meets_for(truth, is_counted):
            if clock.now >= self.cooldown_end:
                self.enter(FIRING)
            else:
                clock.wake = min(clock.wake, self.cooldown_end)
        if not self.firing or (due := self.firing.due) is None:
            return False
        if due > clock.now:
            clock.wake = min(clock.wake, due)
        # A firing that nothing has been decided about yet is told of, even if its keys have gone.
        is_undecided = not (self.firing.last or self.firing.waiting)
        return due <= clock.now and (truth is not None or is_undecided)

    def _meets_for(self, truth: bool | None, is_counted: bool) -> bool:
        """Whether `when` is true, and has been for as long, or as often, as `for` asks."""
        rule, clock = self.compiled, self._clock
        if rule.of_writes:
            needed, last = rule.of_writes
            if is_counted and truth is not None:
                self.set_progress(None, (self.recent_results << 1 | truth) & ((1 << last) - 1))
            return bool(truth) and self.recent_results.bit_count() >= needed
        if not rule.for_seconds:
            return bool(truth)
        if bool(truth) != (self.true_since is not None):
            self.set_progress(clock.now if truth else None, 0)
        if self.true_since is None:
            return False
        if clock.now < (met_at := self.true_since + rule.for_seconds):
            clock.wake = min(clock.wake, met_at)
        return clock.now >= met_at

    @property
    def has_progress(self) -> bool:
        return self.true_since is not None or bool(self.recent_results)

    def set_progress(self, true_since: float | None, recent_results: int) -> None:
        """Record how far it is towards `for`, which is all that tells PENDING from QUIET."""
        if true_since != self.true_since or recent_results != self.recent_results:
            self.true_since, self.recent_results = true_since, recent_results
            self._save_progress()
            if self.state is QUIET or self.state is PENDING:
                self.state = PENDING if self.has_progress else QUIET

    def enter(self, state: InstanceState) -> None:
        now = self._clock.now
        firing = Firing(now, None if self.is_each else now) if state is FIRING else None
        if firing and not self.is_each:
            firing.digests = {key: digest(each.value) for key, each in self.cached_keys.items()}
        has_changed = bool(firing) != bool(self.firing)
        self._set_state(state, firing)
        self.save_firing()
        if has_changed and self.compiled.tested_by:
            self._wake_dependents()

    def _wake_dependents(self) -> None:
        """Have the rules that ask whether this one is firing look again."""
        compiled, clock = self.compiled, self._clock
        is_first_or_last = len(compiled.firing) == bool(self.firing)
        for other in compiled.tested_by:
            if not other.is_paired_with(compiled):
                for instance in other.instances.values() if is_first_or_last else ():
                    clock.set(instance.timer, clock.now)
            elif twin := other.instances.get(self.key):
                clock.set(twin.timer, clock.now)

    def reset(self, state: InstanceState) -> None:
        """End any firing, and start `for` afresh."""
        self.set_progress(None, 0)
        self.enter(state)

    def _set_state(self, state: InstanceState, firing: Firing | None) -> None:
        self.state = PENDING if state is QUIET and self.has_progress else state
        self.firing, self.carried = firing, None
        if firing:
            self.compiled.firing.add(self.key)
        else:
            self.compiled.firing.discard(self.key)

    @time_limited
    def test(self, condition: Thunk) -> bool | None:
        """True, False, or None for unknown. An error is reported, and is unknown."""
        try:
            return None if (value := condition()) is UNKNOWN else bool(value)
        except Exception as error:
            self.report(error, "clear" if self.clear and condition is not self.when else "when")
            return None

    def has_cleared(self, truth: bool | None) -> bool:
        """Whether a firing is over, given what `when` is."""
        is_over = bool(self.test(self.clear)) if self.clear else truth is False
        is_over = is_over and not self.failed_reading()
        return self.carried.confirms(is_over) if self.carried else is_over

    def failed_reading(self) -> str | None:
        """Why a value that it reads is no reading, and so no good news, if one is not."""
        errors = (self.read(key)() for key in self.compiled.error_keys)
        return next((error for error in errors if isinstance(error, str) and error), None)

    @time_limited
    def fraction(self, part: Thunk | float, default: float) -> float:
        """`value` or `urgency`, within [0, 1]. If it fails, the notice uses the default."""
        if isinstance(part, int | float):
            return part
        try:
            value = number(part())
        except Exception as error:
            self.report(error, "value" if part is self.value else "urgency")
            return default
        return default if value is None else min(1.0, max(0.0, value))

    def report(self, error: Exception, field: str = "") -> None:
        where = f"for {self.key}: " if self.key else ""
        where += f"`{field}` fails: " if field else ""
        self._on_error(self.rule.name, f"{where}{str(error)[:200] or type(error).__name__}")

    @property
    def cooldown_end(self) -> float:
        cooldown = self.rule.cooldown
        return self.last_sent + cooldown if cooldown and self.last_sent is not None else -inf

    def save_firing(self) -> None:
        name = entry_name(_firing_group(self.rule), self.key or "")
        self._cache.saved.put(name, self._firing_entry)

    def _save_progress(self) -> None:
        name = entry_name(_progress_group(self.rule), self.key or "")
        self._cache.saved.put(name, self._progress_entry)

    def _firing_entry(self) -> object:
        entry = [to_builtins(self.firing), self.last_sent, self.state is CLEARED]
        return None if entry == [None, None, False] else entry

    def _progress_entry(self) -> object:
        entry = [self.compiled.fingerprint, self.true_since, self.recent_results]
        return entry if self.has_progress else None

    def restore(self, progress: Any, firing_entry: Any) -> None:
        """A changed `when` starts `for` again. A firing goes on until the new rule clears it."""
        if progress and progress[0] == self.compiled.fingerprint:
            _, self.true_since, self.recent_results = progress
        elif progress:
            self._save_progress()
        firing, self.last_sent, is_cleared = firing_entry or (None, None, False)
        state = FIRING if firing else CLEARED if is_cleared and not self.is_each else QUIET
        self._set_state(state, convert(firing, Firing) if firing else None)
        if self.firing and not self.is_each and self.firing.since <= self._clock.booted:
            self.carried = CarriedFiring(self, self._clock, self._cache)

    def close(self) -> None:
        self.last_sent = None
        self.reset(QUIET)
        self.timer.due = inf
        self._release()
        del self.compiled.instances[self.key]

    def _release(self) -> None:
        for state in self._function_states.values():
            state.forget()
        for cached in self.cached_keys.values():
            # New lists: the engine may be part-way through the old ones.
            cached.readers = [reader for reader in cached.readers if reader is not self]
            cached.samplers = [sampler for sampler in cached.samplers if sampler is not self]
            self._cache.release(cached)


def load_instances(rule: Rule, saved: SavedState) -> dict[str, tuple[Any, Any]]:
    """The arguments of `restore` for each instance that saved any, by its key or else ""."""
    saved = saved.packed if rule.by else saved
    progress = saved.load_group(_progress_group(rule))
    firing = saved.load_group(_firing_group(rule))
    return {key: (progress.get(key), firing.get(key)) for key in {*progress, *firing}}


def load_states(rule: Rule, saved: SavedState) -> dict[str, tuple[InstanceState, float | None]]:
    """The instances that are pending or firing, and since when, without building an engine."""
    states: dict[str, tuple[InstanceState, float | None]] = {}
    for key, (progress, entry) in load_instances(rule, saved).items():
        if entry and entry[0] and rule.on != "each":
            states[key] = FIRING, convert(entry[0], Firing).since
        elif progress:
            states[key] = PENDING, progress[1]
    return states


def load_firings(rule: Rule, saved: SavedState) -> dict[str, Firing]:
    """By key, or else "", without building an engine."""
    entries = load_instances(rule, saved) if rule.on != "each" else {}
    return {key: convert(e[0], Firing) for key, (_, e) in entries.items() if e and e[0]}


def load_values(rule: Rule, saved: SavedState) -> set[str]:
    """The keys of the instances that have any state, without building an engine."""
    recent = saved.packed.load_group(f"{VOLATILE}value {rule.name}")
    return {*recent, *load_instances(rule, saved)} - {""}


def _progress_group(rule: Rule) -> str:
    return f"{VOLATILE}pending {rule.name}"


def _firing_group(rule: Rule) -> str:
    return f"firing {rule.name}"
