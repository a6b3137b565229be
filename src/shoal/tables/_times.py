"""Times in their usual spellings, as Unix seconds."""

import math
import re
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo

from shoal.tables._zones import NAME, OFFSET, AmbiguousTime, find_zone, split_zone
from shoal.units import DAY

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    spelling: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for spelling in (name, name[:3], name[:4])
}
_CLOCK = (
    r"(?P<hour>\d\d?)[:.](?P<minute>\d\d)(?:[:.](?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r"\s?(?P<half>[ap]m)?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_NAME = rf"(?P<name>{'|'.join(_MONTHS)})\.?"
_AND_CLOCK = rf"(?:(?:[t:_-]|,? (?:at )?){_CLOCK})?"
_SPELLINGS = [
    re.compile(_WEEKDAY + spelling, re.IGNORECASE)
    for spelling in (
        rf"(?P<year>\d{{4}})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?){_AND_CLOCK}",
        rf"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{{4}}|\d\d(?= )){_AND_CLOCK}",
        rf"(?P<left>\d\d?)[-/](?P<right>\d\d?)[-/](?P<year>\d{{4}}|\d\d){_AND_CLOCK}",
        rf"(?P<day>\d\d?)\.?[-/ ]{_NAME}[-/ ](?P<year>\d{{4}}|\d\d){_AND_CLOCK}",
        rf"{_NAME} (?P<day>\d\d?),? (?P<year>\d{{4}}){_AND_CLOCK}",
        rf"{_NAME} (?P<day>\d\d?) {_CLOCK}(?: (?P<year>\d{{4}}))?",
        rf"(?=\d\d?:){_CLOCK}",
    )
]
# In a log line, what follows the time is a zone only if it could hardly open the message.
_OPENING_ZONE = (
    rf"(?: ?\(?(?:UTC|GMT){OFFSET}| \({NAME}\)|[+-]\d\d?(?::?\d\d)?(?![\w.-])"
    rf"| [+-](?:(?:0\d|1[0-4]):?(?:00|30|45)|0\d|1[0-4](?= \[))(?![\w.])|Z| (?![Zz]\b){NAME})"
)
_OPENING = re.compile(
    r"\[?(\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?"
    rf"(?: [AP]M\b)?{_OPENING_ZONE}?"
    r"|(?:[A-Z][a-z]{2},? )?\d\d?[-/ ][A-Z][a-z]{2}[-/ ]\d{4}[: ]\d\d:\d\d:\d\d(?:\.\d+)?"
    rf"(?: [AP]M\b)?{_OPENING_ZONE}?"
    r"|[A-Z][a-z]{2} [A-Z][a-z]{2} [ \d]?\d (?:\d{4} )?\d\d:\d\d:\d\d(?:\.\d+)?"
    rf"(?: [AP]M\b)?{_OPENING_ZONE}?(?: (?:19|20)\d\d\b{_OPENING_ZONE}?)?"
    rf"|[A-Z][a-z]{{2}} [ \d]?\d \d\d:\d\d:\d\d{_OPENING_ZONE}?)"
)
_NUMBER = re.compile(r"[+-]?\d+(?:[.,]\d+)?(?:[eE][+-]?\d+)?")
_COMPACT = re.compile(r"(?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d(\d{6})?")
_PER_SECOND = {"seconds": 1.0, "milliseconds": 1e3, "microseconds": 1e6, "nanoseconds": 1e9}
_EPOCH = datetime(1970, 1, 1)
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
_SPREADSHEET_DAYS = (32_874, 54_789)  # the years 1990 to 2049
_LAST_SECOND = 253_402_214_400  # datetime ends with the year 9999
_LONGEST = 120  # characters
_JITTER = 60.0  # how far out of order the rows of several writers may be

NUMBER_FORMATS = (*_PER_SECOND, "spreadsheet", "%s")


class TimeReader:
    """Reads the successive times of one column or one log.

    `time_format` is a `strptime` format or one of NUMBER_FORMATS. A time that leaves out its year
    or its date is placed nearest to the time before, and the first shortly before `now`. One in
    the hour that summer time repeats follows the times before it, whichever way they run.
    """

    def __init__(
        self,
        zone: tzinfo = UTC,
        time_format: str | None = None,
        *,
        day_first: bool | None = None,
        now: float | None = None,
    ) -> None:
        self._zone = zone
        self._format = time_format
        self._day_first = day_first
        self._now = time.time() if now is None else now
        self._number_format: str | None = None
        self._previous: float | None = None
        self._first = math.nan
        self._step = 0.0

    def read(self, value: object) -> float:
        """Unix seconds, or a ValueError that says what is wrong with `value`."""
        text = " ".join(str(value).split())
        try:
            seconds = self._read(text)
        except AmbiguousTime:
            raise
        except (ValueError, OverflowError):
            seconds = math.nan
        if not abs(seconds) < _LAST_SECOND:
            form = f" of the form {self._format}" if self._format else ""
            raise ValueError(f"{text[:60]!r} is not a time{form}")
        if self._previous is None:
            self._first = seconds
        else:
            self._step = seconds - self._previous
        self._previous = seconds
        return seconds

    def opening(self, line: str) -> float | None:
        """The time that opens a plain log line, if one does. Raises only AmbiguousTime."""
        match = _OPENING.match(line)
        try:
            return self.read(match[1]) if match else None
        except AmbiguousTime:
            raise
        except ValueError:
            return None

    def _read(self, text: str) -> float:
        if self._format is not None:
            return self._formatted(text, self._format)
        if text[10:11] in ("T", " ") or text[8:9] == "T":
            try:
                return self._timestamp(datetime.fromisoformat(text))
            except ValueError:
                return self._spelled(text)
        if _NUMBER.fullmatch(text):
            self._number_format = self._number_format or _number_format(text)
            # A column of Unix times may change its unit; small offsets never do.
            form = _unit(text) if self._number_format in _PER_SECOND else self._number_format
            return self._formatted(text, form)
        return self._spelled(text)

    def _formatted(self, text: str, form: str) -> float:
        if form in _PER_SECOND or form == "%s":
            return float(text.replace(",", ".")) / _PER_SECOND.get(form, 1.0)
        if form == "spreadsheet":
            seconds = round(float(text.replace(",", ".")) * DAY, 2)
            return self._timestamp(_SPREADSHEET_EPOCH + timedelta(seconds=seconds))
        bare, stated = split_zone(text)
        if "%Z" in form:  # strptime knows few names, and ignores those
            text, form = bare, re.sub(r" ?%z| ?[(\[]?%Z[)\]]?", "", form)
        has_year = re.search("%[YyGcx]", form)
        if not has_year:
            text, form = f"2000 {text}", f"%Y {form}"  # a year that has 29 February
        moment = datetime.strptime(text, form)
        if moment.tzinfo is None:
            moment = self._in_zone(moment, stated)
        if has_year:
            return self._timestamp(moment)
        return self._in_some_year(moment) if re.search("%[dj]", form) else self._on_some_day(moment)

    def _in_zone(self, moment: datetime, stated: str | None) -> datetime:
        if stated is None:
            return moment
        return moment.replace(tzinfo=find_zone(stated, self._zone, moment.year))

    def _spelled(self, text: str) -> float:
        parts = _parts(text)
        if parts is None:
            raise ValueError(text)
        if "left" in parts:
            month, day = self._month_and_day(text, int(parts["left"]), int(parts["right"]))
        else:
            month = (
                _MONTHS[parts["name"].lower()] if "name" in parts else int(parts.get("month", 1))
            )
            day = int(parts.get("day", 1))
        year = int(parts.get("year", 2000))
        if year < 100:
            year += 2000 if year < 69 else 1900
        hour = int(parts.get("hour", 0))
        if "half" in parts:
            hour = hour % 12 + 12 * (parts["half"].lower() == "pm")
        moment = datetime(
            year,
            month,
            day,
            hour,
            int(parts.get("minute", 0)),
            int(parts.get("second", 0)),
            int(parts.get("fraction", "0")[:6].ljust(6, "0")),
        )
        moment = self._in_zone(moment, parts.get("zone"))
        if "year" in parts:
            return self._timestamp(moment)
        return self._in_some_year(moment) if "day" in parts else self._on_some_day(moment)

    def _month_and_day(self, text: str, left: int, right: int) -> tuple[int, int]:
        day_first = self._day_first
        if day_first is None:
            if left != right and max(left, right) <= 12:
                raise AmbiguousTime(
                    f"{text!r} may put the day or the month first: give a time_format, "
                    f"such as {_format_like(text, '%d', '%m')} or {_format_like(text, '%m', '%d')}"
                )
            day_first = left > 12
        return (right, left) if day_first else (left, right)

    def _timestamp(self, moment: datetime) -> float:
        zone = moment.tzinfo or self._zone
        if isinstance(moment.tzinfo, timezone):
            return moment.timestamp()
        if zone is UTC:
            return (moment - _EPOCH).total_seconds()
        first = moment.replace(tzinfo=zone).timestamp()
        if self._previous is None:
            return first
        second = moment.replace(tzinfo=zone, fold=1).timestamp()
        if second <= first:
            return first
        # Rows an hour apart show the same time twice; rows closer together may share one.
        is_hourly = abs(self._step) == second - first
        if self._previous < self._first - _JITTER:
            is_past = second > self._previous + _JITTER or (is_hourly and second == self._previous)
            return first if is_past else second
        is_past = first < self._previous - _JITTER or (is_hourly and first == self._previous)
        return second if is_past else first

    def _in_some_year(self, moment: datetime) -> float:
        near = self._now + DAY - 182.5 * DAY if self._previous is None else self._previous
        year = datetime.fromtimestamp(near, UTC).year
        candidates = []
        for step in (-1, 0, 1) if (moment.month, moment.day) != (2, 29) else range(-3, 1):
            with suppress(ValueError):
                candidates.append(self._timestamp(moment.replace(year=year + step)))
        return min(candidates, key=lambda seconds: abs(seconds - near))

    def _on_some_day(self, moment: datetime) -> float:
        near = self._now + 3600 - DAY / 2 if self._previous is None else self._previous
        date = datetime.fromtimestamp(near, self._zone).date()
        candidates = (
            self._timestamp(datetime.combine(date + timedelta(days=step), moment.timetz()))
            for step in (-1, 0, 1)
        )
        return min(candidates, key=lambda seconds: abs(seconds - near))


def parse_time(value: object, zone: tzinfo = UTC, time_format: str | None = None) -> float:
    """One time by itself, as Unix seconds. Raises ValueError if it is unreadable or ambiguous."""
    return TimeReader(zone, time_format).read(value)


def looks_like_time(text: str) -> bool:
    """Whether `text` looks like a date or a time of day. A bare number does not."""
    return _parts(" ".join(text.split())) is not None


def is_time_of_day(text: str) -> bool:
    """Whether `text` is a time of day with no date."""
    return _SPELLINGS[-1].fullmatch(split_zone(text.strip())[0]) is not None


def is_order_ambiguous(text: str) -> bool:
    """Whether `text` is spelled like 01/02/2024, which countries read in different orders."""
    return "left" in (_parts(" ".join(text.split())) or ())


def shows_day_first(text: str) -> bool | None:
    """Whether the day comes first, if a date like 31/01/2024 proves it either way."""
    parts = _parts(" ".join(text.split())) or {}
    left, right = int(parts.get("left", 0)), int(parts.get("right", 0))
    return left > 12 if (left > 12) != (right > 12) else None


def _parts(text: str) -> dict[str, str] | None:
    if len(text) > _LONGEST:
        return None
    bare, zone = split_zone(text)
    for spelling in _SPELLINGS:
        if match := spelling.fullmatch(bare):
            parts = match.groupdict() | {"zone": zone}
            return {name: part for name, part in parts.items() if part is not None}
    return None


def _unit(text: str) -> str:
    """The unit in which a Unix time falls before the year 5138."""
    size = abs(float(text.replace(",", ".")))
    return next((unit for unit, scale in _PER_SECOND.items() if size < 1e11 * scale), "seconds")


def _number_format(first: str) -> str:
    if match := _COMPACT.fullmatch(first):
        return "%Y%m%d%H%M%S" if match[1] else "%Y%m%d"
    if _SPREADSHEET_DAYS[0] <= float(first.replace(",", ".")) <= _SPREADSHEET_DAYS[1]:
        raise AmbiguousTime(
            f"the time {first} may count seconds or a spreadsheet's days: "
            'give the time_format "seconds" or "spreadsheet"'
        )
    return "seconds"


def _format_like(text: str, left: str, right: str) -> str:
    """A `strptime` format for `text`, with its first two numbers read as `left` and `right`."""
    parts = _parts(text) or {}
    year = "%Y" if len(parts["year"]) == 4 else "%y"
    fields = iter([left, right, year, "%I" if "half" in parts else "%H", "%M", "%S", "%f"])
    form = re.sub(r"\d+", lambda _: next(fields, ""), text)
    return '"' + re.sub(r"(?i)(?<!%)[ap]m\b", "%p", form) + '"'
