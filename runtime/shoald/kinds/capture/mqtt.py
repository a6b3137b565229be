"""`mqtt`: messages from a broker. The topic a/b is written to the key NAME.a.b.

MQTT 3.1.1 flags a replayed message, but not a live one that the broker retains. MQTT 5 can flag
both, and then they must be told apart. So each filter is subscribed to twice in a row, and a
message bears the identifier of the subscription that brought it: the first asks for the replays,
and the second, which replaces it, for none.
"""

import math
import re
import socket
import ssl
import time
import zlib
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from msgspec import Meta

from shoal.errors import BoardFull
from shoal.tables import CellReader
from shoald.fields import ConfigError, Period
from shoald.kinds.broker import Broker, with_broker_fields
from shoald.kinds.capture._backpressure import Pacer
from shoald.kinds.capture._base import Capture, CapturedKeys, History
from shoald.kinds.capture._decoding import MAX_LINE_BYTES
from shoald.kinds.capture._feed import MAX_CAPTURED_KEY_BYTES, UNWRITABLE, Feed
from shoald.kinds.capture._lines import decode_json
from shoald.kinds.capture._retained import RetainedNotes
from shoald.process import restored_writes

if TYPE_CHECKING:
    from paho.mqtt.client import Client, ConnectFlags, MQTTMessage
    from paho.mqtt.reasoncodes import ReasonCode

MAX_TOPICS = 4096
_TOPIC_FILTER = re.compile(r"(?:(?:[^/+#\0]*|\+)/)*(?:[^/+#\0]*|\+|#)")
_SHARED_GROUP = re.compile(r"^\$share/[^/]*/")
_SWEEP_SECONDS = 1.0  # a flood of new topics must not list the board for each
_KEEPALIVE_SECONDS = 10  # also bounds a TLS handshake, which must end before we count as hung
_FIRST_PAUSE_SECONDS = 0.1
_REPLAYS, _LIVE = 1, 2  # subscription identifiers
_NEVER_EXPIRES = 0xFFFFFFFF
_UNSUPPORTED_VERSION = 132


@with_broker_fields
class MqttCapture(Broker, Capture, frozen=True, kw_only=True, tag="mqtt"):
    """Messages from an MQTT broker. It needs the extra `mqtt`.

    A payload is read as JSON, or else like a table's cell (see `shoal help table`), or else kept as
    bytes. So `21.5 °C` is 21.5, in the first unit that its topic used since the start, and
    `unavailable`, `unknown` and `nan` are unknown to a rule. An empty retained payload deletes the
    key. Messages past 4,096 topics, 96 bytes of key or 1 MiB of payload are counted as drops.

    The broker replays retained messages at each connection. One that the capture has not seen
    restores its key, and triggers no `each` rule. One that it has seen changes nothing, so it never
    replaces a newer value, revives an expired one or renews a `ttl`. After a reboot, a retained
    value comes back if it was its topic's last and has not expired. What was seen goes to disk
    every 2 s, or with thousands of topics about once a minute, so a power cut can forget that much.

    The capture speaks MQTT 5, or 3.1.1 if the broker does not. In 3.1.1 a live message does not say
    whether it is retained. There, any empty payload deletes the key, and a replay counts as seen if
    it is among the topic's last 31 different payloads or was replayed before.

    The capture reconnects for ever. The session is persistent, so the broker holds QoS 1 and 2
    messages while the capture is down; as MQTT allows, one may then come twice. The broker may drop
    messages meanwhile, and cannot tell Shoal: those published with QoS 0, those past its queue's
    limit (1,000 in mosquitto), and all of them if it restarts without persistence or ends the
    session. A rule on `shoal.capture.NAME.connected` tells you of such a gap.
    """

    history: History = 256
    topics: Annotated[tuple[str, ...], Meta(min_length=1)]
    """The topic filters to subscribe to."""
    ttl: Period | None = None
    """A key expires this long after its last message. Default: never."""

    key_meanings: ClassVar = {
        "NAME.A.B": "The last message of the topic `A/B`.",
        "shoal.capture.NAME.connected": "Whether it is subscribed.",
    }

    def check(self) -> None:
        for topic in self.topics:
            if not topic or not _TOPIC_FILTER.fullmatch(topic):
                why = "+ stands for one whole level, and # ends it"
                raise ConfigError("topics", f'"{topic}" is not a topic filter: {why}')
        super().check()

    def keys(self, name: str) -> CapturedKeys:
        # Waiting for the rules on one topic would stall every other, and the keepalive too.
        return CapturedKeys(
            (f"{name}.*",), may_be_restored=True, can_wait=False, topics=self.topics
        )

    def run(self, feed: Feed) -> None:
        restored_writes.tidy(feed.board, f"{feed.name}.*")
        notes = RetainedNotes(feed)
        try:
            _Subscriber(feed, self, notes).run()
        finally:
            notes.save_if_started()


