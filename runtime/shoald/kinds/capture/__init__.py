"""The kinds of capture: one file for each, named for its `kind`. The other files serve them."""

from shoald.kinds.capture._base import KEY_PART, Capture, CapturedKeys, Sample
from shoald.kinds.capture._feed import Feed, Stopped
from shoald.kinds.capture._lines import LineCapture
from shoald.kinds.capture._unpacking import PACKED_SUFFIXES

__all__ = [
    "KEY_PART",
    "PACKED_SUFFIXES",
    "Capture",
    "CapturedKeys",
    "Feed",
    "LineCapture",
    "Sample",
    "Stopped",
]
