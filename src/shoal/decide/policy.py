"""The engine's settings: the rules, and what governs them all."""

import math
import re
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from shoal.decide.prompt import MAX_PROMPT
from shoal.decide.rule import Period, Rule, Settings, Share
from shoal.units import DAY, Duration

Count = Annotated[int, Meta(ge=1, le=10_000)]
Outcome = Literal["act", "defer", "silence", "held", "resolved", "acknowledged"]

DIGEST = "digest"  # stands for the rule and the topic in the digest's records
_HOURS = re.compile(r"\s*(\d\d?):([0-5]\d)\s*(?:-|to)\s*(\d\d?):([0-5]\d)\s*")


class Digest(Settings, frozen=True, kw_only=True):
    """A daily notice of what was held."""

    at: str
    """The time of day, such as `"08:00"`.

    For one message in the morning, make it the end of `quiet_hours`. It then also carries the
    night's `resolved` notices for its action, unless their rules are urgent.
    """
    action: str
    """The action that sends it.

    A notice for this action that is still held, and that the digest shows whole, counts as sent.
    """

    def __post_init__(self) -> None:
        if not re.fullmatch(r"([01]?[0-9]|2[0-3]):[0-5][0-9]", self.at):
            raise ValueError('`at` is a time of day, as in "08:00"')

    @property
    def minute_of_day(self) -> int:
        hour, minute = map(int, self.at.split(":"))
        return hour * 60 + minute


class Governor(Settings, frozen=True, kw_only=True):
    """How much each recipient may be disturbed, by the actions that have `disturbs`.

    An action with `rationed = false` is free of `per_hour`, `per_day`, `per_topic`, `gap` and
    `urgent_per_hour`.

    Hours and days slide. Only what is sent is counted, and the counts outlive a reboot. A notice
    whose action fails for good stops counting, so the next one need not wait out its gap.

    A held notice that is never sent is counted in the recipient's next notice. That one ends in "(2
    more were held)" for those of its own rule, and in "(also held: 3 of door)" for those of other
    rules. A recipient who gets a digest hears of them there instead.

    The limits apply when a notice is decided. So if the executor is down, the notices that wait for
    it go out together.
    """

    per_hour: Count = 3
    """The most notices in any hour."""
    per_day: Count = 15
    """The most notices in any day."""
    per_topic: Count = 2
    """The most notices on one topic in a day."""
    urgent_per_hour: Count = 30
    """The limit that urgent rules have instead.

    Only this and a mute hold an urgent rule, which uses none of the other allowances.
    """
    gap: Duration = 1200.0
    """The least time between two notices.

    It is longer after a notice that annoyed its recipient. Annoyance runs from 0 to 1, and at 1 the
    gap is doubled. It is the model's `interruption_cost` if the model was asked, until feedback
    replaces it with 0 for a like, 0.5 for a dismissal or 1 for a dislike.
    """
    quiet_hours: str | Literal[False] = "23:00-07:00"
    """The hours in which notices are held, in `timezone`."""
    silent_modes: tuple[str, ...] = ("meeting", "sleep")
    """The values of `user.mode` in which nothing is sent."""
    dislike: Duration = 7 * DAY
    """How long a dislike holds back its topic's notices that are not urgent."""
    digest: Digest | None = None
    """A daily notice of what was held.

    It tells of what the governor or an action's `limit` kept back, and is not sent if there was
    nothing. It has a line for each topic, with the latest held message and its time. Past 20 lines,
    the rest are counted by rule. A notice that was held and then sent is left out, and so is one
    that `unless` held, or a restart whose rule escalated. One that is still held is listed once.

    It goes out once on the days when the clocks change. One that was missed while Shoal was down
    goes out at the next start. If its action fails for good, the next digest repeats what it said.

    It passes the gap, the allowances and quiet hours, and counts towards `urgent_per_hour`. A mute,
    a silent mode, a dislike of it or its action's `limit` postpones it. Its records have the rule
    and the topic `digest`, which `shoal mute` and a `[[test]]` can name.
    """

    def __post_init__(self) -> None:
        self.quiet_minutes()

    @property
    def morning_action(self) -> str | None:
        """The digest's action, if that is sent just as quiet hours end."""
        if not (self.digest and self.quiet_hours):
            return None
        return self.digest.action if self.digest.minute_of_day == self.quiet_minutes()[1] else None

    def quiet_minutes(self) -> tuple[int, int]:
        """The minutes of the day at which quiet hours begin and end; equal if there are none."""
        if not self.quiet_hours:
            return 0, 0
        match = _HOURS.fullmatch(self.quiet_hours)
        begin, end = (int(match[i]) * 60 + int(match[i + 1]) for i in (1, 3)) if match else (0, 0)
        if max(begin, end) > 1440 or begin % 1440 == end % 1440:
            raise ValueError('quiet_hours is two different times, as in "23:00-07:00", or false')
        return begin % 1440, end % 1440