def decode_payload(payload: bytes, cells: CellReader) -> object:
    """The payload as JSON, or else as a reading or text, or else as bytes. NaN is no reading."""
    try:
        text = payload.decode()
    except UnicodeDecodeError:
        return payload
    with suppress(ValueError):
        return decode_json(text)
    reading = cells.read(text) if text else text
    return math.nan if reading is None else reading


class _Topics:
    """Writes each topic's messages to its key."""

    def __init__(self, feed: Feed, spec: MqttCapture, notes: RetainedNotes) -> None:
        self._feed = feed
        self._ttl = spec.ttl
        self._notes = notes
        self._pattern = f"{feed.name}.*"
        self._pacers = {key: feed.pacer(key) for key in feed.board.keys(self._pattern)}
        self._cells: dict[str, CellReader] = {}
        self._next_sweep = 0.0
        self.heard: set[str] = set()  # keys with a live message on this connection

    def take(self, topic: str, payload: bytes, is_replay: bool, is_retained: bool | None) -> None:
        key = ".".join(filter(None, [self._feed.name, *topic.split("/")]))
        try:
            if len(key.encode()) > MAX_CAPTURED_KEY_BYTES:
                raise ValueError(f"its key would be over {MAX_CAPTURED_KEY_BYTES} bytes")
            if len(payload) > MAX_LINE_BYTES:
                raise ValueError("the message is over the limit of 1 MiB")
            self._admit(key).weigh(len(payload))
            if is_replay:
                self._restore(key, payload)
            else:
                self._write(key, payload, is_retained)
        except BoardFull as error:
            self._feed.refused(f"topic {topic[:200]!r}", error)
            self._notes.dropped(key, payload, MAX_TOPICS)
            if key in self._pacers:
                self._pacers[key].give_back()
        except UNWRITABLE as error:
            self._feed.dropped(f"topic {topic[:200]!r}: {error}")

    def _write(self, key: str, payload: bytes, is_retained: bool | None) -> None:
        is_cleared = not payload and is_retained is not False
        note = self._notes.after_message(key, payload, is_retained)
        with self._feed.board.transaction() as tx:
            if is_cleared:
                tx.delete(key)
            else:
                tx.set(key, self._value(key, payload), ttl=self._ttl)
            tx.set(*self._notes.entry(key, note))
        self._notes.written(key, note)
        self.heard.add(key)
        self._feed.wrote()

    def _restore(self, key: str, payload: bytes) -> None:
        board = self._feed.board
        note, is_news = self._notes.after_replay(key, payload, is_late=key in self.heard)
        ttl = None if self._ttl is None else self._ttl - max(0.0, time.time() - note.time)
        if is_news and (ttl is None or ttl > 0):
            restored_writes.restore(board, key, self._value(key, payload), ttl)
            self._feed.wrote()
        board.set(*self._notes.entry(key, note))
        self._notes.written(key, note)

    def _value(self, key: str, payload: bytes) -> object:
        if key not in self._cells:
            self._cells[key] = CellReader(
                is_state=True, on_mixed=lambda why: self._feed.bad(f"{key}: {why}")
            )
        try:
            return decode_payload(payload, self._cells[key])
        except ValueError as error:
            self._feed.bad(f"{key}: {error}, so it stays text")
            return payload.decode()

    def _admit(self, key: str) -> Pacer:
        pacers = self._pacers
        if key not in pacers:
            if len(pacers) >= MAX_TOPICS and time.monotonic() >= self._next_sweep:
                self._forget_expired()
            if len(pacers) >= MAX_TOPICS:
                raise ValueError(f"there are {MAX_TOPICS} topics already: set a ttl, or take fewer")
            self._feed.share_history(self._pattern, len(pacers) + 1)
            pacers[key] = self._feed.pacer(key)
        return pacers[key]

    def _forget_expired(self) -> None:
        board = self._feed.board
        for key in self._pacers.keys() - board.keys(self._pattern):
            del self._pacers[key]
            self._cells.pop(key, None)
            self.heard.discard(key)
        restored_writes.tidy(board, self._pattern)
        self._notes.trim(MAX_TOPICS)
        self._next_sweep = time.monotonic() + _SWEEP_SECONDS


