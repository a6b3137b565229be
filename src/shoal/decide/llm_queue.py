"""Questions for the model: a bounded queue, a daily budget and a circuit breaker."""

from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import blake2b
from math import inf
from typing import Any, NamedTuple

from msgspec.structs import asdict, astuple

from shoal.board import to_json
from shoal.decide import prompt
from shoal.decide._clock import Clock, Timer
from shoal.decide.functions import shape
from shoal.decide.instance import RuleInstance
from shoal.decide.notice import Notice, event_digest, size_of
from shoal.decide.policy import Fusion, Policy
from shoal.decide.prompt import Answer
from shoal.decide.saved_state import Allowance, SavedState, entry_name
from shoal.decide.scope import UNKNOWN
from shoal.units import DAY, format_duration

MAX_CALLS_AT_ONCE = 2
MAX_QUESTIONS = 64  # that notices of one shape share
MAX_QUESTIONS_IN_ALL = 512
MAX_NOTICES = 2000
MAX_NOTICES_WITH_ATTACHMENTS = 16
BREAKER_FAILURES = 3
_EXACT = "="  # begins the form of a question that only the very same event shares
_NOT_DONE = {
    "waiting": "not done yet: it waits for approval",
    "denied": "not done: a person denied it",
    "lapsed": "not done: nobody approved it in time",
    "cancelled": "not done: it was cancelled",
    "superseded": "not done: a newer notice took its place",
    "failed": "tried, but failed",
}
_FIRST_PAUSE = 60.0
_LONGEST_PAUSE = 1800.0
_SLACK = 5.0  # seconds past a call's timeout, after which the slow process is taken for dead


class Evidence(NamedTuple):
    """The actions to run before a call, and the payload of their tasks."""

    actions: list[str]
    record: dict[str, Any]


class LlmCall(NamedTuple):
    """The prompt for one call, and the actions that the answer may name."""

    text: str
    actions: list[str]
    evidence: list[Any] | None = None  # the fields of `Evidence`
    parameters: dict[str, Any] | None = None  # the schema of each action that takes arguments


class LlmResult(NamedTuple):
    answer: Answer | str  # or the reason for none
    asked: float | None = None
    shown: Notice | None = None  # what the model saw instead, if the call was shared


@dataclass
class _Question:
    shape: str
    call: LlmCall
    asked: float | None = None
    notices: list[Notice] = field(default_factory=list)
    size: int = 0  # of those and the prompt, in bytes


def _size(notice: Notice) -> int:
    return size_of(asdict(notice))


