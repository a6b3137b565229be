"""What a seed stands for: a config, and a list of writes and faults.

Each history has only some of the daemon's parts and some kinds of fault, since a rare sequence of
two kinds is likelier when the others are absent. Seeds take a few configs in turn,
so that a short run meets many, and a long one seldom has to parse another.

Rules last whole seconds, TTLs end on a half, and each wait has an odd fraction. So no two causes
fall within the clocks' rounding of each other, where either order would be right.
"""

import json
import random
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

_SEEDS_A_CONFIG = 100
_CONFIGS_AT_ONCE = 20
TTL = 2.5
ODD_SECONDS = 0.0213
MOST_WAITS = 40
LIMIT, LIMIT_SECONDS, GAP_SECONDS = 2, 6, 4
GROUP_SECONDS, SCHEDULE_SECONDS = 2, 3
DIGEST_AT = 6  # when the wall clock shows 08:00
PERSISTENT, WITHOUT_HISTORY = "p", "n"
DECLARED = ("a", "b", PERSISTENT, "t.*")  # with history; the rules must give "c" its own
INPUTS = (*DECLARED, "c", WITHOUT_HISTORY, "log", "m.*")
ACTIONS = {
    "hook": {"attempts": 2, "timeout": "8s"},
    "direct": {"attempts": 2, "timeout": "8s", "durable": False},
    "limited": {"attempts": 1, "timeout": "8s", "limit": f"{LIMIT}/{LIMIT_SECONDS}s"},
    "page": {"attempts": 3, "timeout": "8s", "disturbs": True},
    "patient": {"timeout": "8s"},
}
_WINDOWS = (
    "avg_over(c, %s) > 5",
    "max_over(c, %s) > 5",
    "count_over(c, %s) > 1",
    "increase(c, %s) > 4",
)
_NAMINGS = (
    "app.log.{count}",
    "app.log.{day}",
    "app.log-202701{day:02}",
    "app-2027-01-{day:02}.log",
)
_HEAD = f"""name = "simulation"
state_dir = "state"
timezone = "UTC"
[governor]
quiet_hours = false
gap = "{GAP_SECONDS}s"
per_hour = 999
per_day = 999
per_topic = 999
urgent_per_hour = 999
"""


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{k} = {_toml(v)}" for k, v in value.items()) + "}"
    return json.dumps(value)


def _table(header, fields):
    return header + "\n" + "".join(f"{k} = {_toml(v)}\n" for k, v in fields.items())


@dataclass(frozen=True)
class Rule:
    name: str
    reads: tuple[str, ...]
    fields: dict = field(hash=False)

    def __getitem__(self, name):
        return self.fields.get(name)

    @property
    def is_each(self):
        return self["on"] == "each" or bool(self["trigger"] or self["schedule"])

    @property
    def has_instances(self):
        return bool(self["for_each"] or self["by"])

    @property
    def actions(self):
        return self["action"] if isinstance(self["action"], list) else [self["action"]]

    @property
    def has_window(self):
        """Whether earlier writes than the latest count."""
        return any(call in self["when"] for call in ("_over(", "increase(", "prev("))

    @property
    def looks_back(self):
        return self.has_window or "age(" in self["when"] or bool(self["for"])

    @property
    def is_limited(self):
        return "limited" in self.actions or ("page" in self.actions and not self["urgent"])

    @property
    def is_paced(self):
        return self.is_limited or bool(self["cooldown"] or self["repeat"] or self["escalate"])

    def __str__(self):
        return f"{self.name}: " + ", ".join(f"{k} = {v!r}" for k, v in self.fields.items())


