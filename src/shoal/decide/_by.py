"""`by`: an instance for each value, light enough that a rule can hold 100,000 of them.

The rule's expressions are bound once, to its `ValueRouter`, and read whichever instance is the
router's `current`. An instance has its own copy of the keys that `by` reads, which holds only the
writes that had its value, and its own state for each function that follows those. All other keys,
and functions of them alone, are shared.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from hashlib import blake2b
from math import inf
from typing import Any

from shoal.board import to_json
from shoal.decide._clock import Clock
from shoal.decide._function_state import LONG_MEMORY, FunctionState
from shoal.decide._key_cache import RECENT_VALUES, CachedKey, KeyCache, Recent
from shoal.decide.compiled import CompiledRule
from shoal.decide.instance import QUIET, InstanceState, RuleInstance, load_instances
from shoal.decide.prompt import cut
from shoal.decide.saved_state import VOLATILE, entry_name
from shoal.decide.scope import IT, IT_KEY, NO_VALUE, UNKNOWN, Scope, StatefulCall, Thunk
from shoal.decide.unrouted import UnroutedWrites
from shoal.time_limit import time_limited
from shoal.units import DAY

MAX_VALUES = 100_000
MAX_VALUE_CHARACTERS = 4096
_KEY_CHARACTERS = 200
_REMEMBERED_VALUES = 10_000  # whose latest writes are kept for the model
_ASSURED_VALUES = 256  # that a rule may hold even if another's have taken all the room


def _key_of(value: object) -> str:
    text = value if isinstance(value, str) else str(value)
    if len(text) > MAX_VALUE_CHARACTERS:
        raise OverflowError(f"a value of `by` has {MAX_VALUE_CHARACTERS:,} characters at most")
    data = text.encode(errors="backslashreplace")
    if len(text := data.decode()) <= _KEY_CHARACTERS:
        return text
    return f"{text[: _KEY_CHARACTERS - 17]}…{blake2b(data, digest_size=8).hexdigest()}"


class _OwnKeys(KeyCache):
    """The cache as a rule's instances see it. Each stores the times of its own keys itself."""

    def __init__(self, shared: KeyCache, routed: frozenset[str]) -> None:
        self.saved, self._shared, self._routed = shared.saved.packed, shared, routed

    def keep_age(self, cached: CachedKey) -> None:
        pass

    def is_lost(self, key: str) -> bool:
        return self._shared.is_lost(key)

    def is_unwritten(self, cached: CachedKey) -> bool:
        if cached.key in self._routed:
            return not cached.version
        return self._shared.is_unwritten(cached)


