"""What each server is documented to send or refuse, played by a mock on loopback."""

import json
import os
import time
from email.utils import formatdate

import pytest

from shoal.decide import prompt
from shoal.plans import PlanError
from shoal.plans.llm_planner import draft_plan
from shoald import llm as client
from shoald.config import parse
from shoald.config.rules import Llm
from shoald.doctor._requirements import check_llm
from shoald.process.proxy import proxy_for
from tests.decide.model import FakeModel, completion, verdict


def answer_text(score, **more):
    return json.dumps(
        json.loads(json.loads(verdict(score))["choices"][0]["message"]["content"]) | more
    )


NO, YES = answer_text(3), answer_text(99)


def ask(model, **settings):
    return client.ask_verdict(Llm(**{"url": model.url, "model": "m"} | settings), "{}", ["note"])


def body(**fields):
    return json.dumps(fields).encode()


@pytest.fixture(autouse=True)
def no_proxy_of_the_machine(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    "reply",
    [
        f"<think>\nPerhaps {YES}? No.\n</think>\n\n{NO}",
        f"The template opened this thought.</think>{NO}",
        f"[THINK]hm[/THINK]{NO}",
        f"```json\n{NO}\n```",
        f"```\n{NO}\n```\n",
        f"Here it is:\n```json\n{NO}\n```\nI hope that helps.",
        f"<think>```json\n{YES}\n```</think>\n```json\n{NO}\n```",
        f"<think>The log says </think>{YES} but</think>{NO}",
        answer_text(3, reason="it quotes </think> and ```"),
        "<think>hm</think>```json\n" + answer_text(3, reason="it quotes </think> and ```") + "```",
    ],
    ids=range(10),
)
def test_an_answer_after_thinking_or_in_a_fence_is_taken(reply):
    assert prompt.parse_answer(reply, ["note"]).score == 3


@pytest.mark.parametrize(
    "reply",
    [
        f"<think>{YES}",
        f"<think>```json\n{YES}\n```",
        f"<think>{YES}</think>",
        f"```json\n{YES}\n```\nbut no</think>I cannot say",
        f"```json\n{YES}\n```\nor\n```json\n{NO}\n```",
    ],
    ids=range(5),
)
def test_a_draft_or_one_of_two_answers_is_never_taken(reply):
    with pytest.raises(ValueError, match="not a valid answer"):
        prompt.parse_answer(reply, ["note"])


def test_content_in_parts_is_read_without_its_thinking():
    parts = [{"type": "thinking", "thinking": [{"text": YES}]}, {"type": "text", "text": NO}]
    with FakeModel(200, completion(parts)) as model:
        assert ask(model)[1].score == 3


FLAGS = {"hate": {"filtered": False}, "violence": {"filtered": True, "severity": "medium"}}
AZURE = {
    "code": "content_filter",
    "message": "Policy",
    "innererror": {"content_filter_result": FLAGS},
}
FILTERED = {"finish_reason": "content_filter", "content_filter_results": FLAGS}
MODERATED = {"code": 403, "message": "Flagged", "metadata": {"reasons": ["harassment"]}}
REFUSAL = {"message": {"content": None, "refusal": "I cannot help with that."}}


@pytest.mark.parametrize(
    ("status", "reply", "kind", "why"),
    [
        (200, completion("Looks\nfine to me"), "invalid", "'Looks fine to me'"),
        (200, completion("<think>hm</think>" + "x" * 999 + " end"), "invalid", "x end'"),
        (200, verdict(101), "invalid", "<= 100"),
        (200, b"<html>Sign in</html>", "invalid", "not a chat completion: '<html>Sign in"),
        (502, b"<html><title>Bad Gateway</title><body>", "error", "answered 502 Bad Gateway"),
        (200, completion(None, "length"), "invalid", "before it began to answer"),
        (200, body(choices=[REFUSAL]), "refused", "refused to answer: I cannot help with that."),
        (400, body(error=AZURE), "filtered", "filter stopped the question (violence): Policy"),
        (200, body(choices=[FILTERED]), "filtered", "filter stopped the reply (violence)"),
        (403, body(error=MODERATED), "filtered", "(harassment): Flagged"),
        (200, body(error={"code": 502, "message": "Provider down"}), "error", "Provider down"),
        (200, body(choices=[{"error": {"message": "Lost"}}]), "error", "an error: Lost"),
        (404, body(error="model 'm' not found"), "error", "404 model 'm' not found"),
    ],
    ids=range(13),
)
def test_each_way_of_not_answering_is_named_with_an_excerpt(status, reply, kind, why):
    with FakeModel(status, reply) as model:
        result, reason = ask(model)
    assert result == kind and why in reason and len(reason) < 400


REFUSED = ("minimum", "maximum", "maxLength", "pattern", "minItems", "maxItems", "max_tokens")


def test_no_request_has_a_keyword_that_a_hosted_server_refuses():
    steps = {"steps": [{"kind": "a", "name": "one"}, {"kind": "b", "name": "two"}]}
    replies = [NO, f"<think>so</think>{json.dumps(steps)}", '```json\n{"two": ["one"]}\n```']
    with FakeModel(first=[(200, completion(reply), {}) for reply in replies]) as model:
        ask(model)
        llm = Llm(url=model.url, model="m")
        plan = draft_plan("do it", {"a": "", "b": ""}, lambda *asked: client.ask(llm, *asked))
        ask(model, schema_bounds=True)
    assert plan.steps["two"].after == ("one",)
    *plain, bounded = (json.dumps(request) for _, _, request in model.requests)
    assert not [word for word in REFUSED for request in plain if f'"{word}":' in request]
    assert '"maximum": 100' in bounded