class LlmQueue:
    """Decides which calls are made, but makes none: the driver reads `calls`, and gives `answer`.

    Notices that have the same `form_of` share a question. Each notice that `ask` takes leaves
    through `on_result`, with the answer or the reason for none, unless `is_wanted` says that it is
    stale. Before that, `on_answer` gets each answer once, with the notice that the model saw.
    """

    def __init__(
        self,
        fusion: Fusion | None,
        clock: Clock,
        saved: SavedState,
        is_wanted: Callable[[Notice], bool],
        on_result: Callable[[Notice, LlmResult], None],
        on_answer: Callable[[Notice, Answer], None],
    ) -> None:
        self._fusion, self._clock, self._saved = fusion, clock, saved
        self._is_wanted, self._on_result, self._on_answer = is_wanted, on_result, on_answer
        self._timer = Timer((inf, "calls"), self.dispatch)
        self._budget = Allowance(self._saved, "budget", (fusion or Fusion()).max_calls_per_day, DAY)
        entry: Any = self._saved.load("breaker") or (0, 0, 0.0, "", -inf)
        self._serial, self._failures, self._paused_until, self._failure, self._warned = entry
        self._questions: dict[int, _Question] = {}
        for id, (form, call, asked) in sorted(
            (int(id), entry) for id, entry in self._saved.load_group("question").items()
        ):
            notices = self._saved.load_group(f"notices {id}")
            waiting = [Notice(*notices[index]) for index in sorted(notices, key=int)]
            size = len(call[0]) + sum(map(_size, waiting))
            self._questions[id] = _Question(form, LlmCall(*call), asked, waiting, size)
        self.alerts: list[str] = []
        self.refused = 0  # notices that found the queue full

    @property
    def is_breaker_open(self) -> bool:
        """The breaker opens after some failures in a row, and closes at the first answer."""
        return bool(self._failures >= BREAKER_FAILURES)

    def calls(self) -> dict[int, LlmCall]:
        """The calls that should be under way, by id."""
        return {id: q.call for id, q in self._questions.items() if q.asked is not None}

    def waiting(self, rule: str) -> int:
        return sum(n.rule == rule for each in self._questions.values() for n in each.notices)

    def why_unavailable(self) -> str | None:
        """Why no call can begin now."""
        now = self._clock.present
        if self._fusion is None:
            return "there is no [llm]"
        if self.is_breaker_open and (now < self._paused_until or self.calls()):
            return f"the breaker is open, because {self._failure}"
        if self._budget.free_at(now) > now:
            return f"the budget of {self._budget.count} calls a day is spent"
        return None

    def can_spare(self) -> bool:
        """Whether there is room for a call that only checks what a rule has learned."""
        return not self.why_unavailable() and self._budget.used * 2 < self._budget.count

    def ask(self, notice: Notice, form: str, call: Callable[[], LlmCall]) -> None:
        if self._fusion is None:
            return self._on_result(notice, LlmResult("there is no [llm]"))
        id = next((id for id, q in self._questions.items() if q.shape == form), None)
        if id is None and (reason := self._check_available()):
            return self._on_result(notice, LlmResult(reason))
        if self._is_full(notice, form if id is None else None):
            self.refused += 1
            return self._on_result(notice, LlmResult("too many questions are waiting"))
        if id is None:
            id = self._serial = self._serial + 1
            self._questions[id] = _Question(form, made := call(), size=len(made.text))
            self._save(id)
        notices = self._questions[id].notices
        self._saved.put(entry_name(f"notices {id}", len(notices)), lambda: astuple(notice))
        notices.append(notice)
        self._questions[id].size += _size(notice)
        self.dispatch()

    def _check_available(self) -> str | None:
        reason, now = self.why_unavailable(), self._clock.present
        if self._budget.count and self._budget.free_at(now) > now >= self._warned + DAY:
            self._warned = now
            self.alerts.append(f"The model's {self._budget.count} calls a day are spent")
            self._save()
        return reason

    def _is_full(self, notice: Notice, new_form: str | None) -> bool:
        queues = [question.notices for question in self._questions.values()]
        if sum(map(len, queues)) >= MAX_NOTICES or (
            new_form and len(queues) >= MAX_QUESTIONS_IN_ALL
        ):
            return True
        shared = sum(q.shape[0] != _EXACT for q in self._questions.values())
        if new_form and new_form[0] != _EXACT and shared >= MAX_QUESTIONS:
            return True
        if sum(q.size for q in self._questions.values()) + _size(notice) > self._saved.room // 2:
            return True
        if not notice.attached:
            return False
        heavy = sum(bool(waiting.attached) for queue in queues for waiting in queue)
        return heavy >= MAX_NOTICES_WITH_ATTACHMENTS

    def answer(self, id: int, result: Answer | str) -> None:
        """Take the answer to a call, or the reason why there is none. A late one is ignored."""
        if id in self.calls():
            self._update_breaker(result)
            if isinstance(result, Answer):
                self._on_answer(self._questions[id].notices[0], result)
            self._finish(id, result)
            self.dispatch()

    def skip(self, id: int, why: str) -> None:
        """Count a call as made, and as neither answered nor failed."""
        self._finish(id, why)
        self.dispatch()

    def dispatch(self) -> None:
        """Give up on overdue calls, and begin those that can be."""
        for id in self.calls():
            time_limit = self._time_limit(question := self._questions[id])
            # By `now` and not `present`: the answer may lie in the backlog.
            if question.asked is not None and self._clock.now >= question.asked + time_limit:
                self._update_breaker(late := f"no answer came within {format_duration(time_limit)}")
                self._finish(id, late)
        free = MAX_CALLS_AT_ONCE - len(self.calls())
        for id, question in list(self._questions.items()):
            if question.asked is None:
                self._begin(id, question, has_slot=free > 0)
                free -= question.asked is not None
            if question.asked is not None:
                self._clock.set(self._timer, question.asked + self._time_limit(question))

    def _time_limit(self, question: _Question) -> float:
        if self._fusion is None:
            return 0.0
        gathering = self._fusion.timeout if question.call.evidence else 0.0
        return gathering + self._fusion.timeout + _SLACK

    def _begin(self, id: int, question: _Question, has_slot: bool) -> None:
        if not any(map(self._is_wanted, question.notices)):
            self._finish(id, "it is no longer wanted")
        elif reason := self._check_available():
            self._finish(id, reason)
        elif has_slot:
            question.asked = self._clock.present
            self._budget.use(self._clock.present)
            self._save(id)

    def _update_breaker(self, result: Answer | str) -> None:
        if isinstance(result, Answer):
            self._failures = 0
        elif not self.is_breaker_open or self._clock.present >= self._paused_until:
            # Otherwise the call began before the breaker opened, and was no trial.
            self._failures, self._failure = self._failures + 1, result
            trials = min(self._failures - BREAKER_FAILURES, 10)
            self._paused_until = self._clock.present + min(_LONGEST_PAUSE, _FIRST_PAUSE * 2**trials)
            if not trials:
                self.alerts.append(
                    f"The model keeps failing, so rules use their fallbacks: {result}"
                )
        self._save()

    def _finish(self, id: int, result: Answer | str) -> None:
        question = self._questions.pop(id)
        self._saved.delete(entry_name("question", id))
        for index, notice in enumerate(question.notices):
            self._saved.delete(entry_name(f"notices {id}", index))
            if self._is_wanted(notice):
                first = question.notices[0]
                is_same = (notice.message, notice.inputs) == (first.message, first.inputs)
                self._on_result(
                    notice, LlmResult(result, question.asked, None if is_same else first)
                )

    def _save(self, id: int | None = None) -> None:
        state = [self._serial, self._failures, self._paused_until, self._failure, self._warned]
        self._saved.put("breaker", state.copy)
        if id is not None:
            q = self._questions[id]
            self._saved.put(entry_name("question", id), lambda: [q.shape, list(q.call), q.asked])


