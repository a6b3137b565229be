"""`video`: frames from a camera, a stream or a file, decoded straight into the board's memory."""

import logging
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar

from msgspec import Meta

from shoal.errors import BoardFull, ShoalError
from shoald.fields import ConfigError
from shoald.kinds.capture._base import Capture, History, Sample
from shoald.kinds.capture._feed import Feed
from shoald.needs import Needs

if TYPE_CHECKING:
    import cv2

log = logging.getLogger(__name__)

_STREAM_TIMEOUT_MS = 10_000
_FIRST_PAUSE_SECONDS = 0.25
_SILENT = 0  # a level of OpenCV's log
_USUAL_FPS = 25.0  # for a file that does not say


class _NotInPlace(Exception):
    """OpenCV did not decode into the loaned memory. Raising this discards the loan."""


class VideoCapture(Capture, frozen=True, kw_only=True, tag="video"):
    """Frames from a camera, a stream or a file. It needs the extra `video`.

    Frames are decoded straight into the board's memory. A camera or a stream that fails is opened
    again for ever. A file stands in for a camera: it plays at its own pace from each start of the
    capture.
    """

    history: History = 1
    source: str | Annotated[int, Meta(ge=0)]
    """A camera's number or device, a stream's URL, or a file."""
    fps: Annotated[float, Meta(gt=0)] | None = None
    """The most frames a second. Default: every frame."""
    loop: bool = False
    """Play a file for ever."""

    key_meanings: ClassVar = {
        "NAME": "Each frame, as a `uint8` array of height × width × BGR.",
        "shoal.capture.NAME.connected": "Whether frames are coming from a camera or a stream.",
    }

    def check(self) -> None:
        if self.loop and re.search(r"://|^\d+$|^/dev/v", str(self.source)):
            raise ConfigError("loop", "is for a file, not a camera or a stream")

    def needs(self, directory: Path) -> Needs:
        source = str(self.source)
        is_camera = source.isdecimal() or source.startswith("/dev/")
        return Needs(
            extras={"video": "cv2"},
            visible=[Path(source)] * source.startswith("/"),
            # The whole class, since a camera may come back under a new number.
            devices=["char-video4linux"] * is_camera,
            groups=["video"] * is_camera,
        )

    def warnings(self, directory: Path, zone: tzinfo) -> Iterator[str]:
        source = str(self.source)
        if not ("://" in source or source.isdecimal() or os.path.exists(directory / source)):
            yield f"{source} does not exist"

    def run(self, feed: Feed) -> None:
        import cv2

        # OpenCV would print passwords. The function moved in 4.13.
        getattr(cv2.utils, "logging", cv2).setLogLevel(_SILENT)
        source = str(self.source)
        path = feed.context.directory / source
        if "://" in source:
            _follow(feed, self, source)
        elif source.isdecimal():
            _follow(feed, self, int(source))
        elif path.is_relative_to("/dev") and not path.is_file():
            _follow(feed, self, str(path))
        else:
            path.open("rb").close()  # OpenCV does not say why it fails
            while True:
                if not _play(feed, self, cv2.VideoCapture(str(path)), live=False):
                    raise ShoalError(f"{path} holds no video that OpenCV can decode")
                if not self.loop:
                    break
            log.info("%s has been played to its end", path)

    def replay(
        self, name: str, path: Path, zone: tzinfo, on_bad: Callable[[str], None]
    ) -> Iterator[Sample]:
        raise ShoalError(f"{path}: a backtest reads no video; `shoal record` the detector's keys")


def _follow(feed: Feed, spec: VideoCapture, source: str | int) -> None:
    """Read a camera or a stream for ever, opening it again whenever it fails."""
    import cv2

    timeouts = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, _STREAM_TIMEOUT_MS]
    timeouts += [cv2.CAP_PROP_READ_TIMEOUT_MSEC, _STREAM_TIMEOUT_MS]
    feed.context.ready()
    while True:
        if isinstance(source, str) and "://" in source:
            video = cv2.VideoCapture(source, cv2.CAP_FFMPEG, timeouts)
        else:
            video = cv2.VideoCapture(source, cv2.CAP_V4L2)
        _play(feed, spec, video, live=True)
        feed.wait_to_reconnect(f"no frames from {_shown(spec)}", _FIRST_PAUSE_SECONDS)


def _shown(spec: VideoCapture) -> str:
    """The source, without a password or a query."""
    return re.sub(r"(?<=://).*@|\?.*", "", str(spec.source))


def _play(feed: Feed, spec: VideoCapture, video: "cv2.VideoCapture", *, live: bool) -> int:
    """Publish frames until there are no more, and return how many there were.

    Every frame is grabbed, even those that `fps` leaves out: otherwise a camera's buffer fills, and
    what is published grows old.
    """
    import cv2

    native = video.get(cv2.CAP_PROP_FPS)
    interval = 1 / (native if 0 < native < math.inf else _USUAL_FPS)
    period = 1 / spec.fps if spec.fps else 0.0
    shape: tuple[int, ...] | None = None
    started, due, frames = time.monotonic(), 0.0, 0
    try:
        feed.tick()
        while video.grab():
            at = time.monotonic() - started if live else frames * interval
            frames += 1
            feed.sleep_until(started + at)
            if at >= due - 1e-6:
                due = max(due + period, at + period / 2) if period else 0.0
                shape = _publish(feed, video, shape)
                feed.connected(True, f"reading frames from {_shown(spec)}")
                feed.context.ready()
        if not live:
            feed.sleep_until(started + frames * interval)
    finally:
        video.release()
    return frames


def _publish(
    feed: Feed, video: "cv2.VideoCapture", shape: tuple[int, ...] | None
) -> tuple[int, ...] | None:
    """Write the grabbed frame and return its shape. Only the first of a shape costs a copy."""
    try:
        if shape is not None:
            with suppress(_NotInPlace):
                with feed.board.loan(feed.name, shape, "uint8") as loan:
                    decoded, frame = video.retrieve(loan)
                    if not decoded or frame is not loan:
                        raise _NotInPlace
                feed.wrote()
                return shape
        decoded, frame = video.retrieve()
    except BoardFull as error:
        feed.dropped(str(error))
        return shape
    if not decoded:
        feed.dropped("a frame could not be decoded")
        return shape
    feed.offer("a frame", {feed.name: frame})
    return tuple(frame.shape)
