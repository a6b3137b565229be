"""The `webhook` capture, with requests as real senders make them."""

import base64
import hmac
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.support import free_port

SECRET = "correct-horse"
BEARER = {"Authorization": f"Bearer {SECRET}"}
FORM = "application/x-www-form-urlencoded"


@pytest.fixture
def listen(run):
    def listen(more="", **options):
        port = free_port()
        running = run(f'kind = "webhook"\nport = {port}\nsecret = "{SECRET}"\n{more}', **options)

        def post(body, headers=BEARER, path="/", method="POST"):
            with closing(HTTPConnection("127.0.0.1", port, timeout=20)) as link:
                link.request(method, path, body, headers)
                return link.getresponse().status

        return running, post

    return listen


def ways(secret, body):
    signature = hmac.new(secret.encode(), body, "sha256").hexdigest()
    yield {"Authorization": f"Bearer {secret}"}, "/hook"
    yield {"Authorization": "Basic " + base64.b64encode(f"any:{secret}".encode()).decode()}, "/hook"
    yield {"X-Hub-Signature-256": f"sha256={signature}"}, "/hook"
    yield {"X-Grafana-Alerting-Signature": signature}, "/hook"
    yield {"X-Gitlab-Token": secret}, "/hook"
    yield {}, f"/hook?token={secret}"
    yield {}, f"/hook/{secret}"


def test_the_secret_is_taken_as_senders_give_it_and_never_stored(listen):
    running, post = listen()
    assert {post(b"{}", *way) for way in ways("another-one", b"{}")} == {401}
    assert (post(b"{}", {}), post(None, method="HEAD"), running.values()) == (401, 405, [])
    assert {post(b"{}", *way) for way in ways(SECRET, b"{}")} == {200}
    assert (running.values(), set(running.values("x.path"))) == ([{}] * 7, {"/hook"})
    names = {name for headers in running.values("x.headers") for name in headers}
    assert names == {"host", "accept-encoding", "content-length"}


def test_a_body_is_on_the_board_as_it_is_when_it_is_acknowledged(listen, board):
    _, post = listen()
    for kind, body, value in [
        (
            "application/json",
            b'{"alerts": [{"status": "firing"}]}',
            {"alerts": [{"status": "firing"}]},
        ),
        ("application/json", b"{broken", "{broken"),
        (FORM, b"a=1+2&b=&c=x&c=y", {"a": "1 2", "b": "", "c": ["x", "y"]}),
        (FORM, b'{"curl": true}', {"curl": True}),
        (FORM, b"backup done", "backup done"),
        (FORM, b"payload=%7B%22ref%22%3A1%7D", {"ref": 1}),
        ("text/plain; charset=latin-1", b"caf\xe9", "café"),
        ("image/jpeg", b"\xff\xd8", b"\xff\xd8"),
    ]:
        assert (post(body, {**BEARER, "Content-Type": kind}), board["x"]) == (200, value)
    assert (post(b"", {}, f"/?token={SECRET}&door=open"), board["x"]) == (200, {"door": "open"})


def test_what_is_not_written_is_not_acknowledged(listen):
    running, post = listen("history = 2", read_by_rule="x")
    assert post(b"x" * ((1 << 20) + 2)) == 413
    assert post(b"[" * 900 + b"]" * 900) == 400
    assert [post(body) for body in (b"a", b"b", b"c")] == [200, 200, 503]
    assert running.consume() == ["a", "b"]
    assert (post(b"c"), running.consume(), running.count("drops")) == (200, ["c"], 3)


def test_a_cron_job_can_report_by_get_but_only_with_the_secret(listen):
    running, post = listen()
    assert post(None, {}, "/", "GET") == 401
    assert post(None, {"Sec-Purpose": "prefetch"}, f"/{SECRET}", "GET") == 405
    assert post(None, {}, f"/?token={SECRET}&rows=7", "GET") == 200
    assert running.values() == [{"rows": "7"}]
