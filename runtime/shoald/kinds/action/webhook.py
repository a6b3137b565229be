"""`webhook`: send an HTTP request. Every delivery of a task has the same idempotency key."""

import base64
import json
import re
import time
import urllib.request
from contextlib import suppress
from datetime import datetime
from http.client import HTTPException, HTTPResponse
from typing import Any, Literal
from urllib.error import HTTPError
from urllib.parse import quote, unquote, unquote_to_bytes, urlencode, urlsplit

from msgspec import field

from shoal.errors import ShoalError
from shoal.tasks import Permanent, Retry
from shoald.fields import ConfigError, is_web_url
from shoald.kinds.action._base import (
    AN_HOUR_OF_ATTEMPTS,
    KEPT_OUTPUT,
    Action,
    ActionInput,
    Attempts,
    Invocation,
    refuse_json_text,
    templates_in,
)

_PATIENCE_SECONDS = 3600.0  # for this long after a decision, Retry-After uses up no attempt
_QUOTED_CHARACTERS = 300
_FORM = "application/x-www-form-urlencoded"
_TOKEN = re.compile(r"(?=[\w-]*\d)[\w-]{16,}")
_SECRET_WORD = re.compile(r"[\w.~+-]{6,}")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Following one would turn the post into a GET, and carry its headers to another host."""

    def redirect_request(self, *_: object) -> None:
        return None


class WebhookAction(Action, frozen=True, kw_only=True, tag="webhook"):
    """Posts the record as JSON, or sends a request of your own.

    The header `Idempotency-Key` is the task's id, so it is the same at every delivery. The answer
    decides what happens next:

    - With 2xx, the task is done.
    - With 429 or 503 and a `Retry-After` in seconds, it is tried again then. That uses no attempt,
      for up to an hour after the decision.
    - With another 5xx, with 408, 425 or 429, or with no answer, the attempt fails.
    - With a redirect or another 4xx, the task fails at once.

    Errors name the host, never the path. They quote the start of the answer, without any word of
    the URL or the headers that may be a secret.
    """

    attempts: Attempts = AN_HOUR_OF_ATTEMPTS
    url: str
    """An `http` or `https` URL, whose path and query are a template.

    Values are percent-encoded, and the host cannot be a template. A user and password in the URL
    are sent as basic authentication.
    """
    method: Literal["POST", "PUT", "PATCH", "DELETE", "GET"] = "POST"
    """The request's method."""
    headers: dict[str, str] = field(default_factory=dict)
    """Headers to add to the request."""
    body: Any = None
    """A table to send as JSON, or a string as text; its strings are templates. Default: the record.

    In a table, a string that is a lone `{expression}` keeps its type. A `Content-Type` header of
    JSON, or of `application/x-www-form-urlencoded`, has the body encoded that way. JSON that is
    written as text with templates in it is refused, since a quote in a value would break it.
    """

    def check(self) -> None:
        refuse_json_text("body", self.body)
        if not re.match(r"[^{}]*?//[^{}/?#]*($|[/?#])", self.url) and "{" in self.url:
            raise ConfigError("url", "a template may fill the path and the query, but not the host")
        if not is_web_url(self._sample_url) or not re.fullmatch(r"[!-~]+", self._sample_url):
            raise ConfigError("url", "is not an http:// or https:// URL, percent-encoded")
        for name, value in self.headers.items():
            if not re.fullmatch(r"[A-Za-z0-9_-]+", name) or not re.fullmatch(r"[ -~]*", value):
                raise ConfigError(f"headers.{name}", "a header is one line of ASCII")
        if self.body is not None and self.method == "GET":
            raise ConfigError("body", "a GET has none: put the values in the URL's query")

    def templates(self) -> dict[str, str]:
        return {"url": self.url, **dict(templates_in("body", self.body))}

    def describe(self, given: ActionInput) -> str:
        """A long word in the URL's fixed text is left out, since it may be the credential."""
        url = re.sub(r"//[^/?#]*@", "//", given.fill(self.url, escape=_percent_encoded), count=1)
        fixed = urlsplit(self._sample_url)
        for token in _TOKEN.findall(f"{fixed.path} {fixed.query}"):
            url = url.replace(token, "…")
        body = "" if self.method == "GET" else f": {self._content(given)[1].decode().strip()}"
        return f"{self.method} {url}{body}"

    def perform(self, run: Invocation) -> dict[str, int]:
        request = self._request(run)
        try:
            # Short of the action's timeout, so that the error can say who did not answer.
            opener, patience = urllib.request.build_opener(_NoRedirects), 0.9 * self.timeout
            with opener.open(request, timeout=patience) as reply:
                if self.result or run.is_evidence:
                    run.output = self._text_of(reply, run)
                if run.is_evidence:
                    return {"status": reply.status, "output": run.output}
                return {"status": reply.status}
        except HTTPError as reply:
            with reply:
                run.output = self._text_of(reply, run)
            raise _refusal(run.context.hide(request.host), reply, run) from None
        except (OSError, HTTPException) as error:
            # Only the host is named: the path of a webhook is often its secret.
            verb = "post to" if self.method == "POST" else "reach"
            why = f"cannot {verb} {request.host}: {getattr(error, 'reason', error)}"
            raise ShoalError(run.context.hide(why)) from None

    @property
    def _sample_url(self) -> str:
        return self.compile_templates()[self.url].render({}, lambda _: "x")

    def _request(self, run: Invocation) -> urllib.request.Request:
        url = urlsplit(run.fill(self.url, escape=_percent_encoded))
        if _steps_up(url.path) and _steps_up(url.path) > _steps_up(urlsplit(self._sample_url).path):
            raise Permanent('a value of "." or ".." would lead the URL to another path')
        credentials, _, host = url.netloc.rpartition("@")
        headers = {"Idempotency-Key": quote(run.task.id, safe=":/@"), "User-Agent": "shoal"}
        if credentials:
            headers["Authorization"] = (
                "Basic " + base64.b64encode(unquote_to_bytes(credentials)).decode()
            )
        body = None
        if self.method != "GET":
            headers["Content-Type"], body = self._content(run)
        address = url._replace(netloc=host).geturl()
        return urllib.request.Request(address, body, headers | self.headers, method=self.method)

    def _content(self, run: ActionInput) -> tuple[str, bytes]:
        """The body and its type. Values are filled first and encoded afterwards."""
        named = next(
            (v.lower() for k, v in self.headers.items() if k.lower() == "content-type"), ""
        )
        if self.body is None:
            return "application/json", run.json_line()
        if isinstance(self.body, str) and "json" not in named:
            escape = _percent_encoded if _FORM in named else None
            text = run.fill(self.body, strict=False, escape=escape)
            return "text/plain; charset=utf-8", text.encode(errors="replace")
        data = run.fill_data(self.body)
        if _FORM in named and isinstance(data, dict):
            texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in data.items()}
            return _FORM, urlencode(texts, errors="replace").encode()
        return "application/json", json.dumps(data).encode()

    def _text_of(self, reply: HTTPResponse | HTTPError, run: Invocation) -> str:
        """The start of an answer. It may echo the request, any word of which may be a secret."""
        text = ""
        with suppress(OSError, HTTPException):
            text = run.context.hide(reply.read(KEPT_OUTPUT).decode(errors="replace"))
        url = urlsplit(self._sample_url)
        credentials = url.netloc.rpartition("@")[0]
        basic = base64.b64encode(unquote_to_bytes(credentials)).decode()
        values = [value.partition("=")[2] or value for value in url.query.split("&")]
        values += [
            v for k, v in self.headers.items() if k.lower() not in ("content-type", "accept")
        ]
        sent = " ".join([url.path, basic, *values])
        secrets = {*_SECRET_WORD.findall(f"{sent} {unquote(sent)}"), url.password or ""}
        for secret in sorted({*secrets, unquote(url.password or "")} - {""}, key=len, reverse=True):
            text = text.replace(secret, "…")
        return text.strip()


def _percent_encoded(text: str) -> str:
    return quote(text, safe="", errors="replace")


def _steps_up(path: str) -> int:
    return sum(segment in (".", "..") for segment in path.split("/"))


def _refusal(host: str, reply: HTTPError, run: Invocation) -> Exception:
    why = f"{host} answered {reply.code} {reply.reason}"
    if reply.code < 400:
        return Permanent(f"{why}; redirects are not followed")
    if reply.code in (429, 503):
        with suppress(ValueError, TypeError, KeyError):
            pause = max(1, int(reply.headers["Retry-After"]))
            age = time.time() - datetime.fromisoformat(run.record["time"]).timestamp()
            if age + pause < _PATIENCE_SECONDS:
                return Retry(after=pause)
    if run.output:
        why += f": {' '.join(run.output.split())[:_QUOTED_CHARACTERS]}"
    return ShoalError(why) if reply.code >= 500 or reply.code in (408, 425, 429) else Permanent(why)
