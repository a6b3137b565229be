"""`notify`: send the message through Apprise, with attached frames as images."""

import hashlib
import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import unquote

from msgspec import Meta

from shoal.errors import BoardFull, ShoalError
from shoal.extras import needs_extra
from shoal.tasks import Permanent
from shoald.fields import ConfigError
from shoald.kinds.action._base import AN_HOUR_OF_ATTEMPTS, Action, Attempts, Invocation
from shoald.needs import Needs
from shoald.process import linux

if TYPE_CHECKING:
    from apprise import Apprise

_SIGNATURES = {b"\xff\xd8\xff": "jpeg", b"\x89PNG": "png"}
_REMEMBERED_SECONDS = 3600.0
_UNKNOWN_URL = "is no URL that Apprise knows"
_WORD = re.compile(r"[\w-]{5,}")

_url_words: set[str] = set()


class NotifyAction(Action, frozen=True, kw_only=True, tag="notify"):
    """Sends the message, with any attached frames, through Apprise. It needs the extra `notify`.

    The message is sent as plain text. Of the keys in the rule's `attach`, `uint8` frames (grey or
    BGR) go as JPEG images, which needs the extra `video`. JPEG or PNG bytes go as they are. A later
    attempt skips the URLs that the notice is known to have reached.
    """

    attempts: Attempts = AN_HOUR_OF_ATTEMPTS
    disturbs: bool = True
    urls: Annotated[tuple[str, ...], Meta(min_length=1)]
    """The Apprise URLs to send it to."""
    title: str = "{rule}"
    """A template for the title."""

    def check(self) -> None:
        if not all("://" in url for url in self.urls):
            raise ConfigError("urls", 'each is a URL, such as "ntfy://topic"')

    def templates(self) -> dict[str, str]:
        return {"title": self.title}

    def needs(self, directory: Path) -> Needs:
        return Needs(extras={"notify": "apprise"})

    def warnings(self, directory: Path, zone: tzinfo) -> Iterator[str]:
        for index, url in enumerate(self.urls):
            if _open_service(url) is None:
                yield f"urls[{index}] {_UNKNOWN_URL}"

    def perform(self, run: Invocation) -> dict[str, int]:
        """A retry goes only to the URLs that the notice has not yet reached."""
        with _image_files(run.record.get("attached") or {}) as images:
            self._send(run, images)
        return {"sent": len(self.urls), "images": len(images)}

    def _send(self, run: Invocation, images: list[str]) -> None:
        record = run.record
        title = " ".join(run.fill(self.title, strict=False).split())
        failures = []
        for index, url in enumerate(self.urls):
            digest = hashlib.sha256(f"{run.task.id}\0{url}".encode()).hexdigest()[:32]
            sent = f"shoal.notified.{digest}"
            has_it = run.task.attempt > 1 and run.context.board.has_key(sent)
            service = _open_service(url)
            if has_it or (
                service is not None
                and service.notify(
                    run.message,
                    title,
                    notify_type="success" if record.get("outcome") == "resolved" else "warning",
                    body_format="text",  # so that a service which renders HTML escapes it
                    attach=images or None,
                )
            ):
                with suppress(BoardFull, TimeoutError):  # raising would send it again
                    run.context.board.set(sent, True, ttl=_REMEMBERED_SECONDS)
            else:
                why = _UNKNOWN_URL if service is None else "did not take the notice"
                failures.append(f"urls[{index}] ({url.partition(':')[0]}) {why}")
        if failures:
            is_hopeless = all(failure.endswith(_UNKNOWN_URL) for failure in failures)
            raise (Permanent if is_hopeless else ShoalError)("; ".join(failures))


def _open_service(url: str) -> "Apprise | None":
    with needs_extra("notify"):
        from apprise import Apprise

    _url_words.update(_WORD.findall(unquote(url).partition("://")[2]))
    logging.getLogger("apprise").setLevel(logging.WARNING)  # why it failed, but not each step
    logging.getLogger("apprise").addFilter(_without_url_words)
    service = Apprise()
    return service if service.add(url) else None


def _without_url_words(record: logging.LogRecord) -> bool:
    """Apprise quotes parts of a URL, and any of them, such as a topic, may be the credential."""
    hidden = _WORD.sub(lambda word: "…" if word[0] in _url_words else word[0], record.getMessage())
    record.msg, record.args = hidden, None
    return True


@contextmanager
def _image_files(attached: dict[str, Any]) -> Iterator[list[str]]:
    """Many services open an attachment by its path. These are in memory: the disk may be full."""
    attachments = []
    with ExitStack() as files:
        for key, value in attached.items():
            data = value if isinstance(value, bytes) else _as_jpeg(value)
            for signature, kind in _SIGNATURES.items():
                if data.startswith(signature):
                    file = files.enter_context(linux.memory_file("image"))
                    file.write(data)
                    file.flush()
                    name = re.sub(r"[^\w.-]", "_", key, flags=re.ASCII) + f".{kind}"
                    path = f"/proc/self/fd/{file.fileno()}"
                    attachments.append(f"file://{path}?name={name}&mime=image/{kind}")
        yield attachments


def _as_jpeg(value: Any) -> bytes:
    """A grey, BGR or BGRA frame as a JPEG. Anything else gives no bytes."""
    if getattr(value, "dtype", None) != "uint8" or value.ndim < 2 or not value.size:
        return b""
    if value.shape[2:] not in ((), (1,), (3,), (4,)):
        return b""
    try:
        with needs_extra("video"):
            import cv2
    except ShoalError as error:
        logging.getLogger(__name__).warning("the notice goes without its frame: %s", error)
        return b""
    return cv2.imencode(".jpg", value)[1].tobytes()
