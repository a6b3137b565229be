import json
import math
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.errors import ShoalError
from shoald.kinds.capture import LineCapture, _lines
from shoald.kinds.capture._decoding import MAX_LINE_BYTES, LineSplitter
from shoald.kinds.capture._lines import read_log

NOON = datetime(2024, 3, 1, 12, tzinfo=UTC).timestamp()


@pytest.fixture
def read(tmp_path):
    def read(content, **fields):
        (tmp_path / "a.log").write_bytes(content)
        reports = []
        return list(
            read_log(tmp_path / "a.log", LineCapture(**fields), UTC, reports.append)
        ), reports

    return read


@given(st.lists(st.text("ab\n\r", max_size=6)))
def test_lines_do_not_depend_on_how_the_bytes_arrive(blocks):
    splitter = LineSplitter()
    lines = [line for block in blocks for line in splitter.split(block.encode())]
    assert [*lines, splitter.pending] == "".join(blocks).encode().split(b"\n")


def test_an_endless_line_takes_bounded_memory():
    splitter = LineSplitter()
    for _ in range(100):
        splitter.split(b"x" * 65536)
    assert len(splitter.pending) <= MAX_LINE_BYTES + 65536


def test_a_finished_file_gives_its_last_line_at_once(read):
    assert read(b"a\r\nb") == ([(1, None, "a"), (2, None, "b")], [])


def test_groups_make_a_dict_with_a_time_and_numbers(read):
    pattern = r"\[(?P<time>.*)\] (?P<status>\S+) (?P<took>\S+) (?P<id>\S+)(?P<more> .*)?"
    content = b"[01/03/2024 12:00] 503 0.25 007\nnoise\n[31/02/2024 12:00] 1 1 1\n"
    events, reports = read(content, pattern=pattern, time_format="%d/%m/%Y %H:%M")
    assert events == [
        (1, NOON, {"time": NOON, "status": 503, "took": 0.25, "id": "007", "more": None}),
        (3, None, {"time": None, "status": 1, "took": 1, "id": 1, "more": None}),
    ]
    assert "a.log:2: the pattern does not match 'noise'" in reports[0]
    assert "a.log:3: '31/02/2024 12:00' is not a time of the form" in reports[1]


def test_a_line_that_opens_with_a_time_has_it(read):
    events, _ = read(b"2024-03-01 12:00:00,500 up\nMar  1 12:00:01 box down\n  at x.py\n")
    assert [event.time for event in events] == [NOON + 0.5, NOON + 1, None]


def test_a_json_line_keeps_its_fields_and_gives_its_time(read):
    events, _ = read(b'{"ts": "2024-03-01T12:00:00Z"}\n[1]\n', format="json")
    assert events == [(1, NOON, {"ts": "2024-03-01T12:00:00Z"}), (2, None, [1])]


def test_a_json_line_may_hold_the_nan_that_python_writes(read):
    [event], reports = read(b'{"level": "FATAL", "loss": NaN}', format="json")
    assert (event.value["level"], math.isnan(event.value["loss"]), reports) == ("FATAL", True, [])


def test_another_encoding(read):
    assert read("café".encode("latin-1"), encoding="latin-1")[0] == [(1, None, "café")]


def test_a_missing_log_is_named(tmp_path):
    with pytest.raises(ShoalError, match=r"gone\.log: No such file"):
        list(read_log(tmp_path / "gone.log", None, UTC, print))


def values(result):
    events, reports = result
    assert reports == []
    return [event.value for event in events]


@pytest.mark.parametrize(
    "encoding", ["utf-16", "utf-16-be", "utf-32", "utf-8-sig", "cp037", "shift_jis", "utf-7"]
)
@pytest.mark.parametrize("block_bytes", [5, 1 << 16])
def test_any_encoding_gives_the_same_lines(read, monkeypatch, encoding, block_bytes):
    monkeypatch.setattr(_lines, "BLOCK_BYTES", block_bytes)
    content = "one\r\n\ntwo".encode(encoding)
    assert values(read(content, encoding=encoding)) == ["one", "", "two"]


def test_names_are_not_taken_for_readings(read):
    words = ["7", "7s", "nan", "na", "1e3", "007"]
    lines = "".join(f"user={word} class={word} took={word}\n" for word in words).encode()
    found = values(read(lines, format="logfmt", unit={"class": "text"}))
    assert [each["user"] for each in found] == [7, *words[1:]]
    assert [each["class"] for each in found] == words
    assert [each.get("took") for each in found] == [7, 7, None, None, 1000, "007"]