class Heartbeat(Settings, frozen=True, kw_only=True):
    """How often the rules with `on = "heartbeat"` are evaluated.

    The beats are a Poisson process, with the rate

        (1 + 0.3 * idle / 30 min) * (1 - 0.5 * density) / every

    Here `idle` is the time since the last write of `user.interaction`, and `density` is the number
    of such writes in the last 30 minutes, divided by 30, and 1 at most. Each wait is clamped
    between `shortest` and `longest`, and then multiplied by the mode's factor. While `user.active`
    is true, the wait is `conversation`. A change of mode draws the wait again. The draws are seeded
    by the config's `name`, so a backtest gives the same result each time.

    The key `shoal.heartbeat` holds `next`, the Unix time of the next beat, and `state`. That is
    `waiting`, `checking`, `deciding` while the model is asked, `deferred`, or `active` in a
    conversation.
    """

    every: Period = 180.0
    """The mean wait, before idleness and activity adjust it."""
    shortest: Period = 30.0
    """The shortest wait."""
    longest: Period = 600.0
    """The longest wait."""
    conversation: Period = 600.0
    """The wait during a conversation."""
    modes: dict[str, Annotated[float, Meta(ge=0.01, le=1000)]] = field(
        default_factory=lambda: {"meeting": 3.0, "driving": 5.0, "sleep": 10.0}
    )
    """What each `user.mode` multiplies the wait by."""

    def __post_init__(self) -> None:
        if self.shortest > self.longest:
            raise ValueError("shortest is more than longest")
        if min(self.shortest, self.conversation) < 0.01:
            raise ValueError("a wait is 10ms at least")


class Fusion(Settings, frozen=True, kw_only=True):
    """How the model's answer is weighed, and how much it may be asked."""

    timeout: Period = 60.0
    """How long one answer may take, with its retries.

    A question's `evidence` has as long again, unless an action's own `timeout` is shorter.

    After a 429 or 503 with `Retry-After`, the request is sent again up to three times, if this
    leaves room. No other call is repeated. Three failures in a row open the breaker, with one
    alert. One trial call is let through after a minute, and then after twice as long each time, up
    to 30 minutes. An answer closes it.
    """
    max_calls_per_day: Annotated[int, Meta(ge=0)] = 200
    """Past this many calls, each rule's `fallback` applies.

    They are counted over any 24 hours, through restarts and reboots, and failed calls count too.

    Two calls run at once. The `fallback` also applies past 64 waiting questions that can be shared,
    512 in all, 2,000 notices, or 16 notices with attachments.
    """
    max_prompt: Annotated[int, Meta(ge=1000, le=200_000)] = MAX_PROMPT
    """The most characters that a question may take.

    The default fits a context of 4,096 tokens. The longest texts and lists are cut first, and each
    keeps its start and its end. The rule's `ask` and the actions' parameters are never cut.
    """
    weight: Annotated[float, Meta(gt=0, le=1)] = 0.7
    """The model's share of the fused score."""
    act: Share = 0.85
    """Act at this fused score or more."""
    defer: Share = 0.7
    """From this score up to `act`, look again later."""

    def __post_init__(self) -> None:
        if self.defer > self.act:
            raise ValueError("defer is more than act")

    def fuse(self, fast: float, slow: float) -> float:
        return round((1 - self.weight) * fast + self.weight * slow, 9)

    def needed(self, fast: float) -> int:
        """The least score from the model at which a rule acts. Over 100, there is none."""
        return max(0, math.ceil(round((self.act - self.fuse(fast, 0)) / self.weight * 100, 6)))

    def outcome(self, fast: float, percent: int) -> Outcome:
        """What the model's score leads to, for a rule that may be deferred."""
        fused = self.fuse(fast, percent / 100)
        return "act" if fused >= self.act else "defer" if fused >= self.defer else "silence"


class ActionPolicy(Settings, frozen=True, kw_only=True):
    """What deciding needs to know of an action."""

    disturbs: bool = False
    recipient: str = "default"
    rationed: bool = True
    limit: tuple[int, float] | None = None  # runs, seconds
    limit_by: str | None = None  # an expression
    exhausted: str | None = None
    reads: tuple[str, ...] = ()  # the keys in its own templates
    event: str | None = None  # the name under which it takes the rule's event
    parameters: dict[str, Any] | None = None  # the JSON schema of what else it takes


class Signature(Settings, frozen=True):
    """What parsing needs to know of a user's own function."""

    example: str
    call: str
    required: int  # arguments
    optional: int
    is_condition: bool = False
    digest: str = ""  # of its code


class Policy(Settings, frozen=True, kw_only=True):
    rules: tuple[Rule, ...]
    actions: dict[str, ActionPolicy]
    governor: Governor = Governor()
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    fusion: Fusion | None = None  # None: there is no model to ask
    failure_rules: frozenset[str] = frozenset()  # whose message is also their decision's reason
    events: frozenset[str] = frozenset()  # keys whose writes are events, such as a log's lines
    # For a key that a failed poll may write too, the key that then says why it failed.
    error_keys: dict[str, str] = field(default_factory=dict)
    seed: str = ""
    functions: dict[str, Signature] = field(default_factory=dict)
