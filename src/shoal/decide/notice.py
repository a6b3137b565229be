"""A notice is what a rule has to say at one instant. A decision is what became of it."""

from functools import lru_cache
from hashlib import blake2b
from itertools import islice
from typing import Any

from msgspec import Struct

from shoal.board import encode, to_json
from shoal.decide._key_cache import CachedKey
from shoal.decide.compiled import CompiledRule
from shoal.decide.instance import RuleInstance
from shoal.decide.prompt import both_ends
from shoal.decide.scope import IT, UNKNOWN
from shoal.time_limit import time_limited

RESOLVED = "Resolved: "
MAX_TOPIC = 200
MAX_DEPTH = 64
_STRIDE = 0x9E3779B97F4A7C15  # odd, so that 2**64 steps give as many ids


class Notice(Struct):
    """While it waits for the model it is saved as a tuple, so the order of its fields is fixed."""

    rule: str
    key: str | None  # of `for_each`, or the value of `by`
    topic: str
    message: str
    inputs: dict[str, Any]
    attached: dict[str, Any]
    score: float
    firing_since: float | None  # None for an `each` rule
    cause: str | None  # the key whose write led to it; None for a timer
    version: int
    written: float | None
    part: str | None = None  # of the firing: one action of a list, or the escalation
    began_cooldown: bool = False  # another action for the same event did
    group: list[str] | None = None  # the keys that it stands for
    features: list[Any] | None = None  # the fields of `Features`, if its rule learns
    event: list[Any] | None = None  # the one value, if an action takes it
    arguments: dict[str, Any] | None = None  # that came with a request


class Decision(Struct):
    """What became of a notice, as a record that is published, stored and handed to the action.

    The key `shoal.decisions` keeps the last 4,096 records, or fewer on a board under 256 MiB. Every
    record has these fields:

    - `id`: 16 hexadecimal digits.
    - `time`: ISO 8601, in the config's zone.
    - `rule`, `topic` and `action`: Their names.
    - `key`: The key of a `for_each`, or the value of a `by`, or else null.
    - `outcome`: `act`, `defer`, `silence`, `held`, `resolved` or `acknowledged`.
    - `system`: `slow` if the model answered, and otherwise `fast`.
    - `score` and `reason`: The score, and why the outcome is what it is.
    - `message`: The notice's text.
    - `inputs`: Every value and function that the rule read. Large arrays are summarised.
    - `task`: The task's id, which is the decision's, or null if nothing runs.
    - `trace`: The key whose write caused it, and the Unix times of its steps.

    These are present where they apply:

    - `wording`: The model's text.
    - `evidence`: The start and the end of each result that the model was shown, as JSON text.
      Actions are not given it.
    - `arguments`: What the model or an agent gave the action.
    - `approval`: The request for approval, and its `state`.
    - `until`: When the hold on it ends.
    - `held`: How many of the rule's notices were held before this one.
    - `exhausted`: The action that ran in its place.
    - `case` and `cases`: What a rule that learns compares this notice by, and the past cases that
      decided it.
    - `group`: The keys that a group's notice stands for.
    - `escalation`: True for an escalation.
    - `acknowledged_by`: Who acknowledged the firing.
    """

    record: dict[str, Any]
    action: str | None = None  # to run
    extra: dict[str, Any] = {}  # in the task's payload, over the record's own fields


def compose(
    instance: RuleInstance, cause: CachedKey | None, score: float, is_resolved: bool = False
) -> Notice:
    rule, key, firing = instance.rule, instance.key, instance.firing
    title = rule.name if key is None else f"{rule.name}:{key}"
    if is_resolved and instance.resolved_message:
        message = instance.resolved_message()
    elif instance.message:
        message = instance.message()
    elif instance.is_each and cause and isinstance(cause.value, str):
        message = f"{title}: {cause.value}"
    elif instance.is_each and cause and isinstance(cause.value, dict):
        message = ": ".join(filter(None, (title, _line_of(cause.value))))
    else:
        message = title
    attached = {}
    for name, read in instance.attached.items():
        if (value := read()) is not UNKNOWN:
            attached[name] = _carried(value)
    notice = Notice(
        rule.name,
        key,
        (instance.topic()[:MAX_TOPIC] or title) if instance.topic else title,
        message,
        inputs_of(instance),
        attached,
        score,
        firing.since if firing and not instance.is_each else None,
        cause.key if cause else None,
        cause.version if cause else 0,
        cause.time if cause and cause.exists else None,
    )
    if instance.compiled.event_keys:
        _add_event(notice, instance, cause)
    elif cause and not instance.compiled.is_sure and rule.triggers:  # which `when` may not read
        notice.inputs.setdefault(cause.key, shown(cause.value))
    if instance.compiled.is_own and cause and isinstance(cause.value, dict):
        notice.arguments = cause.value.get("arguments")
    return notice


