import sys

from shoald.config import parse
from shoald.pipeline import Pipeline
from shoald.preflight import warnings

CONFIG = """name = "n"
[capture]
log = { kind = "tail", path = "app.log" }
rows = { kind = "table", path = "t.csv" }
[action]
fine = { kind = "command", argv = ["true"] }
run = { kind = "command", argv = ["./fix"] }
call = { kind = "python", call = "json:lods" }
page = { kind = "notify", urls = ["json://127.0.0.1/", "pigeon://secret"] }
"""


def test_what_the_machine_lacks_is_named_before_it_is_needed(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "t.csv").write_text("")
    assert warnings(Pipeline.compile(parse(CONFIG, tmp_path))) == [
        f"capture.log: {tmp_path}/app.log does not exist",
        f"capture.rows: {tmp_path}/t.csv: is empty",
        "action.run: there is no program ./fix, or it is not executable",
        'action.call: cannot load "json:lods": '
        "AttributeError: module 'json' has no attribute 'lods'",
        "action.page: urls[1] is no URL that Apprise knows",
    ]
