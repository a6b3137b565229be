"""The routes about keys, and the images and arrays in them."""

from itertools import count
from typing import Annotated, Any

from msgspec import Meta

from shoal.board import MAX_KEY_BYTES, Board, to_json
from shoal.errors import Conflict
from shoald.observer._key_listing import OWN, KeyListing, is_array, is_image
from shoald.observer._routes import (
    Fields,
    Forbidden,
    Limit,
    Natural,
    NotFound,
    Reply,
    Route,
    Seconds,
    Text,
)
from shoald.process.keys import SWARM_METRICS

SEED_SAMPLES = 30  # how often the first keys are given trends, so that a new page has some


class KeysQuery(Fields):
    match: Annotated[str, Meta(min_length=1, max_length=MAX_KEY_BYTES)] = "*"
    search: Text | None = None
    own: bool = False
    offset: Natural = 0
    limit: Limit = 100


class Value(Fields):
    value: Any
    ttl: Seconds | None = None
    if_version: Natural | None = None


class FramesQuery(Fields):
    limit: Limit = 12


class FrameQuery(Fields):
    side: Annotated[int, Meta(ge=16, le=4096)] = 640


class ArrayQuery(Fields):
    row: Natural = 0
    column: Natural = 0


class SwarmQuery(Fields):
    zoom: Annotated[float, Meta(ge=1, le=1000)] = 1.0


class KeyRoutes:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._listing = KeyListing(board)
        self._samples = count()

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/api/keys", self.keys, KeysQuery),
            Route("GET", "/api/keys/{key:.+}", self.read),
            Route("PUT", "/api/keys/{key:.+}", self.write, Value),
            Route("GET", "/api/arrays/{key:.+}", self.array, ArrayQuery),
            Route("GET", "/api/frames", self.frames, FramesQuery),
            Route("GET", "/api/frames/{key:.+}", self.frame, FrameQuery, content_type="image/png"),
            Route("GET", "/api/swarm", self.swarm, SwarmQuery),
        ]

    def sample(self) -> None:
        if next(self._samples) % SEED_SAMPLES == 1:
            self.keys(KeysQuery())
        self._listing.sample()

    def keys(self, query: KeysQuery) -> object:
        """The `total` that fit, and a page of `keys` with version, time, preview and trend.

        `match` is a glob. `search` is a glob or a piece of the name, in either case.
        """
        return self._listing.page(query.match, query.search, query.own, query.offset, query.limit)

    def read(self, key: str) -> object:
        """A key's `value`, `version` and `time`. Large arrays are summarised."""
        entry = self._board.read(key)
        if entry is None:
            raise NotFound(f'there is no key "{key}"')
        return {**entry._asdict(), "value": to_json(entry.value)}

    def write(self, key: str, given: Value) -> object:
        """Write a key, and get its `version`. An `if_version` of 0 means "if it is absent"."""
        if key.startswith(OWN):
            raise Forbidden(f"keys under {OWN}* are Shoal's own")
        if given.if_version is None:
            version = self._board.set(key, given.value, ttl=given.ttl)
        else:
            version = self._board.set_if_version(key, given.value, given.if_version, ttl=given.ttl)
        if not version:
            raise Conflict(f'"{key}" is no longer at version {given.if_version}')
        return {"key": key, "version": version}

    def array(self, key: str, query: ArrayQuery) -> object:
        """A window of an array's numbers, whose last axis is the columns."""
        from shoald.observer import _images

        array = self._board.get(key)
        if not is_array(array):
            raise NotFound(f'"{key}" holds no array')
        return _images.array_window(array, query.row, query.column) | {"image": is_image(array)}

    def frames(self, query: FramesQuery) -> object:
        """The `frames`: keys that hold images. `total` counts those past the limit too."""
        frames, total = self._listing.images(query.limit)
        return {"frames": frames, "total": total}

    def frame(self, key: str, query: FrameQuery) -> Reply:
        """An image, thinned to at most `side` pixels a side."""
        from shoald.observer import _images

        image = self._board.get(key)
        if not is_image(image):
            raise NotFound(f'"{key}" holds no image')
        return Reply(_images.png(image, query.side), "image/png")

    def swarm(self, query: SwarmQuery) -> object:
        """The `frame`, and the `x`, `y` (out of 10,000) and `heading` of the agents in view."""
        from shoal.swarm import Swarm
        from shoald.observer import _images

        report = self._board.get(SWARM_METRICS)
        frame = Swarm.frame(self._board, key=report["key"]) if report else None
        if frame is None:
            raise NotFound("no swarm is running")
        return _images.swarm_view(frame, query.zoom)