class ValueRouter(RuleInstance):
    """It stands for the rule among the readers of keys, and is itself never evaluated."""

    def __init__(
        self,
        compiled: CompiledRule,
        clock: Clock,
        cache: KeyCache,
        on_timer: Callable[[RuleInstance], None],
        on_error: Callable[[str, str], None],
    ) -> None:
        self.current: ValueInstance
        self.own_calls: dict[tuple[str, str, float], tuple[StatefulCall, Thunk]] = {}
        self._own_cache, self._on_timer = _OwnKeys(cache, compiled.routed), on_timer
        self._by_last_write = OrderedDict[str, ValueInstance]()  # those that may be evicted
        self._written: ValueInstance | None = None  # by the transaction in hand
        self.recent = OrderedDict[str | None, dict[str, Recent]]()  # it outlasts idle instances
        super().__init__(compiled, None, clock, cache, on_timer, on_error)
        assert compiled.by
        self.is_stateless, self.is_router = False, True
        self._by = compiled.by.bind(_SharedKeys(self))
        # Each such write is a job of its own, which must not go undone for lack of a field.
        self._takes_every_write = compiled.routed <= {*self.rule.triggers} and not self.own_calls
        self._unrouted = UnroutedWrites(compiled, cache.saved, on_error, self._takes_every_write)
        self._routed = self._use_all(compiled.routed)
        sampled = {key for call, _ in self.own_calls.values() for key in call.keys}
        self._shared_samples = self._use_all(frozenset(sampled - compiled.routed))
        for cached in self._routed | self._shared_samples:
            if self not in cached.samplers:
                cached.samplers.append(self)
        self._shared = list(self.watched - self._routed)
        self._seen: list[int] = []
        # The latest write is stored only if the rule may come to read it with no new one.
        self.keeps_writes = not self.is_each or bool(self._shared or self.rule.schedule)
        self.keeps_writes &= not compiled.routed.isdisjoint(compiled.read_directly)
        is_moved = self._shared or compiled.reads_calendar or compiled.rules_read
        is_visited = self.rule.schedule or self.rule.on == "heartbeat"
        self.memory = DAY if is_visited or (is_moved and self.keeps_writes) else 0.0

    def _use(self, name: str) -> CachedKey:
        return super()._use(min(self.compiled.routed) if name == IT else name)

    def read(self, name: str) -> Thunk:
        if name == IT:
            return lambda: self.current.value_of_by
        if name == IT_KEY:
            return lambda: self.current.key
        if name in self.compiled.routed:
            return lambda: self.current.own_keys[name].value
        return super().read(name)

    def bind_state(self, call: StatefulCall, code: Callable[..., Any]) -> Callable[..., Any]:
        own = {IT, IT_KEY, *self.compiled.routed}
        if call.state.is_shared or (call.keys and call.keys.isdisjoint(own)):
            return super().bind_state(call, code)
        if (identity := call.identity) not in self.own_calls:
            source = call.bind(self)  # first, so that a call inside it is sampled before it
            self.own_calls[identity] = call, source
        return lambda *operands: code(self.current.own_states[identity], *operands)

    def restore_values(self) -> Iterator[ValueInstance]:
        """Nothing is restored if `by` has been edited, since the values mean something else."""
        saved, packed, rule = self._cache.saved, self._own_cache.saved, self.rule
        if saved.load(name := f"by {rule.name}") != rule.by:
            saved.put(name, lambda: rule.by)
            return
        recent = packed.load_group(f"{VOLATILE}value {rule.name}")
        lasting = packed.load_group(f"known {rule.name}")
        entries = load_instances(rule, saved)
        keys = {*recent, *lasting, *entries}
        for key in sorted(keys, key=lambda key: (recent[key][1] if key in recent else -inf, key)):
            instance = self._create(key, lasting.get(key, key))
            instance.is_known = key in lasting
            if key in recent:
                instance.load(*recent[key])
            instance.restore(*entries.get(key, (None, None)))
            yield instance

    def start(self) -> None:
        self._seen = self._shared_versions()

    def sample(self, written: list[CachedKey]) -> None:
        super().sample(written)
        self._written = None
        if routed := [cached for cached in written if cached in self._routed]:
            self._written = self._route(routed[0])
        if instance := self._written:
            instance.write(routed)
            if self.compiled.may_ask and not self.compiled.is_sure:
                self._remember(instance.key, routed)
            self._sample_own(instance, {IT, *(cached.key for cached in written)})
        if not self._shared_samples.isdisjoint(written):
            shared = {cached.key for cached in written if cached not in self._routed}
            for other in self.compiled.instances.values():
                if other is not instance and isinstance(other, ValueInstance):
                    self._sample_own(other, shared)

    def recall(self, history: Callable[[str], Iterable[tuple[float, Any]]]) -> None:
        """Fill `recent` from the past writes of the key, if `by` reads only one."""
        if not self.compiled.may_ask or self.compiled.is_sure or len(self._routed) != 1:
            return
        (cached,) = self._routed
        present = cached.time, cached.value
        for write in history(cached.key):
            cached.time, cached.value = write
            with suppress(Exception):  # it was reported when it was written
                if key := self._value_of_by()[0]:
                    self._remember(key, [cached])
        cached.time, cached.value = present

    def _remember(self, key: str | None, written: list[CachedKey]) -> None:
        own = self.recent.pop(key, {})
        own = self.recent[key] = {} if key == NO_VALUE else own
        for cached in written:
            recent = own.setdefault(cached.key, deque(maxlen=RECENT_VALUES))
            recent.append((cached.time, cut(to_json(cached.value), 500, 16, depth=3)))
        if len(self.recent) > _REMEMBERED_VALUES:
            self.recent.popitem(last=False)

    @time_limited
    def _sample_own(self, instance: ValueInstance, written: set[str]) -> None:
        self.current = instance
        for identity, state in instance.own_states.items():
            sample = getattr(state, "sample", None)
            if sample and not written.isdisjoint(self.own_calls[identity][0].keys):
                try:
                    sample()
                except Exception as error:
                    instance.report(error)

    def affected(
        self, cached: CachedKey, is_event: bool
    ) -> list[tuple[RuleInstance, CachedKey, bool]]:
        """The instances that a transaction concerns, with its cause as each one sees it."""
        written, self._written = self._written, None
        found: list[tuple[RuleInstance, CachedKey, bool]] = []
        if written and is_event and cached in self._routed:
            found.append((written, cached, True))
        if self._shared and (versions := self._shared_versions()) != self._seen:
            changed = zip(self._shared, versions, self._seen, strict=True)
            cause = next(each for each, new, old in changed if new != old)
            self._seen, done = versions, written if found else None
            is_event = is_event and (cached is cause or cause.exists)
            instances = self.compiled.instances.values()
            found += [(each, cause, is_event) for each in instances if each is not done]
        return found

    def _shared_versions(self) -> list[int]:
        return [cached.version if cached.exists else -1 for cached in self._shared]

    @time_limited
    def _value_of_by(self) -> tuple[str, object]:
        """The key and the value of `by`. The key is empty if the write has no value."""
        if (value := self._by()) is UNKNOWN or value is None:
            return "", None
        value = value if type(value) is str else to_json(value)
        return _key_of(value), value

    def _identify(self) -> tuple[str, object]:
        try:
            return self._value_of_by()
        except Exception as error:
            self.report(error, "by")
            return "", None

    def _route(self, written: CachedKey) -> ValueInstance | None:
        key, value = self._identify()
        if not self._unrouted.is_over:
            if key:
                self._unrouted.end()
            else:
                self._unrouted.add(written.value, self._clock.now)
        if not (key or (self._takes_every_write and written.exists)):
            return None
        key, value = (key, value) if key else (NO_VALUE, None)
        instances, order = self.compiled.instances, self._by_last_write
        order.pop(key, None)
        is_new = key not in instances
        if (limit := self._limit_reached(is_new)) and not self._evict(limit) and is_new:
            self._on_error(self.rule.name, f"{limit}, and all are firing: {key} is not followed")
            return None
        instance = self._create(key, value) if is_new else instances[key]
        assert isinstance(instance, ValueInstance)
        if is_new and any(state.outlives_reboot for state in instance.own_states.values()):
            instance.save_value()
        order[key] = instance
        return instance

    def _create(self, key: str, value: object) -> ValueInstance:
        instance = ValueInstance(self, key, value, self._own_cache, self._on_value_timer)
        self.compiled.instances[key] = self._by_last_write[key] = instance
        return instance

    def _limit_reached(self, is_new: bool) -> str | None:
        held = len(self.compiled.instances)
        if is_new and held >= MAX_VALUES:
            return f"holds {held:,} values of `by`, which is the most"
        if held > _ASSURED_VALUES and self._own_cache.saved.spare_chunks < 0:
            return f"holds {held:,} values of `by`, and the board has no room for more"
        return None

    def _evict(self, why: str) -> bool:
        while self._by_last_write:
            _, oldest = self._by_last_write.popitem(last=False)
            if not oldest.firing:
                oldest.close()
                self._on_error(self.rule.name, f"{why}: those written longest ago are forgotten")
                return True
        return False

    def _on_value_timer(self, instance: RuleInstance) -> None:
        assert isinstance(instance, ValueInstance) and instance.key
        self._on_timer(instance)
        if instance.firing:
            return
        if (idle_at := instance.idle_at()) <= self._clock.now:
            self._by_last_write.pop(instance.key, None)
            instance.close()
        else:
            self._by_last_write.setdefault(instance.key, instance)
            self._clock.set(instance.timer, idle_at)


