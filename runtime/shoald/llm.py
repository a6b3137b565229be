"""A client of OpenAI-compatible chat servers, for answers in JSON."""

import asyncio
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

import aiohttp
import msgspec

from shoal.decide import prompt
from shoal.decide.arguments import BOUNDS
from shoal.errors import ShoalError
from shoal.units import format_duration
from shoald.config.rules import Llm
from shoald.process.proxy import proxy_for

MAX_REPLY_BYTES = 1 << 20
MAX_RETRIES = 3
_MAX_LIST_BYTES = 8 << 20
_NEVER_FALSE = "model", "response_format", "max_tokens"  # so false, in `extra`, removes the key
# Azure refuses a strict schema with any of these, and Anthropic's API one with most of them.
_BOUNDS = *BOUNDS, "pattern", "multipleOf", "format", "uniqueItems"

FailureKind = Literal["error", "timeout", "invalid", "refused", "filtered"]


class LlmError(ShoalError):
    def __init__(self, kind: FailureKind, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class HttpReply(NamedTuple):
    status: int
    body: bytes
    retry_after: float | None


class _Part(msgspec.Struct):
    type: str = "text"
    text: str = ""


class _Message(msgspec.Struct):
    content: str | list[_Part] | None = None
    refusal: str | None = None


class _Choice(msgspec.Struct):
    message: _Message = msgspec.field(default_factory=_Message)
    finish_reason: str | None = None
    error: Any = None
    content_filter_results: Any = None


class _Completion(msgspec.Struct):
    choices: list[_Choice] | None = None
    error: Any = None  # OpenRouter sends one with status 200 if the model had already begun


def ask(llm: Llm, system: str, user: str, schema: dict[str, Any]) -> str:
    """The text of the reply, which the caller validates: not every server enforces a schema.

    No limit of tokens is sent, since servers do not agree on its name. The timeout is the limit.
    """
    sent = schema if llm.schema_bounds else without_bounds(schema)
    request = {
        "model": llm.model,
        "messages": [{"role": "system", "content": system}, {"role": "user", "content": user}],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "answer", "strict": True, "schema": sent},
        },
        **llm.extra,
    }
    for name in _NEVER_FALSE:
        if request.get(name) is False:
            del request[name]
    reply = _call(llm, "chat/completions", msgspec.json.encode(request), llm.timeout)
    if reply.status != 200:
        raise _status_error(reply, _key(llm))
    return _content(reply.body, _key(llm))


def ask_verdict(
    llm: Llm, text: str, actions: list[str], parameters: prompt.Parameters | None = None
) -> tuple[str, prompt.Answer | str]:
    """Put a rule's question. Returns "ok" and the answer, or a kind of failure and its reason."""
    try:
        reply = ask(llm, prompt.instructions(parameters), text, prompt.schema(actions, parameters))
        return "ok", prompt.parse_answer(reply, actions, parameters)
    except LlmError as error:
        return error.kind, str(error)
    except ValueError as error:
        return "invalid", str(error)


def list_models(llm: Llm, timeout: float) -> HttpReply:
    return _call(llm, "models", None, timeout)


def is_azure(llm: Llm) -> bool:
    """Whether the URL is of Azure's dated API, which has its own header for the key."""
    return "api-version=" in urlsplit(llm.url).query


def without_bounds(schema: dict[str, Any]) -> dict[str, Any]:
    """The bounds move to each description, where a model can still read them."""
    plain = {name: value for name, value in schema.items() if name not in _BOUNDS}
    if bounds := [f"{name} {schema[name]}" for name in _BOUNDS if name in schema]:
        plain["description"] = ", ".join(filter(None, [schema.get("description"), *bounds]))
    if "anyOf" in schema:
        plain["anyOf"] = [without_bounds(each) for each in schema["anyOf"]]
    if isinstance(schema.get("items"), dict):
        plain["items"] = without_bounds(schema["items"])
    if "properties" in schema:
        plain["properties"] = {n: without_bounds(each) for n, each in schema["properties"].items()}
    return plain


def _key(llm: Llm) -> str:
    if llm.api_key_env is None:
        return ""
    if not (key := os.environ.get(llm.api_key_env, "").strip()):
        raise LlmError("error", f"the variable {llm.api_key_env}, of api_key_env, is not set")
    return key


def _call(llm: Llm, path: str, request: bytes | None, timeout: float) -> HttpReply:
    base, mark, query = llm.url.partition("?")
    url = f"{base.rstrip('/')}/{path}{mark}{query}"
    headers = {"Content-Type": "application/json"}
    if key := _key(llm):
        headers["Authorization"] = f"Bearer {key}"
        if is_azure(llm):
            headers["api-key"] = key
    route = ""
    try:
        if proxy := proxy_for(url):
            route = f" through the proxy {urlsplit(proxy).netloc.rpartition('@')[2]}"
        return asyncio.run(_exchange(url, headers, request, proxy, timeout))
    except TimeoutError:
        why = f"the model did not answer within {format_duration(timeout)}{route}"
        raise LlmError("timeout", why) from None
    except aiohttp.ClientResponseError as error:  # whose text has a URL, and so perhaps a secret
        why = f"{error.status} {prompt.excerpt(error.message)}"
    except aiohttp.InvalidURL:
        why = "the URL is not valid"
    except (aiohttp.ClientError, OSError, ValueError) as error:
        why = str(error)[:200] or type(error).__name__
        if isinstance(cause := error.__cause__, ConnectionError) and cause.errno:
            why = os.strerror(cause.errno)
    raise LlmError("error", f"the model's server cannot be reached{route}: {why}")


