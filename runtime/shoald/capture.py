"""The capture process. There is one for each `[capture.NAME]`, and its kind does the work."""

from contextlib import nullcontext, suppress
from functools import cache

from shoal import time_limit
from shoald.kinds.capture import Feed, Stopped
from shoald.pipeline.settings import CaptureSettings
from shoald.process.context import Context


def run(context: Context, settings: CaptureSettings) -> None:
    capture, is_followed = settings.capture, cache(settings.followed.includes)
    capture.needs(context.directory).import_extras()
    for pattern in settings.keys.patterns:
        context.board.declare(pattern, history=capture.history)
    feed = Feed(
        context, settings.name, capture.history, settings.zone, is_followed, settings.is_status_read
    )
    # Only where there may be patterns: the limit's signals must not reach a user's own code.
    limit = time_limit.enforced() if capture.runs_patterns else nullcontext()
    with suppress(Stopped), limit:
        capture.run(feed)
        feed.idle()