class _SharedKeys(Scope):
    """The keys as they are on the board, from which `by` is computed."""

    def __init__(self, router: ValueRouter) -> None:
        self._router = router

    def read(self, name: str) -> Thunk:
        return RuleInstance.read(self._router, name)


def _bound_once(name: str) -> Any:
    """An attribute of the router. Getting it makes the instance the one that it reads."""

    def get(instance: ValueInstance) -> Any:
        router = instance.router
        router.current = instance
        return getattr(router, name)

    return property(get)


class ValueInstance(RuleInstance):
    when, clear, inputs = _bound_once("when"), _bound_once("clear"), _bound_once("inputs")
    value, urgency = _bound_once("value"), _bound_once("urgency")
    message, topic = _bound_once("message"), _bound_once("topic")
    resolved_message = _bound_once("resolved_message")
    attached, context = _bound_once("attached"), _bound_once("context")
    causes, watched = _bound_once("causes"), _bound_once("watched")

    def __init__(
        self,
        router: ValueRouter,
        key: str,
        value: object,
        cache: KeyCache,
        on_timer: Callable[[RuleInstance], None],
    ) -> None:
        self.router, self.value_of_by = router, value
        self.is_known = False  # its value is stored to outlive a reboot
        super().__init__(router.compiled, key, router._clock, cache, on_timer, router._on_error)

    def _bind(self) -> None:
        self.written = self._clock.now
        self.own_keys = {name: CachedKey(name, self.written) for name in self.compiled.routed}
        self.own_states: dict[tuple[str, str, float], FunctionState] = {}
        for identity, (call, source) in self.router.own_calls.items():
            followed = self._use_all(call.keys)
            self.own_states[identity] = self._new_state(call, source, followed)

    @property
    def cached_keys(self) -> dict[str, CachedKey]:  # type: ignore[override]
        return self.router.cached_keys | self.own_keys

    def _use(self, name: str) -> CachedKey:
        shared = self.router._use(name)
        return self.own_keys.get(shared.key, shared)

    def read(self, name: str) -> Thunk:
        self.router.current = self
        return self.router.read(name)

    def state_of(self, call: StatefulCall) -> FunctionState:
        self.router.current = self
        return self.own_states.get(call.identity) or self.router.state_of(call)

    def recent_values(self) -> dict[str, Recent]:
        return super().recent_values() | self.router.recent.get(self.key, {})

    def write(self, routed: list[CachedKey]) -> None:
        """Take the writes that had its value."""
        for cached in routed:
            own = self.own_keys[cached.key]
            own.value, own.version, own.time = cached.value, cached.version, cached.time
            own.exists = True
        self.written = self._clock.now
        self._cache.saved.put(self._entry_name(f"{VOLATILE}value"), self._entry)
        if self.timer.due == inf:
            self._clock.set(self.timer, self.idle_at())

    def test(self, condition: Thunk) -> bool | None:
        """By the router, so that all the values share one limit on slow input."""
        return self.router.test(condition)

    def seed(self) -> None:
        pass

    def idle_at(self) -> float:
        """When nothing that it holds will matter any more, unless it is firing."""
        memory = self.router.memory if self.state is QUIET else LONG_MEMORY
        for state in self.own_states.values():
            memory = max(memory, state.memory)
        if self.true_since is not None:
            memory = max(memory, self.compiled.for_seconds)
        return max(self.written + memory, self.cooldown_end)

    def enter(self, state: InstanceState) -> None:
        super().enter(state)
        if not self.firing:
            self._clock.set(self.timer, max(self.idle_at(), self._clock.now))

    def _entry_name(self, kind: str) -> str:
        return entry_name(f"{kind} {self.rule.name}", self.key)

    def _entry(self) -> object:
        keeps = self.router.keeps_writes
        writes = {
            key: [own.version, own.time, *[own.value] * (keeps and own.value is not UNKNOWN)]
            for key, own in self.own_keys.items()
            if own.exists
        }
        return [None if self.value_of_by == self.key else self.value_of_by, self.written, writes]

    def load(self, value: object, written: float, writes: dict[str, list[Any]]) -> None:
        self.value_of_by, self.written = self.key if value is None else value, written
        for key in writes.keys() & self.own_keys.keys():
            own = self.own_keys[key]
            own.version, own.time, own.value = [*writes[key], UNKNOWN][:3]
            own.exists = True

    def save_value(self) -> None:
        self.is_known = True
        self._cache.saved.put(self._entry_name("known"), lambda: self.value_of_by)

    def save_firing(self) -> None:
        super().save_firing()
        if not self.is_known and self.value_of_by != self.key:  # its key does not tell its type
            self.save_value()

    def _release(self) -> None:
        for state in self.own_states.values():
            state.forget()
        self._cache.saved.delete(self._entry_name(f"{VOLATILE}value"))
        self._cache.saved.delete(self._entry_name("known"))