def test_bytes_that_do_not_fit_are_reported_once_by_name(read):
    events, [report] = read(b"ok\ncaf\xe9\nth\xe9\n")
    assert [event.value for event in events] == ["ok", "caf\ufffd", "th\ufffd"]
    assert "a.log:2: the byte 0xe9 is not utf-8" in report


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_utf_16_that_is_not_declared_is_named(read, encoding):
    _, [report] = read("ERROR one\nERROR two\n".encode(encoding))
    assert 'encoding = "utf-16"' in report


def test_colours_and_links_are_no_part_of_a_line(read):
    content = b"\x1b[1;31mERROR\x1b[0m \x1b]8;;http://x\x07link\x1b]8;;\x1b\\\x1b[K\x1b(B\n"
    assert values(read(content)) == ["ERROR link"]


def test_only_skips_lines_without_calling_them_bad(read):
    result = read(b"noise\nfailed from a\n", only="failed", pattern=r"from (?P<ip>\S+)")
    assert values(result) == [{"ip": "a"}]


def test_multiline_gives_a_traceback_whole_and_only_sees_all_of_it(read):
    content = b"2024-03-01 12:00:00 up\n2024-03-01 12:00:01 no\n  File x\n\nKeyError\n"
    events, _ = read(content, multiline=r"^\d{4}-", only="^KeyError")
    assert events == [(5, NOON + 1, "2024-03-01 12:00:01 no\n  File x\n\nKeyError")]


def test_an_endless_event_is_cut_into_parts_and_nothing_is_lost(read):
    content = b"first\n" + (b" " + b"x" * 999 + b"\n") * 2500
    parts = values(read(content, multiline=r"^\w"))
    assert (len(parts), "\n".join(parts) + "\n") == (3, content.decode())


def test_logfmt(read):
    content = b'ts=2024-03-01T12:00:00Z msg="a \\"b\\" c" took=1.5s id=007 n="7" dry e=\nprose\n'
    [event], [report] = read(content, format="logfmt", unit={"took": "ms"})
    fields = {"msg": 'a "b" c', "took": 1500, "id": "007", "n": "7", "dry": True, "e": ""}
    assert event == (1, NOON, {"ts": "2024-03-01T12:00:00Z", **fields})
    assert "a.log:2: not logfmt" in report


@pytest.mark.parametrize("form", ["docker", "cri"])
def test_container_formats_join_each_streams_pieces(read, form):
    def piece(stream, text):
        time = "2024-03-01T12:00:00.000000000Z"
        if form == "docker":
            return json.dumps({"log": text, "stream": stream, "time": time}) + "\n"
        return f"{time} {stream} {'F' if text.endswith(chr(10)) else 'P'} {text.strip(chr(10))}\n"

    pieces = [("stdout", "out of "), ("stderr", "\x1b[31mE\n"), ("stdout", "memory\n")]
    content = "".join(piece(*each) for each in pieces).encode()
    assert values(read(content, format=form)) == [
        {"message": "E", "stream": "stderr", "time": NOON},
        {"message": "out of memory", "stream": "stdout", "time": NOON},
    ]
    content = "".join(piece("stderr", text) for text in ["E 5\n", " at x\n", "E 6\n"]).encode()
    events = values(read(content, format=form, multiline="^E", pattern=r"E (?P<n>\d)"))
    assert [(each["message"], each["n"]) for each in events] == [("E 5\n at x", 5), ("E 6", 6)]


def test_groups_carry_units_and_exponents_and_may_have_no_reading(read):
    content = "1.000001e+06\n21.5 °C\nunavailable\nnan\n007\n".encode()
    result = read(content, pattern="(?P<v>.+)")
    assert values(result) == [{"v": 1000001.0}, {"v": 21.5}, {}, {}, {"v": "007"}]


def test_a_plain_line_is_in_the_zone_that_it_states(read):
    events, _ = read(b"2024-03-01 14:00:00 +0200 one\n2024-03-01 13:00:00.0 CET [81] two\n")
    assert [event.time for event in events] == [NOON, NOON]


def test_a_log_whose_lines_end_in_a_bare_carriage_return_is_named(read):
    _, [report] = read(b"one\rtwo\r")
    assert "carriage returns but no newline" in report
