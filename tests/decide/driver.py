"""An engine on a virtual clock, whose state is stored as the daemon stores it."""

from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from shoal.board import decode, encode
from shoal.decide.engine import Engine
from shoal.decide.prompt import Answer
from shoal.decide.resumed import CapturesResumed
from shoal.decide.saved_state import persistent
from shoald.config import parse
from shoald.pipeline import Pipeline

NOON = datetime(2030, 1, 7, 12, tzinfo=UTC).timestamp()
MINUTE, HOUR, DAY = 60, 3600, 86400
ACTIONS = """
[action.note]
kind = "log"
[action.other]
kind = "log"
[action.page]
kind = "log"
disturbs = true
"""
LLM = '[llm]\nurl = "http://127.0.0.1:1/v1"\nmodel = "none"\n'


def rule(when, name="r", action="note", **fields):
    """A [[rule]] table. `for` is spelled `for_`."""
    fields = {"name": name, "when": when, "action": action, **fields}
    return "[[rule]]\n" + "".join(f"{k.rstrip('_')} = {toml(v)}\n" for k, v in fields.items())


def toml(value):
    if isinstance(value, str):
        return f"'''{value}'''"
    if isinstance(value, list):
        return f"[{', '.join(map(toml, value))}]"
    return str(value).lower()


def config_of(text, zone="UTC"):
    return parse(f'name = "test"\ntimezone = "{zone}"\n{text}{ACTIONS}', Path("/nowhere"))


def answer(score, action="note", cost=0):
    return Answer("it seems so", 50, 50, cost, score, "Have a look", action)


class Driver:
    """Times are seconds from `start`."""

    def __init__(self, text, start=NOON, zone="UTC"):
        self.config, self.start, self.now = config_of(text, zone), start, 0
        self.stored, self.board, self.versions = {}, {}, count(1)
        self.decisions, self.errors = [], []
        self.restart()

    def restart(self, text=None, after=0, captures=()):
        """A new process, `after` seconds later, perhaps with a new config or new `captures`."""
        self.config = config_of(text) if text else self.config
        self.now += after
        saved = {name: decode(value) for name, value in self.stored.items()}
        self.engine = Engine(
            Pipeline.compile(self.config).rules.policy,
            self.config.zone,
            self.start + self.now,
            saved,
            on_error=lambda *error: self.errors.append(error),
        )
        self.engine.resumed = CapturesResumed(self.start + self.now, frozenset(captures))
        self.engine.start(self.board.values(), restored=self.board)
        self.commit()

    def reboot(self, after=0, restored=()):
        self.stored, self.board = persistent(self.stored), dict(restored)
        self.restart(after=after)

    def commit(self):
        self.decisions += self.engine.take_decisions()
        for name, value in self.engine.take_state().items():
            self.stored[name] = encode(value)
            if value is None:
                del self.stored[name]
        return self

    def set(self, at, values=None, kind="set", **more):
        self.now = at
        pairs = {**(values or {}), **more}.items()
        writes = [(k, v, next(self.versions), self.start + at, kind, 0) for k, v in pairs]
        self.board.update({write[0]: write for write in writes})
        self.board = {key: w for key, w in self.board.items() if w[4] != "expire"}
        self.engine.apply(writes)
        return self.commit()

    def expire(self, at, key):
        return self.set(at, {key: None}, "expire")

    def until(self, at):
        self.now = at
        self.engine.advance(self.start + at)
        return self.commit()

    def feedback(self, kind, record=None):
        self.engine.feedback(record or self.records("act")[-1], kind)
        return self.until(self.now)

    def mute(self, seconds, topic=""):
        self.engine.mute(topic, seconds)
        return self.until(self.now)

    def reply(self, at, result):
        """Answer the oldest call."""
        self.until(at)
        self.engine.llm_queue.answer(next(iter(self.calls)), result)
        return self.until(at)

    @property
    def calls(self):
        return self.engine.llm_queue.calls()

    def records(self, outcome=None):
        return [d.record for d in self.decisions if outcome in (None, d.record["outcome"])]

    def time_of(self, record):
        return round(record["trace"]["decided"] - self.start, 3)

    @property
    def story(self):
        return [(self.time_of(record), record["outcome"]) for record in self.records()]

    @property
    def acts(self):
        return [self.time_of(record) for record in self.records("act")]

    @property
    def messages(self):
        return [record["message"] for record in self.records() if record["task"]]
