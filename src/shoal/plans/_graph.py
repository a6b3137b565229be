"""A plan: an AND/OR graph of named steps, checked as it is made."""

import math
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from graphlib import CycleError, TopologicalSorter
from typing import Any

import msgspec

from shoal.errors import ShoalError
from shoal.units import parse_duration

MAX_STEPS = 10_000
MAX_NAME = 200
MAX_GROUP_DEPTH = 32
MAX_RESULT_PARTS = 100_000


class PlanError(ShoalError):
    """The plan is malformed, or no worker can do it. Nothing was run."""


class Step(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A task (`kind`), a group that needs `all` its members, or one that needs `any` of them.

    `cost` is in a unit of your own, and a step that several others need is paid for once. It is 0
    for a group. For a task it is 1, or after `shoal workers trial KIND` the CPU seconds of the best
    worker, divided by its success rate and quality. So give costs to all of a group or to none.

    A task also has a `payload`, and `after`: the steps whose results become `task.inputs`. Its
    expected `seconds`, by default from workers' profiles or else 1, order it among the others.
    `attempts`, `timeout` and `affinity` are as for `submit`.

    A step whose kind has no worker, or whose task is stuck, gives way to an alternative. If a stuck
    one has none, the run warns and waits.
    """

    kind: str = ""
    all: tuple[str, ...] = ()
    any: tuple[str, ...] = ()
    cost: float | None = None
    after: tuple[str, ...] = ()
    payload: Any = None
    seconds: float | None = None
    attempts: int | None = None
    timeout: float | None = None
    affinity: str | None = None

    @property
    def parts(self) -> tuple[str, ...]:
        """The steps that this one stands on."""
        return self.after or self.all or self.any


_TASK_FIELDS = ("after", "payload", "seconds", "attempts", "timeout", "affinity")


class Plan:
    """Steps by name. Its goals are the steps that no other step names.

    With one goal, its result is the plan's. With several, that is a table of them by name.

    It may have 10,000 steps, with names of up to 200 characters. Groups nest up to 32 deep and
    gather up to 100,000 results, and a step's result nests up to 216 deep. Up to 1,000 steps of a
    run are on the bus at once, each only when the workers have a slot for it.

    The search for the cheapest way is exact, unless hundreds of `any` groups could each do with or
    without the same steps. Then it keeps the best of about a second, and `plan check` says so.
    """

    def __init__(self, steps: Mapping[str, Step | Mapping[str, Any]], name: str = "plan") -> None:
        check_name(name, "a plan")
        if not 0 < len(steps) <= MAX_STEPS:
            raise PlanError(f"a plan needs 1 to {MAX_STEPS:,} steps, not {len(steps):,}")
        self.name = name
        self.steps = {key: _checked(key, step) for key, step in steps.items()}
        self.order = _parts_first(self.steps)
        named = {part for step in self.steps.values() for part in step.parts}
        self.goals = tuple(key for key in self.steps if key not in named)
        _check_result_size(self)

    @classmethod
    def from_document(cls, document: object, name: str = "plan") -> "Plan":
        """A plan from what a plan file holds: `steps`, and perhaps a `name`."""
        if not isinstance(document, dict):
            raise PlanError('a plan must be a table with "steps"')
        for field in document.keys() - {"name", "steps"}:
            raise PlanError(f"unknown field {field!r}{hint(field, ('name', 'steps'))}")
        if not isinstance(document.get("steps"), dict):
            raise PlanError('"steps" must be a table of steps by name')
        return cls(document["steps"], document.get("name", name))

    def document(self) -> dict[str, Any]:
        """The inverse of `from_document`."""
        return {"name": self.name, "steps": {k: _given(step) for k, step in self.steps.items()}}


def hint(word: object, known: Iterable[str]) -> str:
    nearest = get_close_matches(str(word), list(known), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def _given(step: Step) -> dict[str, Any]:
    return {
        field: value
        for field, value in msgspec.structs.asdict(step).items()
        if value is not None and (field == "payload" or value not in ("", ()))
    }


def check_name(name: object, what: str) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME and name.isprintable()):
        raise PlanError(
            f"{name!r:.60} cannot name {what}: use 1 to {MAX_NAME} printable characters"
        )


def _checked(name: str, given: Step | Mapping[str, Any]) -> Step:
    check_name(name, "a step")
    try:
        step = _converted(_given(given) if isinstance(given, Step) else given)
        _check_fields(step)
    except (ValueError, TypeError) as error:
        raise PlanError(f"step {name!r}: {str(error).replace('`$.', '`')}") from None
    return step


def _converted(given: object) -> Step:
    if not isinstance(given, Mapping):
        raise ValueError("must be a table with kind, all or any")
    fields = dict(given)
    for field in fields.keys() - Step.__struct_fields__:
        raise ValueError(f"unknown field {field!r}{hint(field, Step.__struct_fields__)}")
    for field in ("seconds", "timeout"):
        if isinstance(fields.get(field), str):
            fields[field] = parse_duration(fields[field])
    return msgspec.convert(fields, Step)


def _check_fields(step: Step) -> None:
    if bool(step.kind) + bool(step.all) + bool(step.any) != 1:
        raise ValueError("needs exactly one of kind, all and any, and it may not be empty")
    if not step.kind:
        for field in _given(step).keys() & _TASK_FIELDS:
            raise ValueError(f"a group takes no {field}: put it on the members")
    for field, value in (("cost", step.cost), ("seconds", step.seconds)):
        if value is not None and not 0 <= value < math.inf:
            raise ValueError(f"{field} must be a finite number, 0 or more, not {value}")
    if step.timeout is not None and not 0 < step.timeout < math.inf:
        raise ValueError(f"timeout must be a finite number above 0, not {step.timeout}")
    if step.attempts is not None and step.attempts < 1:
        raise ValueError(f"attempts must be 1 or more, not {step.attempts}")
    if len(set(step.parts)) != len(step.parts):
        raise ValueError("names the same step twice")


def _parts_first(steps: Mapping[str, Step]) -> tuple[str, ...]:
    for name, step in steps.items():
        for part in step.parts:
            if part not in steps:
                raise PlanError(f"step {name!r}: there is no step {part!r}{hint(part, steps)}")
    try:
        return tuple(TopologicalSorter({k: s.parts for k, s in steps.items()}).static_order())
    except CycleError as error:
        cycle = error.args[1][::-1]
        shown = cycle if len(cycle) <= 12 else [*cycle[:6], "...", *cycle[-5:]]
        raise PlanError(f"step {cycle[0]!r} needs itself: {' -> '.join(shown)}") from None


def _check_result_size(plan: Plan) -> None:
    """Groups that share members repeat their results, which can double at every level."""
    depth: dict[str, int] = {}
    size: dict[str, int] = {}
    for name in plan.order:
        step = plan.steps[name]
        members = step.all or step.any
        depth[name] = max((depth[member] + 1 for member in members), default=0)
        sizes = [size[member] for member in members]
        size[name] = sum(sizes) if step.all else max(sizes, default=1)
        if depth[name] > MAX_GROUP_DEPTH:
            raise PlanError(f"step {name!r}: groups nest more than {MAX_GROUP_DEPTH} deep")
        if max(size[name], sum(size[part] for part in step.after)) > MAX_RESULT_PARTS:
            raise PlanError(f"step {name!r}: gathers more than {MAX_RESULT_PARTS:,} results")
    if sum(size[goal] for goal in plan.goals) > MAX_RESULT_PARTS:
        raise PlanError(f"the plan's goals gather more than {MAX_RESULT_PARTS:,} results")