def test_a_plans_bounds_hold_though_the_server_is_not_sent_them():
    arguments = [{"name": f"a{n}", "value": n} for n in range(11)]
    reply = json.dumps({"steps": [{"kind": "a", "name": "one", "arguments": arguments}]})
    with pytest.raises(PlanError, match=r"length <= 10.*it replied"):
        draft_plan("do it", {"a": ""}, lambda *_: reply)


def test_false_in_extra_removes_a_key_of_ours_and_is_sent_for_any_other():
    with FakeModel(200, verdict(3)) as model:
        ask(model, extra={"response_format": False, "max_tokens": False, "think": False})
    assert model.requests[0][2].keys() == {"model", "messages", "think"}


@pytest.mark.parametrize(
    ("status", "headers", "least"),
    [
        (429, {"Retry-After": "0.1"}, 0.1),
        (429, {"retry-after-ms": "50", "Retry-After": "3600"}, 0.05),
        (503, {"Retry-After": formatdate(0, usegmt=True)}, 0),
    ],
)
def test_a_busy_server_is_asked_again_when_it_says(status, headers, least):
    with FakeModel(200, verdict(3), first=[(status, b"", headers)]) as model:
        began = time.monotonic()
        assert (ask(model)[0], len(model.requests)) == ("ok", 2)
        assert time.monotonic() - began >= least


@pytest.mark.parametrize(
    ("wait", "requests", "why"),
    [("0", 4, "429"), ("3600", 1, "429 (try again in 1h) Slow"), ("nan", 1, "429 Slow")],
)
def test_retries_are_bounded_in_number_and_by_the_timeout(wait, requests, why):
    with FakeModel(first=[(429, b"Slow", {"Retry-After": wait})] * 9) as model:
        assert why in ask(model)[1]
    assert len(model.requests) == requests


def test_a_call_goes_through_the_proxy_unless_it_is_to_loopback(monkeypatch):
    with FakeModel(200, verdict(3)) as proxy, FakeModel(200, verdict(4)) as local:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("//", "//me:pw@").removesuffix("/v1"))
        assert ask(proxy, url="http://model.invalid/v1")[1].score == 3
        assert ask(local)[1].score == 4
    ((path, headers, _),) = proxy.requests
    assert path == "http://model.invalid/v1/chat/completions"
    assert headers["Proxy-Authorization"] == "Basic bWU6cHc="


def test_a_proxy_that_refuses_a_tunnel_is_named_and_sees_no_key(monkeypatch):
    monkeypatch.setenv("KEY", "sesame")
    with FakeModel(407) as proxy:
        monkeypatch.setenv("https_proxy", proxy.url.replace("//", "//me:pw@").removesuffix("/v1"))
        _, why = ask(proxy, url="https://model.invalid/v1", api_key_env="KEY")
    assert "through the proxy 127.0.0.1" in why and "407" in why and "pw" not in why
    assert proxy.requests[0][0] == "model.invalid:443" and "sesame" not in str(proxy.requests)


@pytest.mark.parametrize(
    ("host", "listed", "is_direct"),
    [
        ("localhost:8080", "", True),
        ("127.0.0.2", "", True),
        ("[::1]:8080", "", True),
        ("llm.invalid", "", False),
        ("llm.invalid", "*", True),
        ("gpu.lab.invalid", "other.invalid, .LAB.invalid", True),
        ("slab.invalid", "lab.invalid", False),
        ("lab.invalid:81", "lab.invalid:81", True),
        ("lab.invalid:82", "lab.invalid:81", False),
        ("192.0.2.7", "192.0.2.0/24", True),
        ("198.51.100.7", "192.0.2.0/24", False),
    ],
)
def test_loopback_and_what_no_proxy_lists_go_direct(monkeypatch, host, listed, is_direct):
    monkeypatch.setenv("ALL_PROXY", "proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", listed)
    assert proxy_for(f"http://{host}/v1") == (None if is_direct else "http://proxy.invalid:3128")


def test_a_socks_proxy_is_an_error_and_not_ignored(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks5://proxy.invalid:1080")
    with pytest.raises(ValueError, match="socks5 proxy cannot be used"):
        proxy_for("https://llm.invalid/v1")


def test_doctor_keeps_a_query_after_the_path_and_azure_gets_its_header(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "sesame")
    with FakeModel(200, body(data=[{"id": "m"}]), first=[(404, b"", {})]) as model:
        text = f'name = "a"\n[llm]\nurl = "{model.url}?api-version=1"\nmodel = "m"\n'
        config = parse(text + 'api_key_env = "KEY"', tmp_path)
        assert [each.level for _ in range(2) for each in check_llm(config)] == ["warning", "ok"]
    path, headers, _ = model.requests[0]
    assert (path, headers["api-key"]) == ("/v1/models?api-version=1", "sesame")