class _Subscriber:
    """Keeps a connection to the broker, in MQTT 5 if the broker speaks it."""

    def __init__(self, feed: Feed, spec: MqttCapture, notes: RetainedNotes) -> None:
        self._feed = feed
        self._spec = spec
        self._notes = notes
        self._topics = _Topics(feed, spec, notes)
        self._port = spec.broker_port
        self._broker = f"the broker at {spec.host}:{self._port}"
        self._is_v5 = True
        self._is_version_accepted = False
        self._refusal: str | None = None  # of the latest connection
        self._last_request: int | None = None

    def run(self) -> None:
        while True:
            client = self._make_client()
            try:
                self._connect(client)
                while not client.loop(0):  # it returns an error code, or 0
                    self._wait(client)
                news = self._refusal or f"lost {self._broker}"
                self._is_v5 = self._is_version_accepted or not self._is_v5
            except OSError as error:
                news = f"cannot reach {self._broker}: {error.strerror or error}"
            finally:
                client.disconnect()
            self._feed.wait_to_reconnect(news, _FIRST_PAUSE_SECONDS)

    def _client_id(self) -> str:
        """A dry run must not take the messages that are being held for the real one."""
        spec, context = self._spec, self._feed.context
        if context.dry_run:
            return f"{spec.client_id}-dry-run" if spec.client_id else ""
        owner = (socket.gethostname(), context.daemon, self._feed.name, spec.topics)
        return spec.client_id or f"shoal{zlib.crc32(repr(owner).encode()):08x}"

    def _make_client(self) -> "Client":
        from paho.mqtt.client import Client
        from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion

        client = Client(
            CallbackAPIVersion.VERSION2,
            client_id=self._client_id(),
            clean_session=None if self._is_v5 else self._feed.context.dry_run,
            protocol=MQTTProtocolVersion.MQTTv5 if self._is_v5 else MQTTProtocolVersion.MQTTv311,
        )
        self._spec.set_credentials(client)
        client.connect_timeout = 3.0
        client.on_connect = self._on_connect
        client.on_subscribe = self._on_subscribe
        client.on_message = self._on_message
        return client

    def _connect(self, client: "Client") -> None:
        """The session is persistent, so the broker keeps what is sent during a restart."""
        session: dict[str, Any] = {}
        if self._is_v5:
            is_dry = self._feed.context.dry_run
            lasting = _properties("CONNECT", SessionExpiryInterval=0 if is_dry else _NEVER_EXPIRES)
            session = {"clean_start": is_dry, "properties": lasting}
        self._is_version_accepted, self._refusal = False, None
        self._topics.heard.clear()
        client.connect(self._spec.host, self._port, _KEEPALIVE_SECONDS, **session)

    def _wait(self, client: "Client") -> None:
        link = client.socket()
        is_buffered = isinstance(link, ssl.SSLSocket) and link.pending()
        if link is not None and not is_buffered and not client.want_write():
            self._feed.wait_readable(link.fileno())
        self._feed.tick()

    def _on_connect(
        self, client: "Client", _: Any, flags: "ConnectFlags", reason: "ReasonCode", offers: Any
    ) -> None:
        from paho.mqtt.subscribeoptions import SubscribeOptions

        self._is_version_accepted = reason != _UNSUPPORTED_VERSION
        topics = self._spec.topics
        if reason.is_failure:
            if self._is_version_accepted:
                self._refusal = f"{self._broker} refused us: {reason}"
        elif self._is_v5 and getattr(offers, "SubscriptionIdentifierAvailable", True):
            if flags.session_present and self._notes.is_first_start:
                client.unsubscribe(list(topics))  # mosquitto would keep their older options
            for identifier, handling in (_REPLAYS, 0), (_LIVE, 2):
                options = SubscribeOptions(1, retainAsPublished=True, retainHandling=handling)
                tag = _properties("SUBSCRIBE", SubscriptionIdentifier=identifier)
                _, self._last_request = client.subscribe(
                    [(t, options) for t in topics], properties=tag
                )
        else:
            _, self._last_request = client.subscribe([(topic, 1) for topic in topics])

    def _on_subscribe(self, _: "Client", __: Any, request: int, reasons: Any, ___: Any) -> None:
        if request != self._last_request:
            return
        for topic, reason in zip(self._spec.topics, reasons, strict=False):
            if reason.is_failure:
                self._feed.bad(f"{self._broker} refused the subscription to {topic!r}")
        self._notes.start()
        self._feed.connected(True, f"subscribed to {self._broker}")
        self._feed.context.ready()

    def _on_message(self, _: "Client", __: Any, message: "MQTTMessage") -> None:
        """Paho acknowledges a message when this returns, so an unwritten one is sent again."""
        from paho.mqtt.client import topic_matches_sub

        # The session of a chosen client_id may have subscriptions from an earlier config.
        filters = (_SHARED_GROUP.sub("", topic) for topic in self._spec.topics)
        if self._spec.client_id and not any(topic_matches_sub(f, message.topic) for f in filters):
            return
        is_flagged, payload = bool(message.retain), bytes(message.payload)
        if _LIVE in getattr(message.properties, "SubscriptionIdentifier", ()):
            self._topics.take(message.topic, payload, is_replay=False, is_retained=is_flagged)
        else:
            self._topics.take(message.topic, payload, is_replay=is_flagged, is_retained=None)


def _properties(packet: str, **values: int) -> Any:
    from paho.mqtt.packettypes import PacketTypes
    from paho.mqtt.properties import Properties

    properties = Properties(getattr(PacketTypes, packet))  # type: ignore[no-untyped-call]
    for name, value in values.items():
        setattr(properties, name, value)
    return properties