def context_of(instance: RuleInstance) -> dict[str, Any]:
    values = {name: read() for name, read in instance.context.items()}
    return {name: to_json(value) for name, value in values.items() if value is not UNKNOWN}


def form_of(notice: Notice, instance: RuleInstance) -> str:
    """Equal for the notices that one answer may settle."""
    if instance.compiled.is_particular:
        facts = notice.key, notice.part, notice.message, notice.inputs, context_of(instance)
        digest = blake2b(ascii((facts, event_digest(notice))).encode(), digest_size=16)
        return f"{_EXACT}{notice.rule} {digest.hexdigest()}"
    form = f"{notice.rule} {shape([notice.message, notice.inputs])}"
    form += f" {notice.key}" * bool(instance.rule.evidence)
    return form + (f" {notice.features[0]}" if notice.features else "")


def build_call(
    notice: Notice,
    instance: RuleInstance,
    earlier: list[dict[str, Any]],
    clock: Clock,
    policy: Policy,
) -> LlmCall:
    rule, now, fusion = instance.rule, clock.now, policy.fusion or Fusion()
    offered = [] if instance.compiled.is_own or instance.compiled.parts else rule.choices
    described = {name: each for name in offered if (each := policy.actions[name].parameters)}
    parameters = {name: each for name, each in described.items() if each["properties"]}
    observed = {
        "message": notice.message,
        "values": notice.inputs,
        "context": context_of(instance),
        "recent_values": {
            key: [[f"{format_duration(now - t)} ago", to_json(v)] for t, v in reversed(recent)]
            for key, recent in instance.recent_values().items()
            if len(recent) > 1
        },
        "earlier_decisions": [_as_shown(entry) for entry in reversed(earlier)],
    }
    brief: dict[str, Any] = {
        "rule": rule.name,
        "condition": rule.condition,
        **({"question": rule.ask} if rule.ask else {}),
        "actions": list(rule.choices),
        "time": clock.local(now).strftime("%A %Y-%m-%d %H:%M"),
    }
    if purposes := {name: s["description"] for name, s in described.items() if "description" in s}:
        brief["purposes"] = purposes
    if parameters:
        brief["parameters"] = {name: each["properties"] for name, each in parameters.items()}
    if not instance.compiled.only_chooses:
        brief["least_score"] = fusion.needed(notice.score)
    evidence = [list(rule.evidence), _payload(notice, clock)] if rule.evidence else None
    text = prompt.question(brief, observed, fusion.max_prompt)
    return LlmCall(text, list(rule.choices), evidence, parameters or None)


def _as_shown(entry: dict[str, Any]) -> dict[str, Any]:
    """An earlier decision. Its outcome is "act" only if nothing is known to have stopped that."""
    names = "time", "outcome", "action", "message", "feedback"
    shown = {name: entry[name] for name in names if name in entry}
    if entry["outcome"] == "act":
        shown["outcome"] = _NOT_DONE.get(entry.get("state", ""), "act")
    return shown


def _payload(notice: Notice, clock: Clock) -> dict[str, Any]:
    """As much of a decision record as there is before the decision."""
    return {
        "time": clock.timestamp(clock.now),
        "rule": notice.rule,
        "outcome": "evidence",
        "system": "slow",
        "score": notice.score,
        "reason": "the model is to be asked",
        "message": notice.message,
        "inputs": notice.inputs,
        "topic": notice.topic,
        "key": notice.key,
        "trace": {"key": notice.cause},
        **({"event": notice.event[0]} if notice.event else {}),
    }
