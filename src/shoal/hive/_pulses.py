"""Keeping a copy of every node's report, without reading every report at every beat.

Only the queen reads them all. She publishes a digest with each node's pulse: when it reported, the
few numbers that always move, and a checksum of the rest. Another node reads that digest, and then
only the reports whose checksums differ from its copies. It also reads any report that it is about
to call late, so it never takes the digest's age for a node's silence.
"""

import zlib
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from shoal.board import Entry, decode, encode
from shoal.hive.directory import LATE_AFTER_BEATS, read_reports
from shoal.hive.layout import NODE_, PULSES_

if TYPE_CHECKING:
    from shoal.board.redis import RedisBoard

DIGEST_LASTS_BEATS = 2
_MOVING = "heartbeat", "skew", "done"  # and how many tasks each worker is running


class ReportCache:
    def __init__(self, board: "RedisBoard", domain: str, beat: float) -> None:
        self._board = board
        self._digest_key = PULSES_ + domain
        self._beat = beat
        self._reports: dict[str, Entry] = {}  # by key
        self._checksums: dict[str, int] = {}
        self._is_firsthand = False

    def read_all(self) -> Collection[Entry]:
        self._reports, self._checksums = {}, {}
        self._keep(read_reports(self._board))
        self._is_firsthand = True
        return self._reports.values()

    def digest(self) -> bytes | None:
        """Of what `read_all` has just read. None after any other read."""
        if not self._is_firsthand:
            return None
        pulses = [
            [key.removeprefix(NODE_), self._checksums[key], round(each.time, 3), *_pulse(each)]
            for key, each in self._reports.items()
        ]
        return zlib.compress(encode(pulses))

    def update(self, own_node: str) -> Collection[Entry]:
        """For a node that has just reported. With no recent digest, it reads them all."""
        own_key = NODE_ + own_node
        found = self._board.read_many([own_key, self._digest_key])
        own, digest = found.get(own_key), found.get(self._digest_key)
        if not (own and digest and self._reports):
            return self.read_all()
        pulses = decode(zlib.decompress(digest.value))
        # She read them just after her own report, but may have been paused before she published.
        read_at = max((time for _, _, time, *_ in pulses), default=0.0)
        if own.time - read_at > DIGEST_LASTS_BEATS * self._beat:
            return self.read_all()
        known, wanted = self._reports, []
        # One that has joined since the digest stays, and one that has been forgotten goes.
        self._reports = {k: each for k, each in known.items() if each.time > read_at}
        for node, checksum, time, *pulse in pulses:
            key = NODE_ + node
            report = known.get(key)
            if report is None or (time > report.time and checksum != self._checksums[key]):
                wanted.append(key)
                continue
            if time > report.time:
                report = report._replace(value=_with_pulse(report.value, pulse), time=time)
            self._reports[key] = report
            beat = report.value["beat"]
            late_at = report.time + LATE_AFTER_BEATS * beat
            if not report.value["left"] and read_at < late_at < own.time + beat / 2:
                wanted.append(key)
        self._keep(self._board.read_many(wanted) | {own_key: own})
        self._is_firsthand = False
        return [report for _, report in sorted(self._reports.items())]

    def _keep(self, reports: dict[str, Entry]) -> None:
        self._reports |= reports
        for key, report in reports.items():
            still = [*(None for _ in _MOVING), [0] * len(report.value["workers"])]
            self._checksums[key] = zlib.crc32(encode(_with_pulse(report.value, still)))


def _pulse(report: Entry) -> list[Any]:
    """Rounded, so that it compresses."""
    heartbeat, skew, done = (report.value[name] for name in _MOVING)
    trails = {kind: round(strength, 2) for kind, strength in done.items()}
    running = [worker["running"] for worker in report.value["workers"]]
    return [round(heartbeat, 1), round(skew, 1), trails, running]


def _with_pulse(report: dict[str, Any], pulse: list[Any]) -> dict[str, Any]:
    *moving, running = pulse
    workers = [each | {"running": n} for each, n in zip(report["workers"], running, strict=True)]
    return report | dict(zip(_MOVING, moving, strict=True)) | {"workers": workers}
