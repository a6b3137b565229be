"""A scan whose answer is reused for a time in proportion to what it cost."""

import math
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

Answer = TypeVar("Answer")

CHEAP_SECONDS = 0.004  # of CPU; a scan that costs less is simply repeated


class CachedScan(Generic[Answer]):
    """However often it is called, `scan` takes no more than `share` of a core."""

    def __init__(self, scan: Callable[[], Answer], share: float = 0.02) -> None:
        self._scan, self._share = scan, share
        self._lock = threading.Lock()
        self._stale_at = -math.inf
        self._is_forgotten = False
        self._answer: Answer

    def __call__(self) -> Answer:
        with self._lock:
            if self._is_forgotten or time.monotonic() >= self._stale_at:
                self._is_forgotten, self._stale_at = False, -math.inf
                began = time.thread_time()
                self._answer = self._scan()
                if (cost := time.thread_time() - began) > CHEAP_SECONDS:
                    self._stale_at = time.monotonic() + cost / self._share
            return self._answer

    def forget(self) -> None:
        """The next call scans again, even if a scan is under way now."""
        self._is_forgotten = True