async def _exchange(
    url: str, headers: dict[str, str], request: bytes | None, proxy: str | None, timeout: float
) -> HttpReply:
    """Send the request, and again when a busy server says to, if there is time for that."""
    method, most = ("POST", MAX_REPLY_BYTES) if request else ("GET", _MAX_LIST_BYTES)
    deadline = time.monotonic() + timeout
    async with (
        asyncio.timeout(timeout),
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session,
    ):
        for retries_left in range(MAX_RETRIES, -1, -1):
            async with session.request(
                method, url, data=request, headers=headers, proxy=proxy, allow_redirects=False
            ) as response:
                body = await _read(response, most)
            wait = _retry_after(response.headers) if response.status in (429, 503) else None
            if wait is None or not retries_left or time.monotonic() + wait >= deadline:
                break
            await asyncio.sleep(wait)
    return HttpReply(response.status, body, wait)


async def _read(response: aiohttp.ClientResponse, most: int) -> bytes:
    body = bytearray()
    async for block in response.content.iter_any():
        body += block
        if len(body) > most:
            raise LlmError("invalid", f"the model's reply is over {most >> 20} MiB")
    return bytes(body)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in ("retry-after-ms", 0.001), ("Retry-After", 1.0):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit) < 1e9:
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers["Retry-After"]).timestamp() - time.time())
    return None


def _status_error(reply: HttpReply, key: str) -> LlmError:
    error: Any = None
    with suppress(msgspec.MsgspecError, RecursionError, UnicodeError):
        error = msgspec.json.decode(reply.body, type=_Completion).error
    what = f"the model's server answered {reply.status}"
    if reply.retry_after is not None:
        what += f" (try again in {format_duration(reply.retry_after)})"
    text = reply.body.decode(errors="replace")
    title = re.search(r"(?i)<title>([^<]*)", text)  # of a proxy's page, whose markup says no more
    return _server_error(what, error or (title[1] if title else text), key)


def _server_error(what: str, error: Any, key: str) -> LlmError:
    """`error` is the `error` of a reply, or else its text."""
    said = _excerpt(error.get("message", error) if isinstance(error, dict) else error, key)
    match error:
        case {"innererror": {"content_filter_result": results}}:  # Azure
            return _filtered("question", _flagged(results), said)
        case {"metadata": {"reasons": list(reasons)}}:  # OpenRouter
            return _filtered("question", reasons, said)
        case {"code": "content_filter" | "content_policy_violation"}:
            return _filtered("question", [], said)
    return LlmError("error", f"{what} {said}".strip())


def _flagged(results: Any) -> list[str]:
    by_name = results.items() if isinstance(results, dict) else ()
    return [name for name, each in by_name if isinstance(each, dict) and each.get("filtered")]


def _filtered(what: str, reasons: list[Any], said: str) -> LlmError:
    why = f" ({prompt.excerpt(', '.join(map(str, reasons)))})" if reasons else ""
    message = f"the server's content filter stopped the {what}{why}"
    return LlmError("filtered", f"{message}: {said}" if said else message)


def _excerpt(said: object, key: str) -> str:
    return prompt.excerpt(str(said).replace(key, "***") if key else str(said))


def _content(body: bytes, key: str) -> str:
    try:
        completion = msgspec.json.decode(body, type=_Completion)
    except (msgspec.MsgspecError, RecursionError, UnicodeError):
        completion = _Completion()
    choice = completion.choices[0] if completion.choices else _Choice()
    if error := completion.error or choice.error:
        raise _server_error("the model's server reported an error:", error, key)
    if completion.choices is None:
        said = _excerpt(body.decode(errors="replace"), key)
        raise LlmError("invalid", f"the server's reply is not a chat completion: {said!r}")
    text = choice.message.content or ""
    if isinstance(text, list):
        text = "".join(part.text for part in text if part.type == "text")
    said = _excerpt(choice.message.refusal or text, key)
    if choice.message.refusal or choice.finish_reason == "refusal":
        raise LlmError("refused", "the model refused to answer" + f": {said}" * bool(said))
    if choice.finish_reason == "content_filter":
        raise _filtered("reply", _flagged(choice.content_filter_results), said)
    if choice.finish_reason == "length":
        why = "the model's reply was cut short: it ran out of tokens"
        raise LlmError("invalid", why + (f" at {said!r}" if said else " before it began to answer"))
    if not said:
        raise LlmError("invalid", "the model's reply is empty")
    return text
