"""The action `mqtt`, against a real mosquitto on loopback."""

import json

import pytest
from paho.mqtt import subscribe

from shoal import ShoalError
from shoal.tasks import Permanent
from shoald.config import ConfigError
from tests.capture.test_mqtt import Broker


@pytest.fixture
def broker(tmp_path):
    broker = Broker(tmp_path)
    broker.action = f'kind = "mqtt"\nhost = "127.0.0.1"\nport = {broker.port}\nretain = true\n'
    yield broker
    broker.stop()


def test_a_message_reaches_the_topic_that_its_template_gives(action, broker):
    def published(fields):
        action(f'{broker.action}topic = "home/{{rule}}/set"\n{fields}')('say "on"', inputs={"n": 3})
        return subscribe.simple("home/disk/set", hostname="127.0.0.1", port=broker.port).payload

    broker.start()
    assert published('payload = "ON"') == b"ON"
    assert json.loads(published(""))["message"] == 'say "on"'
    table = published('payload = { text = "{message}", level = "{n}" }')
    assert json.loads(table) == {"text": 'say "on"', "level": 3}


def test_a_broker_that_is_down_is_tried_again_and_one_that_refuses_is_not(action, broker):
    publish = action(f'{broker.action}topic = "a"')
    with pytest.raises(ShoalError, match=r"cannot publish to the broker at .*refused"):
        publish()
    broker.start("allow_anonymous false")
    with pytest.raises(Permanent, match="Not authorized"):
        publish()


def test_a_value_cannot_choose_another_topic(action, broker):
    with pytest.raises(Permanent, match="cannot fill a level"):
        action(f'{broker.action}topic = "home/{{message}}"')("door/unlock")
    with pytest.raises(ConfigError, match="one topic"):
        action(f'{broker.action}topic = "home/#"')