@dataclass(frozen=True)
class Setup:
    rules: tuple[Rule, ...]
    has_executor: bool = False
    log_naming: str = _NAMINGS[0]
    mqtt_ttl: float | None = None
    has_mqtt_5: bool = True
    has_inotify: bool = True
    has_digest: bool = False
    has_edits: bool = False

    @cached_property
    def reads(self):
        return sorted({key for rule in self.rules for key in rule.reads})

    @cached_property
    def without_history(self):
        """The rules give "c" a history only if one of them needs each of its writes."""
        is_needed = any(
            rule.is_each or rule.has_window or rule["by"] or " of " in (rule["for"] or "")
            for rule in self.rules
            if "c" in rule.reads
        )
        return {WITHOUT_HISTORY} if is_needed else {WITHOUT_HISTORY, "c"}

    @cached_property
    def actions(self):
        others = [r["resolved"] for r in self.rules] + [
            r["escalate"]["action"] for r in self.rules if r["escalate"]
        ]
        return sorted({*(name for r in self.rules for name in r.actions), *filter(None, others)})

    @cached_property
    def text(self):
        return self._text(self.rules)

    @cached_property
    def edited_text(self):
        """What a reload alternates with: the same, perhaps in other words, and one more rule."""
        rules = map(_reworded, self.rules) if self.has_edits else self.rules
        return self._text((*rules, replace(_bare(self.rules[0]), name="added")))

    @cached_property
    def bare_text(self):
        """Each rule's condition alone, which tells when it truly holds."""
        return self._text([_bare(rule) for rule in self.rules])

    def _text(self, rules):
        tables = [_table("[[rule]]", {"name": rule.name, **rule.fields}) for rule in rules]
        for name in {"direct", *self.actions}:
            hook = {"kind": "webhook", "url": f"http://receiver.invalid/{name}"}
            tables.append(_table(f"[action.{name}]", hook | ACTIONS[name]))
        if "log" in self.reads:
            tail = {"kind": "tail", "path": "logs/app.log", "start": "beginning"}
            tables.append(_table("[capture.log]", tail))
        if "m.x" in self.reads:
            ttl = {"ttl": self.mqtt_ttl} if self.mqtt_ttl else {}
            tables.append(_table("[capture.m]", {"kind": "mqtt", "topics": ["#"], **ttl}))
        if PERSISTENT in self.reads:
            tables.append(_table("[board]", {"persist": [PERSISTENT]}))
        if self.has_digest and any(rule.is_limited for rule in rules):
            tables.append(_table("[governor.digest]", {"at": "08:00", "action": "direct"}))
        return _HEAD + "".join(tables)


def _reworded(rule):
    """An edit that must change no notice. It would start a `for` again, so those are left."""
    when = rule["when"] if rule["for"] else f"True and ({rule['when']})"
    return replace(rule, fields=rule.fields | {"when": when})


def _bare(rule):
    names = "when", "clear", "on", "trigger", "schedule", "for_each", "by", "message"
    kept = {k: v for k, v in rule.fields.items() if k in names}
    resolved = {} if rule.is_each else {"resolved": "direct"}
    return replace(rule, fields=kept | {"action": "direct"} | resolved)


@dataclass(frozen=True)
class History:
    setup: Setup
    steps: tuple[tuple, ...]  # each is a method of `World`, and its arguments

    def __str__(self):
        lines = [f"rule {rule}" for rule in self.setup.rules]
        lines += [
            f"rotations are named {self.setup.log_naming}; inotify: {self.setup.has_inotify}"
        ] * ("log" in self.setup.reads)
        mqtt = f"MQTT {'5' if self.setup.has_mqtt_5 else '3.1.1'}, with ttl = {self.setup.mqtt_ttl}"
        lines += [mqtt] * ("m.x" in self.setup.reads)
        lines += ["with a digest"] * self.setup.has_digest
        lines += ["a reload rewords each `when`"] * self.setup.has_edits
        return "\n".join(lines + [" ".join(map(str, step)) for step in self.steps])


def _sometimes(rng, chance, **fields):
    return fields if rng.random() < chance else {}


