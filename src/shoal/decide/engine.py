"""The engine: writes and the time go in; decisions, calls for the model and state come out.

Timers that are due before a write run first, each at its own time, and those due at its instant
run after it. So the result depends on the writes and their times, and not on when they were read.
"""

import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from datetime import tzinfo
from fnmatch import translate
from functools import partial
from math import inf, nextafter
from typing import Any

from shoal.decide._by import ValueRouter
from shoal.decide._clock import Clock, Timer
from shoal.decide._heartbeat import HeartbeatTimer
from shoal.decide._key_cache import CachedKey, KeyCache
from shoal.decide._notifier import Notifier
from shoal.decide._operators import known
from shoal.decide._reboot import RETURN_SECONDS
from shoal.decide.compiled import CompiledRule, compile_rules
from shoal.decide.governor import ANNOYANCE
from shoal.decide.instance import QUIET, Firing, RuleInstance, load_instances
from shoal.decide.notice import Decision
from shoal.decide.policy import Policy
from shoal.decide.resumed import CapturesResumed
from shoal.decide.saved_state import CLOCK, VOLATILE, WALL, SavedState
from shoal.decide.schedule import ScheduleTimer
from shoal.decide.scope import INTERACTION, UNKNOWN

# key, value, version, time, kind, and anything: a `Change` of the board is one. The kinds are its
# "set", "delete" and "expire", and "restore" for a value that is a state and not an event.
Write = tuple[str, Any, int, float, str, Any]

MAX_INSTANCES = 1000
FEEDBACK = "user.feedback"  # on the latest notice


