"""Recent notices and the feedback on them: for the model, and for a rule's confidence."""

from typing import Any

from shoal.decide.saved_state import SavedState, entry_name
from shoal.units import DAY

TOPIC_GROUP = "topic"
MAX_TOPICS = 1000
_KEPT = 10
_FIELDS = ("id", "time", "rule", "topic", "outcome", "system", "score", "reason", "message")


def _entry(record: dict[str, Any]) -> dict[str, Any]:
    entry = {name: record[name] for name in _FIELDS} | {"message": record["message"][:300]}
    # With its case, feedback on the entry can teach the rule.
    return entry | {name: record[name] for name in ("action", "case", "cases") if name in record}


class TopicHistory:
    """The last few decisions on each topic, and each rule's run of dismissed notices."""

    def __init__(self, saved: SavedState) -> None:
        self._saved = saved
        self._topics: dict[str, list[dict[str, Any]]] = dict(
            sorted(saved.load_group(TOPIC_GROUP).items(), key=lambda item: item[1][-1]["time"])
        )
        self.dismissed: dict[str, dict[str, float]] = saved.load("dismissed") or {}  # by rule
        self.latest: dict[str, Any] | None = saved.load("latest")  # notice sent to a person

    def note(self, record: dict[str, Any]) -> None:
        self._put(record["topic"], [*self.about(record["topic"])[1 - _KEPT :], _entry(record)])

    def sent(self, record: dict[str, Any]) -> None:
        self.latest = _entry(record)
        self._saved.put("latest", self.latest.copy)

    def note_state(self, record: dict[str, Any], state: str) -> None:
        """What has since become of a decision's task, such as "waiting" or "lapsed"."""
        id, entries = record["id"], self.about(record.get("topic", ""))
        if any(entry["id"] == id for entry in entries):
            self._put(
                record["topic"], [e | {"state": state} if e["id"] == id else e for e in entries]
            )

    def about(self, topic: str) -> list[dict[str, Any]]:
        return self._topics.get(topic, [])

    def feedback(self, record: dict[str, Any], kind: str, now: float) -> None:
        id, topic = record["id"], record["topic"]
        if not any(entry["id"] == id for entry in self.about(topic)):
            self.note(record)
        marked = [e | {"feedback": kind} if e["id"] == id else e for e in self.about(topic)]
        self._put(topic, marked)
        run = {} if kind == "like" else self._recent_dismissals(record["rule"], now)
        self.dismissed[record["rule"]] = {id: now} | run if kind == "dismiss" else run
        self._saved.put("dismissed", self.dismissed.copy)

    def dismissals(self, rule: str, now: float) -> int:
        """How many of its notices in a row were dismissed within a day."""
        return len(self._recent_dismissals(rule, now))

    def _recent_dismissals(self, rule: str, now: float) -> dict[str, float]:
        return {id: time for id, time in self.dismissed.get(rule, {}).items() if time + DAY > now}

    def _put(self, topic: str, entries: list[dict[str, Any]]) -> None:
        self._topics.pop(topic, None)
        self._topics[topic] = entries
        self._saved.put(entry_name(TOPIC_GROUP, topic), lambda: entries)
        if len(self._topics) > MAX_TOPICS:
            del self._topics[oldest := next(iter(self._topics))]
            self._saved.delete(entry_name(TOPIC_GROUP, oldest))
