"""A rule as it is written, and the score that says whether it acts at once or asks the model."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import force_setattr

from shoal.units import HOUR, Duration, parse_duration

Share = Annotated[float, Meta(ge=0, le=1)]
Period = Annotated[Duration, Meta(gt=0)]
Fallback = Annotated[
    Literal["act", "silence"],
    Meta(extra={"hint": 'name the action to fall back on in `action`, and set fallback = "act"'}),
]

MAX_OF_WRITES = 60
SURE = 0.7
_OF = re.compile(r"\s*(\d{1,9})\s+of\s+(\d{1,9})\s*")


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Escalation(Settings, frozen=True, kw_only=True):
    """Whom to tell of a firing that nobody has acknowledged."""

    after: Period | None = None
    """The time from the first notice. Default: when the rule's action is held by its `limit`.

    The time begins when a notice really goes out, so a held page does not start it. With a list
    of actions, it begins with the first that disturbs. If none does, as with a restart, it also
    begins when one is held by its `limit`. It runs on even if the action then fails, or `when`
    becomes unknown.

    After a reboot, an overdue escalation waits for 30 s, in case keys come back and show that the
    firing is over.
    """
    action: str
    """The action to run then.

    Its message begins `Not acknowledged: `, or `Still firing: ` if no action of the rule disturbs.
    With no `after`, it says which action has reached its limit.
    """


class Rule(Settings, frozen=True, kw_only=True):
    """A condition on the board, and what to do when it is true.

    A rule, or with `for_each` or `by` each of its instances, is in one of these states:

    - quiet: It is not firing.
    - pending: `when` has been true, but not yet for as long or as often as `for` asks.
    - firing: Its notice has gone out, or is waiting for the model or for a limit to lift.
    - cleared: `clear` ended a firing while `when` was still true. The rule is shown as quiet, and
      cannot fire again until `when` or `clear` has been false.

    A config may have 10,000 rules. What they store is limited by the board's room. That is its
    size, or what `/dev/shm` can still give it when the rules start, if that is less.

    - A notice's `inputs` may take 1/128 of the room, and its message a quarter as many characters.
      The rest is cut, with an alert. In `inputs` and `attached`, whatever is nested more than 64
      deep becomes "…".
    - All windows together may take an eighth of the room. Past that, a growing window loses its
      oldest writes, which is reported.
    - The notices that wait for the model may take another eighth. Past that, a notice uses its
      rule's `fallback`.
    - The cases of all rules that `learn` may take a sixteenth. Past that, the oldest are forgotten.
    - One action may have 10,000 unfinished tasks on the board, using at most a sixth of its keys
      and a sixteenth of its room. It gets fewer if other actions are behind too, and half as many
      again for urgent rules.
    - Further tasks of that action wait in order in `state_dir/backlog.db`, with an alert, and delay
      no other action. Past 100,000 tasks or 256 MiB there, new ones are dropped. They are counted,
      show as failed, and raise another alert.
    """

    name: str
    """A name that no other rule has."""
    when: str | None = None
    """The condition, as an expression. Default: true with `schedule` or `trigger`, and otherwise
    required.

    `shoal help expressions` describes the language.
    """
    action: str | tuple[str, ...]
    """The name of an action, or of several.

    A list has 16 actions at most, and they run in no order. Each has its own score, limits,
    reminders, record and task, but `cooldown` and `unless` apply to the rule as a whole.

    If the rule asks the LLM, it asks once, and the answer is fused with each action's score. A list
    cannot be combined with `actions`, from which the model chooses one.
    """
    message: str | None = None
    """A template for the notice. Default: the rule's name.

    With `on = "each"`, the default also has the line, or the texts among its fields.

    `shoal help templates` describes the syntax.

    A reminder, an escalation or a notice that was held is filled afresh. But if `when` is no longer
    known to be true, as while the rule waits for `clear`, it repeats the firing's message.
    """
    on: Literal["change", "each", "heartbeat"] = "change"
    """Whether it fires once until it clears, for each matching write, or only at heartbeats.

    An `each` rule fires for a write of any key in its `when`. If one of those keys holds events, as
    a `tail` or `journal` capture's does, only the events count. So `"ERROR" in log and cpu > 90`
    does not fire again when `cpu` changes. The writes of one transaction are seen together. For
    `unless` and `firing`, such a rule counts as firing from an event that matches until one that
    does not.

    An `each` rule needs every write, even in a burst, and so do a window and `for = "3 of 5"`.
    Captures keep history for that. Your own keys are given a history of 1,023 writes, or 63 under a
    pattern, unless you have declared them or their values are over 4 KiB. They get less if those
    histories would take more than an eighth of the board. With over 256 such keys, those that look
    alike share a pattern, such as `room.[0-9][0-9]`. Writes that are missed all the same are
    counted as drops.

    A `heartbeat` rule is like a `change` rule, but fires and clears only at heartbeats, which are
    also what `for = "3 of 5"` counts. It is evaluated once more before a held or deferred notice
    goes out.
    """
    for_: Duration | str | None = field(default=None, name="for")
    """How long `when` must hold, or in how many writes, as in `"3 of 5"`.

    In `"N of M"`, M is 60 at most. With a duration, the rule fires at the instant that the time is
    up, whereas Prometheus waits for its next evaluation.
    """
    clear: str | None = None
    """The condition that ends a firing. Default: `when` is false."""
    for_each: str | None = None
    """A key pattern; each matching key gets its own instance, as `it` and `it_key`.

    `it` is the key's value, and `it_key` is its name. When the key is deleted or expires, its
    instance clears. A rule follows 1,000 keys at most, and reports any more.

    Rules with the same pattern see each other key by key in `unless` and `firing`.
    """
    by: str | None = None
    """An expression; each of its values gets its own instance, as `it`.

    `it_key` is the value as text. An instance sees only those writes of the key that had its value,
    both in the key itself and in windows, `prev`, `age` and `novel`. Other keys are the same for
    all instances, so a write of one that is in `when` costs an evaluation for each value. For a
    pair of values, write `'[log["ip"], log["user"]]'`.

    If the key is the rule's `trigger` and the rule has no window or other memory of it, the writes
    for which the expression is unknown or empty share the instance `(none)`, though a model is
    shown each alone. Otherwise they belong to no instance. Nor does a value that was only restored
    after a reboot, or retained by a broker. Rules with the same `by` see each other value by value
    in `unless` and `firing`. Editing `by` starts the rule afresh.

    A value that has never been written has no instance. To hear that one is missing from the start,
    give it a rule of its own, as in `'count_over(log["host"] == "db1", "5m") == 0'`.

    Until some write has had a value, `shoal why` warns of those that had none. They raise an alert
    after 100, after 5 over a minute or more, or at once if the field seems to be misspelt.

    An instance that is not firing is dropped once its windows are empty and its cooldown is over.
    It is kept for a week after its last write if it is pending, or uses `prev`, `increase`, `age`,
    `novel` or `anomaly`. It is kept for a day if the rule has a schedule or a heartbeat, or
    compares the value's last write with another key or the clock.

    A rule keeps 100,000 values, of up to 4,096 characters each. It keeps fewer if all rules' values
    would fill three quarters of the room for windows. Past that, it forgets the value written
    longest ago that is not firing, and reports that. A value with one window takes about 4 KB of
    memory, and 100,000 of them take several seconds to load at a restart or for `shoal why`.
    """
    trigger: str | tuple[str, ...] = ()
    """The keys whose writes fire it, while other keys only guard it.

    It implies `on = "each"`. With `for_each`, `"it"` may stand for the instance's key.
    """
    schedule: str | None = None
    """When it fires, in cron's five fields and the config's zone.

    The fields are the minute, hour, day, month and weekday. A sixth field in front gives the
    seconds, as in `"*/10 * * * * *"`. `@hourly`, `@daily`, `@weekly`, `@monthly` and `@yearly` work
    too. Each run is an event, as for an `each` rule, and is skipped if `when` is false or unknown.

    When the clocks change for summer time, a fixed time runs once: just after the gap if it was
    skipped, and the first time if it is repeated. A schedule whose minute or hour begins with `*`
    goes by elapsed time instead. If the clock is set back, no run is repeated, unless it went back
    by more than three hours.
    """
    catch_up: Duration | None = None
    """How late a missed run of `schedule` may still be made. Default: an hour.

    Runs can be missed in a stop, a reboot or a step of the clock. If the latest of them was this
    recent, one run is made at once, after waiting up to a minute for `when` to be known. If it was
    longer ago, there is an alert. Nothing is made up at the first start, or after the schedule or
    the zone was edited.
    """
    urgent: bool = False
    """Never ask the LLM, pass the governor's usual limits, and go to the front of the queue."""
    ask: str | None = None
    """A question that is always put to the LLM."""
    actions: tuple[str, ...] = ()
    """The actions that the LLM may choose from. Default: `action`.

    If one of them is a function that takes the event or arguments, the choice is the whole answer,
    and the chosen action runs whatever the score. Otherwise it runs only if the fused score
    reaches `llm.act`. Either way, events that differ never share a call.
    """
    context: tuple[str, ...] = ()
    """More keys to show the LLM.

    They are no templates. To look something up for each event, name a function in `evidence`.
    """
    evidence: tuple[str, ...] = ()
    """Up to 8 actions to run before asking, whose results the LLM sees.

    They run side by side as tasks of the executor, with one attempt each. The model sees a
    command's output, a webhook's answer or a function's result, with the config's secrets hidden.
    It is told of one that fails or outlasts `llm.timeout`, and is asked all the same. Each
    is handed a draft of the decision, whose `outcome` is `"evidence"`. The decision that follows
    from the model's answer keeps an excerpt of each result, which `shoal why` shows.

    Nothing runs when no call is made, nor in a backtest or a dry run. A restart runs nothing twice,
    though a reboot may. Since nothing is decided yet, an action with `disturbs` or `limit` is
    refused.
    """
    learn: bool = False
    """Learn from the LLM's answers and from feedback, and ask less.

    A notice is compared by its message, the values that the rule read, its `context`, and the key
    of a `for_each`. A word, a zero or a code such as `status 503` counts as itself. A number in a
    field, or in text a decimal or one with a unit, is a quantity. All other tokens with a digit
    count as one word, and a field named `time`, `id`, `pid`, `port` or the like is ignored.
    Notices with the same words have one shape. The cases settle a notice when all of this holds:

    - Some have its shape. Or else four shapes differ from it in the same one word, which is under
      a quarter of the notice, and all were judged alike.
    - Each of its quantities lies between those of judged cases, or within 2% of one.
    - The nearest cases agree on the outcome and the action, and none would be deferred.

    The model is asked again after an answer has been used 10 times, then 20, and then every 40,
    while less than half of the day's budget is spent. If it now disagrees, the rule asks about that
    shape until five answers in a row agree. While the model is down, what was learned comes before
    the `fallback`.

    After `shoal feedback ID like`, the rule acts on that shape, with quantities within 10%. After a
    `dislike` it stays silent, and after a `dismiss` it does so for a day. Only later feedback
    changes those. A learned decision is of the `fast` system, and has no `wording`.

    Cases outlive a reboot. A rule keeps 1,000, or fewer on a small board, and forgets first the
    shape that it met longest ago, and people's cases last. Changing `ask` or the actions forgets
    the model's answers, and renaming the rule forgets everything. A notice with over 256 values, 32
    quantities or 20,000 characters is never learned.
    """
    attach: tuple[str, ...] = ()
    """Keys whose values travel with the task, such as a frame.

    They are taken at the instant of the firing, and arrive as `payload["attached"]`.

    If the board has no room for them, the notice waits for 2 s. It then goes without them, and
    there is an alert.
    """
    value: Share | str = 1.0
    """Its worth, as a number or an expression.

    The rule's score is `value * (1 + 0.3 * urgency - 0.2 * interruption)`, and 1 at most. The
    interruption is 0.1, or 0.3 in quiet hours, or 0 for an action that disturbs nobody. A rule
    whose score is not over 0.7 is unsure, unless it is `urgent`.
    """
    urgency: Share | str = 0.0
    """Its urgency, as a number or an expression."""
    confidence: Share = 0.8
    """How far the rule is trusted.

    It is multiplied by 0.9 for each dismissal in a row within a day. A rule whose confidence is
    then under 0.7 is unsure, unless it is `urgent`.
    """
    topic: str | None = None
    """A template for what the governor counts by. Default: the rule's name.

    With `for_each` or `by`, the default is `name:key`.
    """
    unless: tuple[str, ...] = ()
    """Rules that hold this one back while they fire.

    For the events that another rule does not take, name it here. Unlike `not` before its condition,
    that also covers those for which the condition is unknown or fails.
    """
    cooldown: Period | None = None
    """The least time between notices.

    It drops the events of an `each` rule, and delays the firing of a `change` rule.
    """
    repeat: Period | None = None
    """Remind this often while it fires."""
    resolved: str | tuple[str, ...] | None = None
    """The actions to run when it clears.

    An action that is also in `action` or `escalate` runs only if it ran for this firing, so that
    nobody hears the end of what they were never told. Any other runs for every firing. But if
    the rule has actions that disturb and all of them were held, no other action that disturbs runs
    either. A resolved notice that is due passes the governor's limits, every mute, and quiet hours,
    unless a `digest` at their end can carry it.
    """
    resolved_message: str | None = None
    """A template for that notice. Default: `Resolved: ` and `message`.

    Either is filled with the values as they are when the rule clears.
    """
    group: Period | None = None
    """Wait this long, and send one notice for all the instances that fired.

    A group counts as one notice. Its topic is the rule's name, or the rule's `topic` if that is
    plain text. Instances that resolve are gathered in the same way. A group's reminders and
    escalations are sent together, with no further wait.

    - If only one instance fired, its own message is sent.
    - If more than 20 fired, 20 messages are shown, each cut to 150 characters. The other keys
      follow in up to 1,000 characters, and the rest are counted. The record's `group` lists up to
      200 keys.
    - An instance that cleared before the group closed is marked "(cleared since)", and then
      resolved.
    - If an `each` rule fired often for one key, its first message is shown, with "(3 times)".
    - If a limit holds the group, the instances that still fire when it lifts are sent together. The
      others count as held.
    - An instance whose topic is muted or disliked is held, and the others are sent.

    A rule's groups reach an action in order, and none is superseded. A rule with `group` cannot
    `attach`, and its actions cannot read `{it}`, `{it_key}` or `{key}`. Groups that are open at the
    end of a backtest, or of a test with no `until`, are still sent.
    """
    escalate: Escalation | None = None
    """Whom to tell of a firing that nobody acknowledges.

    An escalation passes the governor's gap and its allowances for an hour, a day and a topic, and
    counts towards `urgent_per_hour`. A mute, `unless` and its action's `limit` postpone it. So do
    quiet hours, a silent mode and a dislike, unless the rule is `urgent`.

    A rule that fires for each event has no lasting firing, so it cannot have this field.
    """
    fallback: Fallback | None = None
    """Whether `action` runs when the LLM cannot be had. Default: if the score is over 0.7."""

    def __post_init__(self) -> None:
        if self.on == "change" and (self.trigger or self.schedule):
            force_setattr(self, "on", "each")

    @property
    def condition(self) -> str:
        """`when`, which a rule with a `schedule` or a `trigger` may leave out."""
        return "true" if self.when is None else self.when

    @property
    def triggers(self) -> tuple[str, ...]:
        return (self.trigger,) if isinstance(self.trigger, str) else self.trigger

    @property
    def catch_up_seconds(self) -> float:
        return HOUR if self.catch_up is None else self.catch_up

    @property
    def choices(self) -> tuple[str, ...]:
        """What the model may choose from. A list in `action` is one choice."""
        return self.actions or (" and ".join(self.action_names),)

    @property
    def action_names(self) -> tuple[str, ...]:
        return (self.action,) if isinstance(self.action, str) else self.action

    @property
    def resolved_names(self) -> tuple[str, ...]:
        return (self.resolved,) if isinstance(self.resolved, str) else self.resolved or ()

    @property
    def runs(self) -> tuple[str, ...]:
        """Every action that it names."""
        escalation = (self.escalate.action,) if self.escalate else ()
        named = *self.action_names, *self.actions, *escalation, *self.resolved_names, *self.evidence
        return tuple(dict.fromkeys(named))

    @property
    def of_writes(self) -> tuple[int, int] | None:
        """N and M, if `for` is "N of M"."""
        if not isinstance(self.for_, str) or not (match := _OF.fullmatch(self.for_)):
            return None
        return int(match[1]), int(match[2])

    @property
    def for_seconds(self) -> float:
        """Seconds, if `for` is a duration."""
        return 0.0 if self.for_ is None or self.of_writes else parse_duration(self.for_)


def fast_score(value: float, urgency: float, *, disturbs: bool, is_quiet: bool) -> float:
    interruption = (0.3 if is_quiet else 0.1) if disturbs else 0.0
    return round(min(1.0, value * (1 + 0.3 * urgency - 0.2 * interruption)), 9)


def doubt(rule: Rule, score: float, dismissals: int) -> str | None:
    """Why the rule goes to the slow system, or None if it acts at once."""
    if rule.urgent:
        return None
    if rule.ask is not None:
        return "the rule asks"
    if score <= SURE:
        return f"score {score:.2f} is not above {SURE}"
    if (trust := round(rule.confidence * 0.9**dismissals, 9)) < SURE:
        since = f" after {dismissals} dismissal{'s' * (dismissals > 1)}" if dismissals else ""
        return f"confidence {trust:.2f}{since} is under {SURE}"
    return None


def fallback(rule: Rule, score: float) -> Literal["act", "silence"]:
    return rule.fallback or ("act" if score > SURE else "silence")