class Engine:
    """A driver calls `start` once, and then `apply` for writes and `advance` for the time.

    After those it calls `take_decisions` and `take_state`, and stores both results together. An
    engine that is built from the stored state goes on exactly where this one was.
    """

    def __init__(
        self,
        policy: Policy,
        zone: tzinfo,
        now: float,
        saved: Mapping[str, Any] | None = None,
        epoch: str = "",
        on_error: Callable[[str, str], None] = lambda rule, why: None,
        skew: float = 0.0,
        room: int = sys.maxsize,
    ) -> None:
        """`saved` is all that `take_state` gave an earlier engine. `start` must come next.

        No time that the engine is given may step. The wall clock shows `skew` seconds more.
        `room` is the bytes that its state may take where it is stored.
        """
        self.policy, self._on_error = policy, on_error
        self.saved = SavedState(saved or {}, room)
        stopped, serial = self.saved.load(CLOCK) or (now, 0)
        self._is_rebooted = bool(saved and CLOCK not in saved)
        self.clock = Clock(min(now, stopped), zone)
        self.clock.real_time_floor = now
        self._load_wall(skew)
        self.cache = KeyCache(self.saved, self.clock.now)
        self.rules = compile_rules(policy)
        self.notifier = Notifier(
            policy, self.rules, self.clock, self.saved, self.cache, epoch, serial, on_error
        )
        self.notifier.started = now
        self.resumed = CapturesResumed(-inf, frozenset())
        self.llm_queue = self.notifier.judge.llm_queue
        self.notifier.governor.mode.needs_hook = self.cache.use(FEEDBACK).needs_hook = True
        self._heartbeat_rules = [
            rule for rule in self.rules.values() if rule.rule.on == "heartbeat"
        ]
        self.heartbeat = None
        if self._heartbeat_rules:
            self.heartbeat = HeartbeatTimer(
                policy.heartbeat, policy.seed, self.clock, self.saved, self.cache, self._beat
            )
        self.beats = 0
        self._patterns = [
            (_matcher(rule.rule.for_each), rule)
            for rule in self.rules.values()
            if rule.rule.for_each
        ]
        for rule in self.rules.values():
            for key in rule.keys:
                self.cache.use(key)
        self.keys = frozenset(self.cache.by_key)
        self._routers: list[ValueRouter] = []
        for rule in self.rules.values():
            self._restore(rule)
        self.schedules = {
            name: ScheduleTimer(
                rule.rule,
                rule.rank,
                self.clock,
                self.saved,
                partial(self._evaluate_all, rule),
                partial(self._lacks_keys, rule),
                on_error,
            )
            for name, rule in self.rules.items()
            if rule.rule.schedule
        }

    def _load_wall(self, skew: float) -> None:
        clock = self.clock
        latest, old_skew, clock.reboots, clock.booted = self.saved.load(WALL) or (0, 0.0, 0, -inf)
        clock.skew = skew
        if self._is_rebooted:
            # Just before now, since the first writes are all taken at this very instant.
            clock.booted = clock.now if latest >= clock.now else nextafter(clock.now, -inf)
            clock.reboots += 1
        if self._is_rebooted or skew != old_skew:
            self.saved.put(WALL, self._wall_entry)

    def _wall_entry(self) -> list[float]:
        return [self.clock.present, self.clock.skew, self.clock.reboots, self.clock.booted]

    def _restore(self, rule: CompiledRule) -> None:
        for instance in self._restored_instances(rule):
            if instance.carried and self._is_rebooted:
                for cached in instance.cached_keys.values():
                    self.cache.lose(cached)
            if instance.is_each and instance.firing and not rule.is_observed:
                instance.enter(QUIET)
            elif instance.firing and not instance.is_each:
                self.notifier.adopt(instance, instance.firing)

    def _restored_instances(self, rule: CompiledRule) -> Iterator[RuleInstance]:
        if rule.by:
            router = ValueRouter(rule, self.clock, self.cache, self._on_timer, self._on_error)
            self._routers.append(router)
            yield from router.restore_values()
            return
        pattern, entries = rule.rule.for_each, load_instances(rule.rule, self.saved)
        for key in sorted({*entries, *(() if pattern else ("",))}):
            instance = self._create(rule, key or None)
            instance.restore(*entries.get(key, (None, None)))
            if key and _matcher(pattern)(key) if pattern else not key:
                yield instance
            else:
                instance.close()

    def follows(self, key: str) -> bool:
        return key in self.keys or any(matches(key) for matches, _ in self._patterns)

    def start(
        self,
        values: Iterable[Write] = (),
        behind: Collection[str] = (),
        restored: Collection[str] = (),
    ) -> None:
        """Take the values that the keys had when the engine last ran. They fire no `each` rule.

        For a key in `behind` that value is no longer known, and `values` has a later one. The
        rules that read it are not evaluated until that later write is applied. The keys in
        `restored` were last written before the reboot.
        """
        for key, value, version, time, _, _ in values:
            if cached := self._instantiate(key):
                self.cache.load(cached, known(value), version, time)
                self.cache.note_return(cached, self._is_rebooted and key not in restored)
        if self.clock.now < (settled := self.clock.booted + RETURN_SECONDS):
            self.clock.set(Timer((inf, "reboot"), self._on_settled), settled)
        else:
            self.saved.delete_unloaded()
        self.cache.settle_ages()
        if self.heartbeat:
            self.heartbeat.follow_user()
        self.llm_queue.dispatch()
        for router in self._routers:
            router.start()
        for instance in (*self._routers, *self.instances()):
            if not behind or instance.cached_keys.keys().isdisjoint(behind):
                instance.seed()
        for instance in list(self.instances()):
            if instance.compiled.by or not any(cached.key in behind for cached in instance.watched):
                self.clock.set(instance.timer, self.clock.now)

    def recall(self, history: Callable[[str], Iterable[tuple[float, Any]]]) -> None:
        """Give the rules with `by` the earlier values that they show the model.

        `history(key)` has the times and values of the writes before the start, oldest first.
        """
        for router in self._routers:
            router.recall(history)

    def _on_settled(self) -> None:
        """Keys have had their time to come back after a reboot, to what was learned of them."""
        self.saved.delete_unloaded()
        self._retry_held(self.rules.values(), "rule")

    def set_skew(self, skew: float) -> None:
        """The wall clock has stepped, so look again at all that goes by the time of day."""
        self.clock.skew = skew
        self.saved.put(WALL, self._wall_entry)
        self._retry_held(self.rules.values(), "governor")
        for instance in self.instances():
            if instance.compiled.reads_calendar:
                self.clock.set(instance.timer, self.clock.present)
        for schedule in self.schedules.values():
            schedule.plan()
        if self.notifier.digest:
            self.notifier.digest.schedule.plan()

    def instances(self) -> Iterator[RuleInstance]:
        for rule in self.rules.values():
            yield from rule.instances.values()

    def apply(self, writes: Iterable[Write]) -> None:
        """Neighbours of one commit are seen together. Plain tuples have only their time to tell."""
        clock, by_key = self.clock, self.cache.by_key
        changed: list[CachedKey] = []
        events: list[CachedKey] = []
        previous: Any = None
        for write in writes:
            key, value, version, time, kind, _ = write
            if changed and (
                time != previous[3]
                or getattr(write, "commit", 0) != getattr(previous, "commit", 0)
                or by_key.get(key) in changed
            ):
                self._on_transaction(changed, events)
                changed, events = [], []
            previous = write
            if time > clock.now:
                if time > clock.due:
                    clock.run_before(time)
                clock.now = time
            cached = by_key.get(key)
            if kind == "set" or kind == "restore":
                if self._patterns and (cached is None or not cached.exists):
                    cached = self._instantiate(key)
                if cached is None:
                    continue
                cached.value = known(value) if isinstance(value, float) else value
                cached.version, cached.time, cached.exists = version, clock.now, True
                if kind == "set":
                    events.append(cached)
            elif cached is None:
                continue
            else:
                cached.value, cached.exists = UNKNOWN, False
            changed.append(cached)
        if changed:
            self._on_transaction(changed, events)

    def advance(self, now: float) -> None:
        """Let the time pass, up to and including `now`."""
        if self.clock.due <= now:
            self.clock.run_before(nextafter(now, inf))
        if now > self.clock.now:
            self.clock.now = now

    def feedback(self, record: dict[str, Any], kind: str) -> None:
        self.notifier.topics.feedback(record, kind, self.clock.now)
        self.notifier.learning.feedback(record, kind)
        self.notifier.governor.feedback(record["id"], record["topic"], kind)
        self._retry_held(self.rules.values(), "governor", "limit")

    def failed(self, record: dict[str, Any], action: str) -> None:
        """Give back what the decision's action used of the limits, since it failed for good."""
        self.notifier.failed(record, action)
        self.notifier.topics.note_state(record, record.get("ending", "failed"))
        self._retry_held(self.rules.values(), "governor", "limit")

    def note_approval(self, record: dict[str, Any], state: str) -> None:
        """The decision's task is "waiting" for a person, or has been "approved"."""
        self.notifier.topics.note_state(record, state)

    def mute(self, topic: str, seconds: float) -> None:
        self.notifier.governor.mute(topic, seconds)
        self._retry_held(self.rules.values(), "governor", "limit")

    def acknowledge(self, rule: str, key: str | None, who: str, fired_by: float = inf) -> int:
        """Acknowledge the rule's firings that began by then, or one key's. Returns how many."""
        compiled = self.rules.get(rule)
        return (
            self.notifier.escalations.acknowledge(compiled, key, who, fired_by) if compiled else 0
        )

    def take_decisions(self) -> list[Decision]:
        decisions, self.notifier.log.decisions = self.notifier.log.decisions, []
        return decisions

    def take_state(self) -> dict[str, object]:
        """The entries that have changed, with None for those that are gone."""
        entries = self.saved.take()
        for name in entries:
            if name[0] != VOLATILE:  # so no time that outlives a reboot is later than this one
                entries[WALL] = self._wall_entry()
                break
        entries[CLOCK] = (self.clock.now, self.notifier.log.serial)
        return entries

    def heartbeat_state(self) -> str:
        waits = {
            firing.waiting
            for rule in self._heartbeat_rules
            for key in rule.firing
            if (firing := rule.instances[key].firing)
        }
        if "model" in waits:
            return "deciding"
        if self.heartbeat and self.heartbeat.is_active:
            return "active"
        return "deferred" if "deferral" in waits else "waiting"

    def _instantiate(self, key: str) -> CachedKey | None:
        """Give the key an instance of each rule whose `for_each` matches it."""
        for matches, rule in self._patterns:
            if key not in rule.instances and matches(key) and self._has_room(rule, key):
                self._create(rule, key)
        return self.cache.by_key.get(key)

    def _has_room(self, rule: CompiledRule, key: str) -> bool:
        if len(rule.instances) < MAX_INSTANCES:
            return True
        for instance in rule.instances.values():
            if instance.it and not instance.it.exists and (instance.carried or not instance.firing):
                instance.close()  # it was only waiting out its cooldown, or for its key to return
                return True
        self._on_error(rule.rule.name, f"follows {MAX_INSTANCES:,} keys, and has no room for {key}")
        return False

    def _create(self, rule: CompiledRule, key: str | None) -> RuleInstance:
        rule.instances[key] = RuleInstance(
            rule, key, self.clock, self.cache, self._on_timer, self._on_error
        )
        return rule.instances[key]

    def _on_transaction(self, changed: list[CachedKey], events: list[CachedKey]) -> None:
        if len(changed) == 1:
            cached = changed[0]
            if cached.needs_hook:
                self._on_hooked_write(cached, bool(events))
            for instance in cached.samplers:
                if events:
                    instance.sample(events)
                else:
                    instance.seed()
            for instance in cached.readers:
                if not instance.is_stateless:
                    self._on_change(instance, cached, bool(events))
                elif events and instance.test(instance.when):
                    self.notifier.notify(instance, cached)
            return
        for cached in changed:
            if cached.needs_hook:
                self._on_hooked_write(cached, cached in events)
        for instance in dict.fromkeys(sampler for cached in events for sampler in cached.samplers):
            instance.sample(events)
        if len(events) < len(changed):
            for instance in dict.fromkeys(each for cached in changed for each in cached.samplers):
                instance.seed()
        causes = {reader: (cached, False) for cached in changed for reader in cached.readers}
        causes |= {
            r: (cached, True) for cached in events for r in cached.readers if cached in r.causes
        }
        for instance in sorted(causes, key=lambda reader: reader.timer.order):
            self._on_change(instance, *causes[instance])

    def _on_hooked_write(self, cached: CachedKey, is_event: bool) -> None:
        self.cache.note_return(cached, is_event)
        if cached.exists:
            self.cache.note_write(cached)
        if cached is self.notifier.governor.mode:
            self._retry_held(self.rules.values(), "governor", "limit")
        if is_event and cached.key == FEEDBACK:
            self._on_feedback(cached.value)
        if self.heartbeat:
            if is_event and cached.key == INTERACTION:
                self.heartbeat.interacted()
            self.heartbeat.follow_user()

    def _on_feedback(self, kind: object) -> None:
        if not isinstance(kind, str) or kind not in ANNOYANCE:
            self._on_error(FEEDBACK, 'its value must be "like", "dismiss" or "dislike"')
        elif latest := self.notifier.topics.latest:
            self.feedback(latest, kind)

    def _on_change(self, instance: RuleInstance, cached: CachedKey, is_event: bool) -> None:
        if instance.it is not None and not instance.it.exists:
            self._on_key_gone(instance, cached)
        elif instance.is_router:
            assert isinstance(instance, ValueRouter)
            for affected in instance.affected(cached, is_event):
                self._on_change(*affected)
        elif not instance.is_each:
            if instance.rule.on == "change":
                self._evaluate(instance, cached, is_event and cached in instance.causes)
        elif is_event:
            self._evaluate(instance, cached, True)
        elif not cached.exists:
            instance.set_progress(None, instance.recent_results)

    def _on_timer(self, instance: RuleInstance) -> None:
        if instance.it is not None and not instance.it.exists:
            self._on_key_gone(instance, None)
        elif instance.rule.on == "change":
            self._evaluate(instance, None, False)
        elif instance.rule.on == "heartbeat" and (firing := instance.firing):
            is_reminder = firing.waiting is None and firing.last
            if firing.due is None or is_reminder:
                return
            if firing.due <= self.clock.now:
                self._evaluate(instance, None, False)
            else:
                self.clock.set(instance.timer, firing.due)

    def _beat(self) -> None:
        self.beats += 1
        for rule in self._heartbeat_rules:
            self._evaluate_all(rule)

    def _evaluate_all(self, rule: CompiledRule) -> None:
        for instance in sorted(rule.instances.values(), key=lambda each: each.timer.order):
            if instance.it is None or instance.it.exists:
                self._evaluate(instance, None, True)

    def _lacks_keys(self, rule: CompiledRule) -> bool:
        """Whether the rule cannot be judged yet."""
        instances = rule.instances.values()
        return not instances or any(each.test(each.when) is None for each in instances)

    def _evaluate(self, instance: RuleInstance, cause: CachedKey | None, is_counted: bool) -> None:
        clock, firing = self.clock, instance.firing
        clock.wake = inf
        is_due = instance.evaluate(is_counted)
        if firing and not instance.firing:
            self._on_cleared(instance, firing, cause)
        wake = clock.wake  # before `notify`, which reads the message's functions too
        if is_due and not (cause is None and self._awaits_captures(instance)):
            self.notifier.notify(instance, cause)
        if wake < instance.timer.due and not instance.is_each:
            clock.set(instance.timer, wake)

    def _awaits_captures(self, instance: RuleInstance) -> bool:
        """Put off a notice that may be due only because nothing was reading its source."""
        firing, until = instance.firing, self.resumed.doubts_until(instance)
        if not firing or until <= self.clock.now:
            return False
        self.notifier.wait(instance, firing, None, until)
        return True

    def _on_cleared(self, instance: RuleInstance, firing: Firing, cause: CachedKey | None) -> None:
        self._retry_held(instance.compiled.inhibits, "rule")
        self.notifier.resolve(instance, firing, cause)

    def _on_key_gone(self, instance: RuleInstance, cause: CachedKey | None) -> None:
        """The instance clears, and is kept only to wait out its cooldown."""
        assert instance.it
        if instance.carried and self.cache.is_lost(instance.it.key):
            instance.carried.is_in_doubt = True
            return
        now, returns_by = self.clock.now, self.clock.booted + RETURN_SECONDS
        if not (instance.it.version or instance.firing) and now < returns_by:
            self.clock.set(instance.timer, returns_by)
            return
        if firing := instance.firing:
            instance.reset(QUIET)
            self._on_cleared(instance, firing, cause)
        instance.set_progress(None, 0)
        if now < instance.cooldown_end:
            self.clock.set(instance.timer, instance.cooldown_end)
        else:
            instance.close()

    def _retry_held(self, rules: Iterable[CompiledRule], *waits: str) -> None:
        """Notify again for the firings that wait for any of `waits`, which may have lifted."""
        for rule in rules:
            for key in rule.firing:
                self.notifier.retry(rule.instances[key], waits)
        if self.notifier.digest and "governor" in waits:
            self.notifier.digest.retry()


def _matcher(pattern: str) -> Callable[[str], object]:
    """A pattern reaches Shoal's own keys only if it says so."""
    outside = "" if pattern.startswith("shoal.") else r"(?!shoal\.)"
    return re.compile(outside + translate(pattern)).match
