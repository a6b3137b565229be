"""What every kind of action has and does, and what it is handed each time that it runs.

A kind is a subclass of `Action` that gives its name as `tag`, and overrides `perform`.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, to_builtins

from shoal.board import encode, to_json
from shoal.decide.arguments import Schema, with_numbers
from shoal.decide.scope import UNKNOWN
from shoal.decide.template import Template
from shoal.errors import ShoalError
from shoal.tasks import Permanent, Task
from shoal.units import parse_rate
from shoald.fields import ConfigError, ConfigTable, Period
from shoald.needs import Part
from shoald.process import action_keys
from shoald.process.context import Context

Attempts = Annotated[int, Meta(ge=1, le=10**9)]

# With the bus's backoff, which doubles from 0.5 s up to 45-60 s, these span an hour at least.
AN_HOUR_OF_ATTEMPTS = 88
KEPT_OUTPUT = 4096
KEPT_VALUE_BYTES = 65_536


class KeyWrite(NamedTuple):
    key: str
    value: Any
    ttl: float | None = None


class ActionInput:
    """An action's task, and its templates to fill from that.

    The payload is a decision record, or anything at all if the task was submitted by hand. It is
    only ever data: what to run and where to write come from the config.
    """

    def __init__(self, task: Task, templates: Mapping[str, Template]) -> None:
        self.task = task
        self._templates = templates
        payload = task.payload
        if not isinstance(payload, dict):
            payload = {} if payload is None else {"message": payload}
        # The task's id is in every record, as `id` or else as `task`, so that no two are alike.
        self.record: dict[str, Any] = {"id": task.id, **payload}
        if self.record["id"] != task.id:
            self.record["task"] = task.id
        self.is_decision = "trace" in payload and payload.get("task") == task.id
        self.message = str(self.record.get("message") or self.record.get("rule") or task.kind)

    def json_line(self) -> bytes:
        """The record as one line of ASCII, so that no character in it passes for a line ending."""
        return json.dumps(to_json(self.record)).encode() + b"\n"

    def fill(
        self,
        text: str,
        *,
        typed: bool = False,
        strict: bool = True,
        escape: Callable[[str], str] | None = None,
        first: Mapping[str, Any] | None = None,
    ) -> Any:
        """One of the action's templates, filled from the record's fields and then its inputs.

        If `typed`, a lone `{expression}` keeps its type. If `strict`, a missing value fails the
        task, and otherwise it reads "unknown". The text of each field goes through `escape`. The
        names in `first` come before all others.
        """
        template, inputs = self._templates[text], self.record.get("inputs")
        names = {"rule": self.task.kind, **self.record, "message": self.message}
        names = (inputs if isinstance(inputs, dict) else {}) | names | dict(first or {})
        if strict and (unknown := sorted(key for key in template.keys if names.get(key) is None)):
            raise Permanent(f"cannot fill {text!r}: the record has no value for {unknown[0]}")
        return template.value(names) if typed else template.render(names, escape)

    def fill_data(self, data: Any) -> Any:
        """A TOML value as JSON-able data, with each of its strings filled as a template."""
        if isinstance(data, str):
            return to_json(self.fill(data, typed=True, strict=False))
        if isinstance(data, dict):
            return {name: self.fill_data(item) for name, item in data.items()}
        if isinstance(data, list):
            return [self.fill_data(item) for item in data]
        return to_json(to_builtins(data))


class Invocation(ActionInput):
    """One attempt at an action's task.

    `record` is the decision, `message` is its message, and `task` is the task. What the action puts
    in `output` is what its `result` keeps.
    """

    def __init__(self, context: Context, task: Task, templates: Mapping[str, Template]) -> None:
        super().__init__(task, templates)
        self.context = context
        self.output: Any = None  # what it printed, was answered or returned, for `result`
        self.is_evidence = task.id.startswith(action_keys.EVIDENCE)  # the model reads its output


def templates_in(place: str, data: Any) -> Iterator[tuple[str, str]]:
    """Each string that `fill_data` would fill, after its place."""
    if isinstance(data, str):
        yield place, data
    elif isinstance(data, dict):
        for name, item in data.items():
            yield from templates_in(f"{place}.{name}", item)
    elif isinstance(data, list):
        for index, item in enumerate(data):
            yield from templates_in(f"{place}[{index}]", item)


def refuse_json_text(place: str, data: Any) -> None:
    if isinstance(data, str) and re.match(
        r"""\s*(\[\s*)*(\{+\s*"[^"]*"\s*:.*\{|\[\s*"\{)""", data, re.S
    ):
        why = "a template cannot fill JSON text, since a quote in a value would break it"
        raise ConfigError(
            place, f'{why}: write a table, as in {place} = {{ text = "{{message}}" }}'
        )


class Approval(ConfigTable, frozen=True, kw_only=True):
    """Whom to ask before each run of an action, and how long to wait for the answer."""

    via: str
    """The action that sends the request.

    The request is a decision of an urgent rule, `ACTION/approve`, so quiet hours, modes and the gap
    between notices do not hold it. A mute, `urgent_per_hour` and a `limit` on this action do. There
    is then an alert that nobody was asked, and `shoal approve` still lists the run.

    It shows what would be done in up to 2,000 characters. Secrets are hidden, and so are a
    webhook's headers and any long token in its URL.
    """
    within: Annotated[Period, Meta(le=366 * 86400)] = 900.0
    """How long a request waits before it lapses.

    It goes by the wall clock, and runs on while the daemon is down. At most 32 requests for one
    action are open at once. Further runs wait for their turn, and their time begins when they ask.
    A run as `evidence` is cancelled at `llm.timeout`, however long this is.
    """
    when: str | None = None
    """Ask only for the runs of which this is true, as in `"amount > 50"`. Default: for all.

    The expression reads a function's parameters by name, and whatever the action's templates can.
    If it is unknown or fails, the run waits for approval.
    """


class Action(Part, frozen=True, kw_only=True, tag_field="kind"):
    """What a rule does. Every kind takes these fields.

    An action handles the tasks whose kind is its name. A task that is submitted by hand has the
    action's `attempts`, `timeout` and `durable` unless it gives others, and is not held by `limit`.

    Templates are written like a rule's `message`. They can read the record's fields (`{message}`,
    `{rule}`, `{id}`, `{time}`, `{outcome}`, `{score}`, `{reason}`), `{it}` and `{it_key}`, and any
    key as it was when the rule fired. `now()`, `hour()`, `weekday()` and `during` go by the
    decision's time, so they are the same at every attempt. Write `{{` for a brace. Windows, `age`
    and `novel` belong in the rule's message. If a value is absent, the action fails and does
    nothing; but in a `title`, a `body` or a table `payload` it reads "unknown", or null where it
    stands alone.

    The pause between attempts doubles from half a second to about a minute. So 88 attempts cover at
    least an hour, and longer if each hangs until its timeout. A task that is still waiting for
    another attempt 5 s after its first began is stalled. Until its action has no stalled task, the
    daemon is `degraded`, `shoal doctor` exits with 1, and `shoal why` shows the decision as
    `retrying`. One alert is raised when that begins, and no more than one in ten minutes for an
    action.

    The notices of one rule to one action arrive in order, for each key of a `for_each` or value of
    a `by`. A resolved notice waits for its alarm. A new alarm or reminder waits for the attempt
    that is under way, but not behind a stalled notice: all that stands before it is cancelled,
    shows the outcome `superseded`, and gives its allowance back as a failure would. Once an action
    has been stalled for an hour, such a notice counts as failed. The events of an `on = "each"`
    rule stand alone: none is superseded, and those that waited may arrive in any order. Nor is
    there an order between two actions.

    An action fails for good when its attempts are used up, by errors, timeouts or kills, or at once
    if another try could not help. Cancelling a task is no failure. After a failure for good:

    - An alert is raised. If a rule passes alerts on, even by way of a `set` action or a `result`,
      and its own action fails, that raises one more alert for each such rule, and then no more
      until there is other news.
    - The daemon is `degraded`, and `shoal doctor` exits with 1, until the action next succeeds or a
      day has passed. `shoal tasks retry ID` runs it again.
    - The decision shows the outcome `failed`, with an `error`, until a retry succeeds. The key
      `shoal.decisions` holds the record as it was decided.
    - The decision no longer counts against the governor or the action's `limit`. But a `command` or
      `python` action has had its effects, so unless it `disturbs`, it keeps counting: a restart
      that always fails still reaches `exhausted`.
    """

    attempts: Attempts = 3
    """How many tries there are before the task fails."""
    timeout: Period = 60.0
    """After this long, an attempt is killed with all that it started."""
    durable: bool = True
    """Journal the task, so that it outlives a reboot."""
    disturbs: bool = False
    """Whether the governor guards it."""
    recipient: str = "default"
    """Whose allowance it uses."""
    rationed: bool = True
    """With `false`, the governor lets any number through.

    Its notices use no allowance and leave no gap, urgent or not. Quiet hours, modes, dislikes and
    mutes still hold them, and so does the action's own `limit`.
    """
    limit: str | None = None
    """The most runs over all rules, such as `"3/1h"`; past it, decisions are held.

    The window slides, and outlives a reboot. `"3/h"` means the same. A held action runs when the
    window has room again, if its rule is still firing. The event of an `on = "each"` rule is not
    tried again. Unless it goes to `exhausted`, that raises an alert, at most one in ten minutes for
    a rule.

    A command or a function that fails still counts, since it may have had its effects, unless it
    `disturbs`. Any other failure does not, and nor does a run that was not approved.
    """
    limit_by: str | None = None
    """An expression, such as `'ticket["customer"]'`; each of its values has a `limit` of its own.

    It reads a function's parameters by name, `it`, and any key as it was when the rule fired. The
    runs for which it has no value share one allowance, with an alert if they are the only runs. Up
    to 100,000 values are counted at a time, and a run with a further one is held.
    """
    exhausted: str | None = None
    """An action to run in its place when `limit` is passed.

    A function that takes the event is run for every event that is held. Any other action runs once,
    and again only for a held firing that began after that: the events of an `each` rule share one
    run. With `limit_by`, each value counts apart.

    It is guarded like any other notice: make the rule `urgent` if it must page in quiet hours.
    """
    on_failure: str | None = None
    """An action to run when this one fails for good, or is not approved.

    It runs for each failure, and its decision's `reason` and `message` say what failed, why, and
    for what. If both actions are functions that take the event, it is handed the other's. An
    event that does not fit its type fails both, unless this one declares `Ticket | dict`, say.

    This is the work of a rule called `NAME/on_failure`, which is urgent if an urgent rule uses the
    action. Otherwise the governor may hold it, as in quiet hours, and sends it afterwards if the
    action has not succeeded since. With `approve`, a second rule, `NAME/unapproved`, fires for each
    run that is denied or lapses. A chain of `on_failure` and `exhausted` cannot lead in a circle.
    """
    result: str | None = None
    """Write `RESULT.ok`, `RESULT.output` and `RESULT.last_success`, which outlive a reboot.

    `ok` and `output` are written when the action succeeds or fails for good. `output` is up to 4
    KiB of text: a command's output, a webhook's answer, or the error. If a function returns other
    than text, it is that value as plain data of up to 64 KiB, so that a rule can read
    `RESULT.output["amount"]`. `last_success` is a Unix time.
    """
    approve: Approval | None = None
    """Hold each run until a person approves it.

    A run that waits holds no process and spends no attempt. Later notices of the same instance to
    this action wait behind it, but the events of an `each` rule do not. A task that no rule
    submitted gets a record too, under the rule `(submitted)`. A run counts against `limit` while it
    waits. If it is denied or lapses, it stops counting, and does not make the daemon unhealthy. A
    lapse raises an alert with the topic `approval.ACTION`.

    An approval is for one run, with all its attempts. `shoal tasks retry` asks again, and so may a
    run that a reboot cut short. If a reload changes what the action does, a new request replaces
    the old one. Shoal sees the config and an app's own functions, but not the contents of a script
    or module that the action names. A reload that removes `approve` cancels the runs that wait.

    In a backtest or a `[[test]]` nobody answers, so the decision's `approval` stays `waiting` and
    the action writes no keys. A dry run logs that it would wait.
    """

    @property
    def schema(self) -> Schema | None:
        """Of the values that it takes by name, with its event among them."""
        return None

    @property
    def event_name(self) -> str | None:
        """The name under which it takes the rule's event."""
        return None

    def values(self, given: ActionInput) -> dict[str, Any]:
        """What a run is given under the names in `schema`. Raises Permanent if they will not do."""
        return {}

    def needs_approval(self, given: ActionInput) -> bool:
        """Raises Permanent if the run would."""
        if self.approve is None or (text := self._conditions().get("approve.when")) is None:
            return self.approve is not None
        fields = (self.schema or {}).get("properties", {})
        names = {name: each.get("default", UNKNOWN) for name, each in fields.items()}
        names = with_numbers(self.schema or {}, names | to_json(self.values(given)))
        try:
            truth = given.fill(text, typed=True, strict=False, first=names)
        except Exception:  # as of a comparison of text with a number
            return True
        return truth is None or bool(truth)

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def allowance(self) -> tuple[int, float] | None:
        """`limit` as a number of runs and a window in seconds."""
        return None if self.limit is None else parse_rate(self.limit)

    @property
    def task_options(self) -> dict[str, Any]:
        """The keywords of `TaskBus.submit` that the action settles."""
        return {"attempts": self.attempts, "timeout": self.timeout, "durable": self.durable}

    @property
    def result_keys(self) -> tuple[str, ...]:
        return tuple(write.key for write in self.result_writes("", 0.0))

    def result_writes(self, output: Any, succeeded: float | None) -> list[KeyWrite]:
        """What `result` keeps of a run that succeeded at that Unix time, or failed if None."""
        output = "" if output is None else output
        if (
            not isinstance(output, str)
            and len(encode(output := to_json(output))) > KEPT_VALUE_BYTES
        ):
            raise ShoalError(
                f"its value is over {KEPT_VALUE_BYTES >> 10} KiB, the most for `result`"
            )
        kept = output[-KEPT_OUTPUT:] if isinstance(output, str) else output
        values = {"ok": succeeded is not None, "output": kept}
        if succeeded is not None:
            values["last_success"] = succeeded
        return [KeyWrite(f"{self.result}.{k}", v) for k, v in values.items() if self.result]

    def writes(self, given: ActionInput, now: float) -> list[KeyWrite]:
        """The keys that a run would write if it succeeded. This runs nothing, so the output is "".

        It raises Permanent if the run would.
        """
        return self.result_writes("", now)

    def templates(self) -> dict[str, str]:
        """The texts that `perform` fills, by the name of their field."""
        return {}

    def all_templates(self) -> dict[str, str]:
        """With the expressions that every kind has, each as a template of one field."""
        return self.templates() | self._conditions()

    def _conditions(self) -> dict[str, str]:
        written = {"limit_by": self.limit_by, "approve.when": self.approve and self.approve.when}
        return {field: f"{{({text})}}" for field, text in written.items() if text is not None}

    def describe(self, given: ActionInput) -> str:
        """What a run would do, in words that follow "it would", for the person who approves it.

        It raises Permanent if the run would.

        By default it shows the filled templates.
        """
        filled = (
            f"{k} = {given.fill(text, strict=False)!r}" for k, text in self.templates().items()
        )
        return f"{self.kind}, with {', '.join([*filled, f'the message {given.message!r}'])}"

    def perform(self, run: Invocation) -> object:
        """Do it, and return the task's result. Any error but Permanent is tried again."""
        raise NotImplementedError

    def compile_templates(self) -> dict[str, Template]:
        """Each of `all_templates`, by its text."""
        compiled, parameters = {}, (self.schema or {}).get("properties", {})
        for field, text in self.all_templates().items():
            try:
                compiled[text] = Template(text)
            except ShoalError as error:
                raise ConfigError(field, str(error)) from None
            if compiled[text].stateful:
                raise ConfigError(field, "cannot look back in time: do that in the rule's message")
            for key in sorted(compiled[text].keys - parameters.keys()):
                name, _, inner = key.partition(".")
                if name in parameters:
                    raise ConfigError(
                        field, f'{key} names a key: for a field, write {name}["{inner}"]'
                    )
        return compiled
