"""`mqtt`: publish a message. Each attempt has a connection of its own."""

import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta

from shoal.errors import ShoalError
from shoal.extras import needs_extra
from shoal.tasks import Permanent
from shoald.fields import ConfigError
from shoald.kinds.action._base import (
    AN_HOUR_OF_ATTEMPTS,
    Action,
    ActionInput,
    Attempts,
    Invocation,
    refuse_json_text,
    templates_in,
)
from shoald.kinds.broker import Broker, with_broker_fields

if TYPE_CHECKING:
    from paho.mqtt.client import Client

_NOT_IN_A_TOPIC = frozenset("+#\0")


@with_broker_fields
class MqttAction(Broker, Action, frozen=True, kw_only=True, tag="mqtt"):
    """Publishes a message to an MQTT broker. It needs the extra `mqtt`.

    A broker that is down is tried again, and one that refuses the login is not. The action speaks
    MQTT 3.1.1, which does not say when a broker's access list drops a message. It publishes with
    QoS 1, and a task that is delivered twice publishes twice.
    """

    attempts: Attempts = AN_HOUR_OF_ATTEMPTS
    topic: Annotated[str, Meta(min_length=1)]
    """A template for the topic.

    A value fills one level, so the task fails if it has a `/`, `+` or `#`.
    """
    payload: Any = None
    """A string to send as text, or anything else as JSON; its strings are templates. Default: the
    record.
    """
    retain: bool = False
    """Have the broker keep it for later subscribers."""

    def check(self) -> None:
        super().check()
        refuse_json_text("payload", self.payload)
        if _NOT_IN_A_TOPIC & set(self.compile_templates()[self.topic].render({}, lambda _: "x")):
            raise ConfigError("topic", "a message goes to one topic, so it cannot have + or #")

    def templates(self) -> dict[str, str]:
        return {"topic": self.topic, **dict(templates_in("payload", self.payload))}

    def describe(self, given: ActionInput) -> str:
        topic, payload = given.fill(self.topic, escape=_one_level), self._payload(given)
        return f"publish to {topic} on {self.host}: {payload.decode()}"

    def perform(self, run: Invocation) -> dict[str, str]:
        with needs_extra("mqtt"):
            from paho.mqtt.client import Client
            from paho.mqtt.enums import CallbackAPIVersion

        topic, payload = run.fill(self.topic, escape=_one_level), self._payload(run)
        client_id = self.client_id or ""  # which has the broker choose one
        client = Client(CallbackAPIVersion.VERSION2, client_id, reconnect_on_failure=False)
        self.set_credentials(client)
        broker = f"the broker at {self.host}:{self.broker_port}"
        try:
            self._publish(client, topic, payload)
        except OSError as error:
            raise ShoalError(f"cannot publish to {broker}: {error.strerror or error}") from None
        except ValueError as error:
            raise Permanent(f"cannot publish to {topic[:80]!r}: {error}") from None
        finally:
            client.disconnect()
        return {"topic": topic}

    def _payload(self, run: ActionInput) -> bytes:
        if self.payload is None:
            return run.json_line().rstrip()
        if isinstance(self.payload, str):
            return str(run.fill(self.payload)).encode(errors="replace")
        return json.dumps(run.fill_data(self.payload)).encode()

    def _publish(self, client: "Client", topic: str, payload: bytes) -> None:
        # Short of the action's timeout, so that the error can say who did not answer.
        client.connect_timeout = patience = 0.9 * self.timeout
        deadline, answers = time.monotonic() + patience, list[Any]()

        def wait_until(is_done: Callable[[], object]) -> None:
            while not is_done():
                if time.monotonic() > deadline:
                    raise TimeoutError("it did not answer")
                if client.loop(min(0.1, patience / 20)) and not is_done():
                    raise ConnectionError("it closed the connection")

        client.on_connect = lambda _client, _data, _flags, reason, _more: answers.append(reason)
        client.connect(self.host, self.broker_port)
        wait_until(lambda: answers)
        if answers[0].is_failure:
            if answers[0] == "Server unavailable":
                raise ConnectionError("it is unavailable")
            raise ValueError(f"the broker refused us: {answers[0]}")
        message = client.publish(topic, payload, qos=1, retain=self.retain)
        wait_until(lambda: not message.rc and message.is_published())


def _one_level(text: str) -> str:
    """Captured text must not choose another device's topic."""
    if "/" in text or _NOT_IN_A_TOPIC & set(text):
        raise Permanent(f"{text[:80]!r} cannot fill a level of a topic: it has a /, + or #")
    return text
