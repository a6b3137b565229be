"""The ids of the latest events, for a source that may send one again.

They are the source's position: committed with each event, and on disk once the rules are past it.
"""

from collections.abc import Mapping
from hashlib import blake2b
from itertools import chain
from threading import RLock

from shoal.board import encode
from shoald.kinds.capture._backpressure import Pacer
from shoald.kinds.capture._bookmark import Bookmark
from shoald.kinds.capture._feed import Feed

_PAGE_IDS = 100  # ids are stored in pages, so that an event rewrites only the last page
_PAGES = 100  # the full ones that are kept


def _id_in(value: object, field: str) -> str:
    id = value.get(field) if isinstance(value, Mapping) else getattr(value, field, None)
    return "" if id is None else str(id)


def digest_of(value: object, field: str) -> str:
    """Of its id, or of the whole value if that is missing or empty."""
    data = _id_in(value, field).encode(errors="surrogatepass") or b"\xff" + encode(value)
    return blake2b(data, digest_size=8).hexdigest()


class SeenIds(Bookmark):
    """One thread may write events while another ticks the feed."""

    def __init__(self, feed: Feed, field: str) -> None:
        super().__init__(feed, f"unique {field}")
        self._field = field
        self._lock = RLock()
        self._pages: dict[str, list[str]] = self.resume() or {"0": []}
        self._seen = set(chain(*self._pages.values()))
        self.move(self._pages)

    def write_if_new(self, pacer: Pacer, value: object) -> bool:
        feed, field = self._feed, self._field
        if (digest := digest_of(value, field)) in self._seen:
            return False
        if not _id_in(value, field):
            why = f'a {type(value).__name__} has no "{field}", so only an exact copy is a repeat'
            feed.bad(why)
            feed.alert(why, lasting="no id")
        with self._lock:
            self._append(pacer, value, digest)
        return True

    def _append(self, pacer: Pacer, value: object, digest: str) -> None:
        event, last = {self._feed.name: value}, max(self._pages, key=int)
        if len(self._pages[last]) < _PAGE_IDS:
            page = [*self._pages[last], digest]
            self._feed.insist(pacer, event | {self.part_key: [last, page]})
            self._pages[last] = page
            self._seen.add(digest)
        else:
            pages = dict([*self._pages.items()][-_PAGES:]) | {str(int(last) + 1): [digest]}
            self._feed.insist(pacer, event | self.entries(pages))
            self._pages, self._seen = pages, set(chain(*pages.values()))

    def _save(self) -> bool:
        with self._lock:  # or a checkpoint might hold an id whose event it does not wait for
            return super()._save()