def _condition(rng, key):
    """The keys that a rule on `key` reads, and its fields."""
    seconds, each = rng.choice((2, 3, 5)), {"on": "each"}
    if key == "log":
        lines = each | {"when": '"ERROR" in log', "message": "{log}"}
        burst = {"when": f'count_over("ERROR" in log, "{seconds}s") > 1'}
        return (key,), rng.choice((lines, lines, burst)) | _sometimes(rng, 0.2, by="len(log) % 2")
    if key == "t.*":
        fields = {"for_each": key, "when": "it > 5", "message": "{it}"}
        return (key,), fields | rng.choice(({}, each, {"for": f"{seconds}s"}))
    high = {"when": f"{key} > 5", "message": f"{{{key}}}"}
    if key == "c":
        window = {"when": rng.choice(_WINDOWS) % f'"{seconds}s"'}
        rising = high | {"when": "c > prev(c)"} | rng.choice(({}, each))
        lasting = high | {"for": rng.choice(("2 of 3", "2 of 3", f"{seconds}s"))}
        fields = rng.choice((window, window, rising, high | each, lasting))
        return (key,), fields | _sometimes(rng, 0.4, by="(c * 1000 + 0.5) % 2 < 1")  # its serial
    if key == "a" and rng.random() < 0.3:
        both = {"when": "a + b > 8", "message": "{a} {b}"}
        return ("a", "b"), both | rng.choice(({}, each, {"trigger": "a"}))
    if rng.random() < 0.1:
        return (key,), high | {"schedule": f"*/{SCHEDULE_SECONDS} * * * * *"}
    choices = [
        high,
        high | {"clear": f"{key} < 3"},
        high | {"for": f"{seconds}s"},
        {"when": f"not exists({key})"},
        {"when": f"age({key}) > {seconds}"},
    ]
    return (key,), rng.choice(choices + [high | each] * 2 * (key != WITHOUT_HISTORY))


@lru_cache(maxsize=_CONFIGS_AT_ONCE)
def _setup(number):
    rng = random.Random(f"config {number}")
    keys = rng.sample(
        ("a", "a", "b", "c", "c", "n", "p", "t.*", "log", "log", "m.x"), rng.choice((1, 1, 2, 3))
    )
    actions = rng.sample(("direct", "direct", "hook", "hook", "limited", "page", "patient"), 2)
    rules = []
    for index in range(rng.randint(len(keys), len(keys) + 1)):
        reads, fields = _condition(rng, keys[index % len(keys)])
        rule = Rule(f"r{index}", reads, fields)
        fields["action"] = action = rng.choice(actions)
        fields |= _sometimes(rng, 0.15, action=sorted(set(actions)))
        fields |= _sometimes(rng, 0.15, cooldown="3s") | _sometimes(rng, 0.15, urgent=True)
        if not rule.is_each:
            fields["resolved"] = "direct" if action == "direct" else "hook"
            escalate = {"after": "3s", "action": rng.choice(("direct", "hook", "patient"))}
            fields |= _sometimes(rng, 0.15, repeat="4s") | _sometimes(rng, 0.2, escalate=escalate)
        if rule.has_instances:
            fields |= _sometimes(rng, 0.35, group=f"{GROUP_SECONDS}s")
        if rules:
            fields |= _sometimes(rng, 0.15, unless=[rules[0].name])
        rules.append(rule)
    mqtt = rng.choice((None, TTL)), rng.random() < 0.5
    parts = rng.random() < 0.15, rng.choice(_NAMINGS), *mqtt, rng.random() < 0.6
    has_digest = any(rule.is_limited for rule in rules) and rng.random() < 0.5
    return Setup(tuple(rules), *parts, has_digest, has_edits=rng.random() < 0.5)


