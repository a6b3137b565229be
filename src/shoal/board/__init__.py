"""The blackboard: versioned keys that processes share."""

from shoal.board._aio import AsyncBoard
from shoal.board._base import Board, Lock, Transaction
from shoal.board._classes import fields_of
from shoal.board._convert import convert
from shoal.board._core import Encoded, decode, encode, matches
from shoal.board._display import to_json
from shoal.board._entries import Change, Entry
from shoal.board._shared import Blackboard
from shoal.board._values import MAX_KEY_BYTES, Opaque, register_serializer
from shoal.board._watch import Watch
from shoal.board.streams import AsyncStream, AsyncStreamReader, Stream, StreamReader

__all__ = [
    "MAX_KEY_BYTES",
    "AsyncBoard",
    "AsyncStream",
    "AsyncStreamReader",
    "Blackboard",
    "Board",
    "Change",
    "Encoded",
    "Entry",
    "Lock",
    "Opaque",
    "Stream",
    "StreamReader",
    "Transaction",
    "Watch",
    "convert",
    "decode",
    "encode",
    "fields_of",
    "matches",
    "register_serializer",
    "to_json",
]
