"""A rule's memory of judged cases, from which it answers what it is sure of.

It is a nearest-neighbour classifier that may abstain. A notice is compared with the cases of its
own shape or, if there are none, with those that differ from it in one word that has been seen to
vary. It is sure if the nearest agree, and have had numbers on both sides of its own. So a new kind
of line, or a reading beyond all that were judged, always goes to the model.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple
from zlib import crc32

from msgspec import Struct, convert
from msgspec.structs import astuple

from shoal.decide._clock import Clock
from shoal.decide._features import Features, templates_of
from shoal.decide.policy import Outcome
from shoal.decide.prompt import Answer, excerpt
from shoal.decide.rule import Rule
from shoal.decide.saved_state import SavedState, entry_name
from shoal.units import DAY

MAX_CASES = 1000
CASE_BYTES = 2048  # at most, where they are stored
MAX_OF_SHAPE = 32
VARIANTS = 4  # different words, all judged alike, after which any word may stand in their place
NEIGHBOURS = 5  # that must agree, if there are so many; so this many answers outweigh an old one
FIRST_CHECK = 10  # uses of an answer before the model is asked again; each agreement doubles it
LAST_CHECK = 40
_MODEL_MARGIN = 0.02  # how far a number may lie beyond those that the model has judged
_PERSON_MARGIN = 0.1
_CITED = 3

Source = Literal["model", "like", "dismiss", "dislike"]


class Case(Struct, array_like=True):
    """It is stored as a tuple, so the order of its fields is fixed."""

    serial: int
    id: str  # of the decision
    time: float
    message: str
    shape: str
    words: bytes
    numbers: list[float]
    source: Source
    score: int
    action: str
    cost: int = 0  # of interrupting
    question: int = 0  # a digest of what the model was asked
    uses: int = 0  # since it was last checked

    @property
    def features(self) -> Features:
        return Features(self.shape, self.words, self.numbers)


class Recall(NamedTuple):
    """What the past cases say. The first is the nearest."""

    outcome: Outcome
    cases: list[Case]

    @property
    def is_from_person(self) -> bool:
        return self.cases[0].source != "model"

    @property
    def latest(self) -> Case:
        return max(self.cases, key=lambda case: case.serial)

    @property
    def is_check_due(self) -> bool:
        most = min(LAST_CHECK, FIRST_CHECK << len(self.cases) - 1)
        return not self.is_from_person and self.latest.uses >= most

    @property
    def reason(self) -> str:
        first, count = self.cases[0], len(self.cases)
        if self.is_from_person:
            return f"learned: a person gave a {first.source} to a case like it, {first.id}"
        among = "a case like it," if count == 1 else f"the nearest of {count} cases that agree,"
        return f"learned: the model gave {first.score} to {among} {first.id}"


class Learner:
    """One rule's cases. Past `most`, the shape that was met longest ago goes, people's last."""

    def __init__(self, rule: Rule, clock: Clock, saved: SavedState, most: int) -> None:
        self._rule, self._clock, self._saved, self._most = rule, clock, saved.packed, most
        self._group = f"case {rule.name}"
        self._question = crc32(ascii((rule.ask, rule.choices)).encode())
        self._by_shape: dict[str, list[Case]] = {}  # oldest first
        self._by_template: dict[int, set[str]] = {}  # shapes
        self._met: dict[str, float] = {}  # when each shape was last judged or used
        self._serial = self.count = 0
        stored = self._saved.load_group(self._group).values()
        for fields, met in sorted(stored, key=lambda entry: entry[0][0]):
            case = convert(fields, Case)
            self._serial = case.serial
            if case.source == "model" and case.question != self._question:
                self._saved.delete(entry_name(self._group, case.serial))
            else:
                self._index(case, met)
        self._evict()

    def recall(self, features: Features, outcome_of: Callable[[int], Outcome]) -> Recall | None:
        """None if it is not sure. `outcome_of` says what a score from the model would lead to."""
        if cases := self._by_shape.get(features.shape):
            if recall := self._by_people(cases, features.numbers):
                return recall
            cases = [case for case in cases if case.source == "model"]
        else:
            cases = self._variants(features)
            if len({_verdict(case, outcome_of) for case in cases}) != 1:
                return None
            cases = [case for case in cases if case.source == "model"]
        nearest = _nearest(cases, features.numbers, _MODEL_MARGIN, NEIGHBOURS)
        if len(verdicts := {_verdict(case, outcome_of) for case in nearest}) != 1:
            return None
        outcome, _ = verdicts.pop()
        return None if outcome == "defer" else Recall(outcome, nearest)

    def _by_people(self, cases: list[Case], numbers: list[float]) -> Recall | None:
        """A dismissal is for the day. The latest word on a case replaces the earlier ones."""
        since = self._clock.now - DAY
        said = [
            case
            for case in cases
            if case.source != "model" and (case.source != "dismiss" or case.time > since)
        ]
        nearest = _nearest(said, numbers, _PERSON_MARGIN, 1)
        if len({case.source == "like" for case in nearest}) != 1:
            return None
        return Recall("act" if nearest[0].source == "like" else "silence", nearest)

    def _variants(self, features: Features) -> list[Case]:
        shapes: set[str] = set()
        for template in templates_of(features):
            if len(alike := self._by_template.get(template, ())) >= VARIANTS:
                shapes.update(alike)
        return [case for shape in shapes for case in self._by_shape[shape]]

    def use(self, recall: Recall, is_checked: bool = False) -> None:
        """Count a use of the answer, or begin the count anew since the model is being asked."""
        case = recall.latest
        case.uses = 0 if is_checked else case.uses + 1
        self._met[case.shape] = self._clock.now
        self._save(case)

    def cite(self, recall: Recall) -> list[dict[str, Any]]:
        """The cases that decided, for the record."""
        return [
            {
                "id": case.id,
                "time": self._clock.timestamp(case.time),
                "source": case.source,
                "score": case.score,
                "message": case.message,
                "shape": case.shape,
            }
            for case in recall.cases[:_CITED]
        ]

    def learn(self, id: str, message: str, features: Features, answer: Answer) -> None:
        case = self._case(id, message, features, "model", answer.score, answer.action)
        case.cost, case.question = answer.interruption_cost, self._question
        self._add(case)

    def feedback(self, record: Mapping[str, Any], kind: Source) -> None:
        """`record` is a decision that has a `case`."""
        shape, numbers = record["case"]["shape"], list(record["case"]["numbers"])
        known = self._by_shape.get(shape, [])
        features = Features(shape, known[0].words if known else b"", numbers)
        for case in [each for each in known if each.source != "model" and each.numbers == numbers]:
            self._remove(case)
        if (kind == "like") != (record["outcome"] != "silence"):
            # Cases of other shapes have misled it, so the model is to judge those again.
            for other in {each["shape"] for each in record.get("cases", ())} - {shape}:
                self._forget_answers(other)
        action = record.get("action") or self._rule.action_names[0]
        score = 100 if kind == "like" else 0
        self._add(self._case(record["id"], record["message"], features, kind, score, action))

    def _forget_answers(self, shape: str) -> None:
        for case in [each for each in self._by_shape.get(shape, ()) if each.source == "model"]:
            self._remove(case)

    def _case(
        self, id: str, message: str, features: Features, source: Source, score: int, action: str
    ) -> Case:
        self._serial += 1
        shape, words, numbers = features.shape, features.words, features.numbers
        now, shown = self._clock.now, excerpt(message)
        return Case(self._serial, id, now, shown, shape, words, numbers, source, score, action)

    def _add(self, case: Case) -> None:
        self._index(case, case.time)
        self._save(case)
        cases = self._by_shape[case.shape]
        peers = [each for each in cases if (each.source == "model") == (case.source == "model")]
        if len(peers) > (MAX_OF_SHAPE if case.numbers else NEIGHBOURS):
            self._remove(peers[0])
        self._evict()

    def _evict(self) -> None:
        def worth(shape: str) -> tuple[bool, float, str]:
            return any(c.source != "model" for c in self._by_shape[shape]), self._met[shape], shape

        while self.count > self._most:
            # All of a shape's cases go together: half of them might agree where all did not.
            for case in list(self._by_shape[min(self._by_shape, key=worth)]):
                self._remove(case)

    def _index(self, case: Case, met: float) -> None:
        self._by_shape.setdefault(case.shape, []).append(case)
        self._met[case.shape] = max(met, self._met.get(case.shape, met))
        self.count += 1
        for template in templates_of(case.features):
            self._by_template.setdefault(template, set()).add(case.shape)

    def _remove(self, case: Case) -> None:
        cases = self._by_shape[case.shape]
        cases.remove(case)
        self.count -= 1
        self._saved.delete(entry_name(self._group, case.serial))
        if not cases:
            del self._by_shape[case.shape], self._met[case.shape]
        if not any(each.words for each in cases):
            for template in templates_of(case.features):
                self._by_template[template].discard(case.shape)
                if not self._by_template[template]:
                    del self._by_template[template]

    def _save(self, case: Case) -> None:
        met = self._met[case.shape]
        self._saved.put(entry_name(self._group, case.serial), lambda: [astuple(case), met])


def _verdict(case: Case, outcome_of: Callable[[int], Outcome]) -> tuple[Outcome, str | None]:
    if case.source == "model":
        outcome = outcome_of(case.score)
    else:
        outcome = "act" if case.source == "like" else "silence"
    return outcome, case.action if outcome == "act" else None


def _nearest(cases: Iterable[Case], numbers: list[float], margin: float, count: int) -> list[Case]:
    """The fewest that have each number between them, and up to `count` that are within `margin`.

    Nearest first, and then newest. None at all if some number lies beyond every case.
    """

    def distance(case: Case) -> float:
        pairs = zip(case.numbers, numbers, strict=True)
        return max((abs(a - b) / max(abs(a), abs(b)) for a, b in pairs if a != b), default=0.0)

    ranked = sorted((max(margin, distance(case)), -case.serial, case) for case in cases)
    lacking = {(place, side) for place in range(len(numbers)) for side in (1, -1)}
    found: list[Case] = []
    for far, _, case in ranked:
        if found and not lacking and (far > margin or len(found) >= count):
            break
        found.append(case)
        lacking = {
            (place, side)
            for place, side in lacking
            if side * (numbers[place] - case.numbers[place]) > margin * abs(numbers[place])
        }
    return [] if lacking else found