class _Author:
    """Each method returns the next few steps."""

    def __init__(self, rng, setup):
        self._rng, self._setup = rng, setup
        self._serial = self._waits = 0
        self._processes = ["rules"] * 3 + ["executor", "worker"] * setup.has_executor
        for key, name in ("log", "tail"), ("m.x", "mqtt"), (PERSISTENT, "persist"):
            self._processes += [name] * 2 * (key in setup.reads)

    def _value(self):
        """No two are equal, so a notice tells which write it is about."""
        self._serial += 1
        return round(self._rng.choice((1, 4, 7, 9)) + self._serial / 1000, 3)

    def _key(self):
        return self._rng.choice(self._setup.reads).replace("*", self._rng.choice("12"))

    def _line(self):
        return [("line", f"{'ERROR' if self._value() > 3 else 'fine'} {self._serial}")]

    def write(self):
        if (key := self._key()) == "log":
            return self._line()
        rng, value = self._rng, self._value()
        if key == "m.x":
            is_cleared = rng.random() < 0.08
            return [
                ("publish", None, True) if is_cleared else ("publish", value, rng.random() < 0.5)
            ]
        if key in "ab" and rng.random() < 0.25:
            if rng.random() < 0.5:
                return [("commit", {"a": value, "b": self._value()})]
            return [("burst", [(name, self._value()) for name in rng.choices("ab", k=3)])]
        return [("set", key, value)]

    def wait(self):
        self._waits += 1
        return [("wait", self._rng.choice((0, 1, 1, 2, 4)))] * (self._waits <= MOST_WAITS)

    def end_key(self):
        if (key := self._key()) in ("log", "m.x"):
            return []
        is_deleted = self._rng.random() < 0.3
        steps = [("delete", key) if is_deleted else ("set", key, self._value(), TTL)]
        if self._rng.random() < 0.3:  # the rules then start on a history whose key is gone
            steps += [("wait", 0 if is_deleted else 3), ("reload",)]
        return steps

    def _outage(self, *steps):
        return [*steps, ("recover",)] if self._rng.random() < 0.3 else list(steps)

    def stop(self):
        return self._outage(
            ("stop", self._rng.choice([p for p in self._processes if p != "worker"]))
        )

    def _trap(self, what):
        points = self._rng.choice((0, self._rng.randint(1, 8), self._rng.randint(1, 24)))
        return self._outage((what, self._rng.choice(self._processes), points), *self.write())

    def kill(self):
        return self._trap("kill")

    def pause(self):
        return self._trap("pause")

    def recover(self):
        return [("recover",)]

    def reload(self):
        return [("reload",)]

    def reboot(self):
        damaged = ["decide.db"] * (self._rng.random() < 0.1)
        return [("reboot", self._rng.choice((1, 1, 7)), *damaged)]

    def step_clock(self):
        return [("step_clock", self._rng.choice((-3600, -3, 3, 3600)))]

    def fill(self):
        return [("fill",)]

    def rotate(self):
        return [("rotate", self._rng.choice(("rename", "copy")))]

    def compress(self):
        return [*self.rotate(), ("compress",)]

    def rotate_unseen(self):
        """Rotations that only their names and times can put in order."""
        kinds = self._rng.choices((self.rotate, self._line, self.step_clock), (2, 2, 1), k=4)
        return self._outage(("stop", "tail"), *(step for kind in kinds for step in kind()))

    def disconnect(self):
        return [("disconnect", self._rng.random() < 0.3)]

    def ack(self):
        rules = [rule for rule in self._setup.rules if rule["escalate"] or rule["repeat"]]
        return [*self.write(), *self.wait(), ("ack", self._rng.choice(rules).name)]

    def fail(self):
        action = self._rng.choice(self._setup.actions)
        state = self._rng.choice(("down", "hung", "hung", "up"))
        return [("set_receiver", action, state), *self.write(), *self.write()]


def history_of(seed):
    block = seed // (_SEEDS_A_CONFIG * _CONFIGS_AT_ONCE)
    setup, rng = _setup(block * _CONFIGS_AT_ONCE + seed % _CONFIGS_AT_ONCE), random.Random(seed)
    author = _Author(rng, setup)
    general = ["end_key", "stop", "kill", "kill", "pause", "reload", "reboot", "step_clock", "fill"]
    faults = rng.sample(general, rng.choice((1, 2, 2, 3)))
    if "log" in setup.reads:
        faults += ["rotate", rng.choice(("rotate", "compress", "rotate_unseen"))]
    faults += ["disconnect"] * ("m.x" in setup.reads) + ["fail"] * 2 * setup.has_executor
    faults += ["ack"] * any(rule["escalate"] or rule["repeat"] for rule in setup.rules)
    steps = []
    for _ in range(rng.randint(30, 80) if rng.random() < 0.02 else rng.randint(4, 12)):
        kind = rng.choices(("write", "wait", "recover", rng.choice(faults)), (8, 4, 1, 6))[0]
        steps += getattr(author, kind)()
    return History(setup, tuple(steps))


def simpler(history):
    """Histories with a step or a rule less."""
    steps, rules = history.steps, history.setup.rules
    size = len(steps) // 2 or 1
    while size:
        for start in range(0, len(steps), size):
            yield replace(history, steps=steps[:start] + steps[start + size :])
        size //= 2
    for gone in rules:
        kept = tuple(rule for rule in rules if rule is not gone)
        if kept and not any(gone.name in (rule["unless"] or ()) for rule in kept):
            yield replace(history, setup=replace(history.setup, rules=kept))