def _add_event(notice: Notice, instance: RuleInstance, cause: CachedKey | None) -> None:
    key, value = instance.event(cause)
    if instance.compiled.is_own:
        value = value.get("event", UNKNOWN) if isinstance(value, dict) else UNKNOWN
    elif value is not UNKNOWN and IT not in instance.compiled.event_keys:
        notice.inputs.setdefault(key, shown(value))
    if value is not UNKNOWN:
        notice.event = [_carried(value)]


def _carried(value: Any) -> Any:
    """For a task. Pruning would make a plain dict of an object whose class this process lacks."""
    return value if _is_shallow(value) else _pruned(value)


def _is_shallow(value: Any, depth: int = MAX_DEPTH) -> bool:
    if not isinstance(value, dict | list | tuple):
        return True
    items = value.values() if isinstance(value, dict) else value
    return depth > 0 and all(_is_shallow(item, depth - 1) for item in items)


def event_digest(notice: Notice) -> str | None:
    if not notice.event:
        return None
    return blake2b(ascii(to_json(notice.event)).encode(), digest_size=16).hexdigest()


def escalated(compiled: CompiledRule, message: str) -> str:
    """After a remedy alone, such as a restart, nobody has had a notice to acknowledge."""
    if (escalate := compiled.rule.escalate) and not escalate.after:
        return f"{compiled.limited} has reached its limit: {message}"
    return f"{'Not acknowledged' if compiled.disturbs else 'Still firing'}: {message}"


def standalone(rule: str, topic: str, message: str, inputs: dict[str, Any]) -> Notice:
    """A notice that is not about one instance."""
    return Notice(rule, None, topic, message, inputs, {}, 1.0, None, None, 0, None)


def shown(value: Any) -> Any:
    """A value as it stands in a record's inputs."""
    return to_json(value, MAX_DEPTH)


def size_of(fields: dict[str, Any]) -> int:
    """About the bytes that a record or payload takes. No attached array is copied for it."""
    if "attached" not in fields:
        return len(encode(fields))
    sizes = (getattr(v, "nbytes", 0) or len(encode(v)) for v in fields["attached"].values())
    return sum(sizes) + len(encode(fields | {"attached": None}))


def shorten(notice: Notice, most: int) -> bool:
    """Cut the message and the inputs to about `most` bytes each. Returns whether it had to."""
    is_cut, characters, items = False, most // 4, 1024
    if notice.event and len(encode(notice.event)) > most:  # part of an event is no event
        notice.event, is_cut = None, True
    if len(notice.message) > characters:
        notice.message, is_cut = abridged(notice.message, characters), True
    while len(encode(notice.inputs)) > most and items:
        notice.inputs, is_cut = abridged(notice.inputs, characters, items), True
        characters, items = characters // 4, items // 2
    return is_cut


def _line_of(fields: dict[Any, Any]) -> str:
    """What a line said, from the table that a capture made of it."""
    texts = {name: text for name, text in fields.items() if isinstance(text, str)}
    return texts.get("message") or " ".join(text for name, text in texts.items() if name != "time")


def decision_id(epoch: str, notice: Notice, on: str, serial: int) -> str:
    """For an `each` rule the id follows from the event, so a replay gives the same id."""
    steps = notice.version if on == "each" and notice.cause else serial
    first = _first_id(epoch, notice.rule, on, notice.key, notice.cause)
    if notice.part:
        first += _first_id(notice.part)
    return ((first + steps * _STRIDE) & 0xFFFF_FFFF_FFFF_FFFF).to_bytes(8).hex()


@lru_cache(maxsize=4096)
def _first_id(*source: str | None) -> int:
    return int.from_bytes(blake2b(ascii(source).encode(), digest_size=8).digest())


@time_limited
def inputs_of(instance: RuleInstance) -> dict[str, Any]:
    inputs = {}
    for name, read in instance.inputs.items():
        try:
            if (value := read()) is not UNKNOWN:
                inputs[name] = shown(value)
        except Exception as error:  # of a term that `when` did not need
            instance.report(error)
    return inputs


def _pruned(value: Any, depth: int = MAX_DEPTH) -> Any:
    """A value that is as deep as the board allows would not fit there again inside a record."""
    if (kind := dict if isinstance(value, dict) else type(value)) not in (list, tuple, dict):
        return value
    if not depth:
        return "…"
    if kind is dict:
        return {name: _pruned(item, depth - 1) for name, item in value.items()}
    return kind([_pruned(item, depth - 1) for item in value])


def abridged(value: Any, characters: int, items: int = 32, depth: int = 4) -> Any:
    """JSON-like data, cut to a size that people and models can read."""
    if isinstance(value, str):
        return both_ends(value, characters)
    if not isinstance(value, list | dict):
        return value
    if not depth:
        return "…"
    is_cut, inner = len(value) > items, (characters, max(4, items // 2), depth - 1)
    if isinstance(value, list):
        return [abridged(item, *inner) for item in value[:items]] + ["…"] * is_cut
    kept = {name[:200]: abridged(item, *inner) for name, item in islice(value.items(), items)}
    return kept | {"…": "…"} if is_cut else kept
