"""Against a real mosquitto on loopback."""

import getpass
import json
import math
import socket
import subprocess
import threading

import pytest
from paho.mqtt import publish

from shoal import Blackboard
from shoald.kinds.capture import _backpressure, _feed, mqtt
from shoald.process import restored_writes
from shoald.process.capture_keys import failing_captures
from tests.capture.conftest import Running
from tests.daemon.harness import Daemon
from tests.support import eventually, free_port, program

CONNECTED = "shoal.capture.x.connected"


class Broker:
    def __init__(self, directory):
        self.directory = directory
        self.port = free_port()
        self.fields = (
            f'kind = "mqtt"\nhost = "127.0.0.1"\nport = {self.port}\ntopics = ["home/#"]\n'
        )
        self.process = None

    def start(self, settings="allow_anonymous true"):
        path = self.directory / "mosquitto.conf"
        path.write_text(f"user {getpass.getuser()}\nlistener {self.port} 127.0.0.1\n{settings}\n")
        self.process = subprocess.Popen([program("mosquitto"), "-c", path])
        eventually(self._is_listening)
        return self

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def send(self, topic, payload, retain=False):
        publish.single(topic, payload, 1, retain, "127.0.0.1", self.port)


@pytest.fixture
def broker(tmp_path):
    broker = Broker(tmp_path)
    yield broker
    broker.stop()


def test_payloads_are_json_text_or_bytes(run, broker):
    running = run(broker.start().fields)
    for payload in (b'{"t": 21.5}', b"7", b"ON", b"\xff\xd8"):
        broker.send("home/hall/sensor", payload)
    running.expect([{"t": 21.5}, 7, "ON", b"\xff\xd8"], "x.home.hall.sensor")


def test_what_is_sent_while_it_restarts_arrives_afterwards(run, broker):
    running = run(broker.start().fields)
    running.stop()
    broker.send("home/door", "open")
    running.start()
    running.expect(["open"], "x.home.door")


def test_it_outlasts_a_broker_that_is_late_and_then_restarts(run, broker, board):
    running = run(broker.fields)
    for number in range(2):
        eventually(lambda: board[CONNECTED] is False)
        broker.start()
        eventually(lambda: board[CONNECTED])
        broker.send("home/n", number)
        running.expect(list(range(number + 1)), "x.home.n")
        broker.stop()


def test_it_is_failing_while_the_broker_stays_out_of_reach(run, broker, board, monkeypatch):
    monkeypatch.setattr(_feed, "_OUTAGE_SECONDS", 0.05)
    run(broker.fields)
    assert "cannot reach the broker" in eventually(lambda: failing_captures(board))["x"]["message"]
    assert "cannot reach the broker" in eventually(lambda: board["shoal.alert"])["message"]
    broker.start()
    eventually(lambda: not failing_captures(board))
    broker.stop()
    eventually(lambda: failing_captures(board))


def test_only_a_replayed_message_is_marked_as_restored(run, broker, board):
    broker.start().send("home/door", "closed", retain=True)
    running = run(broker.fields)
    broker.send("home/door", "open", retain=True)
    running.expect(["closed", "open"], "x.home.door")
    running.stop()
    running.start()
    broker.send("home/door", "ajar")
    eventually(lambda: board["x.home.door"] == "ajar")
    events = [
        entry.value
        for entry in board.history("x.home.door")
        if not restored_writes.is_restored(board, entry.key, entry.version)
    ]
    assert (events[0], events[-1]) == ("open", "ajar")
    assert running.values("x.home.door") == ["closed", *events]


def test_a_kill_between_the_two_steps_of_a_restore_hides_no_later_event(board, monkeypatch):
    with monkeypatch.context() as killed:
        killed.setattr(restored_writes, "_close_span", lambda *_: None)
        restored_writes.restore(board, "x.door", "closed", None)
    state = board.read("x.door").version
    restored_writes.tidy(board, "x.*")
    assert restored_writes.is_restored(board, "x.door", state)
    assert not restored_writes.is_restored(board, "x.door", board.set("x.door", "open"))


def test_what_cannot_be_kept_is_a_counted_drop(run, broker, caplog, monkeypatch):
    monkeypatch.setattr(mqtt, "MAX_TOPICS", 1)
    running = run(broker.start().fields)
    for topic in ("home/" + "long" * 30, "home/a", "home/b", "home/a"):
        broker.send(topic, 1)
    running.expect([1, 1], "x.home.a")
    assert running.count("drops") == 2
    assert "topic 'home/b': there are 1 topics already" in caplog.text


def test_a_value_expires_after_its_ttl(run, broker, board):
    running = run(broker.start().fields + 'ttl = "50ms"')
    broker.send("home/a", 1)
    eventually(lambda: running.count("events") and "x.home.a" not in board)


def test_tls_and_a_password(run, broker, board, tmp_path, caplog):
    certify = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    for command in (f"openssl {certify} {names}", "mosquitto_passwd -c -b users ann right"):
        name, *arguments = command.split()
        subprocess.run([program(name), *arguments], cwd=tmp_path, check=True, capture_output=True)
    broker.start(
        f"certfile {tmp_path}/cert\nkeyfile {tmp_path}/key\npassword_file {tmp_path}/users"
    )
    for more, news in (
        ('password = "right"', "certificate verify failed"),
        ('ca_file = "cert"\npassword = "wrong"', "refused us: Not authorized"),
    ):
        run(broker.fields + f'tls = true\nusername = "ann"\n{more}').stop()
        assert news in caplog.text
    run(broker.fields + 'tls = true\nusername = "ann"\nca_file = "cert"\npassword = "right"')
    assert board[CONNECTED]


def test_a_retained_message_restores_state_and_runs_no_action(tmp_path, board_name, broker):
    broker.start().send("home/bell", "old", retain=True)
    config = f"""[capture.x]\n{broker.fields}
    [[rule]]
    name = "ring"
    on = "each"
    when = "x.home.bell != ''"
    action = "note"
    message = "{{x.home.bell}}"
    [action.note]
    kind = "append"
    path = "rings.jsonl"
    """
    rings = tmp_path / "rings.jsonl"
    with Daemon(tmp_path, board_name, config) as daemon:
        eventually(lambda: daemon.board.get("x.home.bell") == "old")
        broker.send("home/bell", "new")
        eventually(lambda: rings.exists() and "new" in rings.read_text())
        daemon.kill("capture.x")
        broker.send("home/bell", "last")
        eventually(lambda: "last" in rings.read_text())
    # The broker may send "new" twice, if the kill came before its acknowledgement.
    assert {json.loads(line)["message"] for line in rings.read_text().splitlines()} == {
        "new",
        "last",
    }


def test_a_topic_of_pictures_gets_a_short_history(run, broker, board, monkeypatch):
    monkeypatch.setattr(_backpressure, "HISTORY_BYTES", 1 << 18)
    running = run(broker.start().fields)
    for number in range(8):
        broker.send("home/camera", b"\xff" + bytes([number]) * 100_000)
    eventually(lambda: board.get("x.home.camera", b"\0")[-1] == 7)
    assert len(running.values("x.home.camera")) <= 3
    assert board.contract("x.home.door")["history"] == 256


def test_rules_that_are_behind_on_one_topic_stall_no_other(run, broker, monkeypatch):
    monkeypatch.setattr(_backpressure, "HISTORY_BYTES", 1 << 18)
    running = run(broker.start().fields, read_by_rule="x.home.camera")
    for _ in range(4):
        broker.send("home/camera", b"\xff" * 100_000)
    broker.send("home/door", "open")
    running.expect(["open"], "x.home.door")


@pytest.fixture(params=["5", "3.1.1"])
def version(request, monkeypatch):
    if request.param != "5":
        never = property(lambda _: False, lambda *_: None)
        monkeypatch.setattr(mqtt._Subscriber, "_is_v5", never, raising=False)
    return request.param


def restart(running, broker, reboot=False):
    """Start it again, and wait until the replays are over."""
    running.stop()
    for key in running.board.keys("*") if reboot else ["x.home.sync"]:
        running.board.delete(key)
    running.start()
    broker.send("home/sync", 1)
    eventually(lambda: "x.home.sync" in running.board)


@pytest.mark.parametrize("is_retained_live", [False, True])
def test_a_replay_never_overwrites_a_newer_value(run, broker, version, is_retained_live):
    broker.start().send("home/door", "closed", retain=not is_retained_live)
    running = run(broker.fields)
    if is_retained_live:
        broker.send("home/door", "closed", retain=True)
    running.expect(["closed"], "x.home.door")
    broker.send("home/door", "open")
    running.expect(["closed", "open"], "x.home.door")
    restart(running, broker)
    assert running.board["x.home.door"] == "open"


def test_a_retained_value_that_changed_unheard_is_news(run, broker):
    running = run(broker.start().fields)
    for state in "closed", "open":
        broker.send("home/door", state, retain=True)
    running.expect(["closed", "open"], "x.home.door")
    running.stop()
    publish.single(
        "home/door", "closed", 0, True, "127.0.0.1", broker.port
    )  # no broker queues this
    broker.send("other", 1)
    restart(running, broker)
    assert running.board["x.home.door"] == "closed"


@pytest.mark.parametrize("reboot", [False, True])
def test_a_replay_never_revives_an_expired_value(run, broker, board, version, reboot):
    broker.start().send("home/alive", 1, retain=True)
    running = run(broker.fields + 'ttl = "300ms"')
    eventually(lambda: running.count("events") and "x.home.alive" not in board)
    restart(running, broker, reboot)
    assert "x.home.alive" not in board


def test_a_reboot_gets_retained_values_back(run, broker, board):
    broker.start().send("home/door", "closed", retain=True)
    running = run(broker.fields)
    running.expect(["closed"], "x.home.door")
    restart(running, broker, reboot=True)
    assert board["x.home.door"] == "closed"


def test_an_empty_retained_payload_deletes_the_key(run, broker, board, version):
    broker.start().send("home/door", "closed", retain=True)
    running = run(broker.fields)
    running.expect(["closed"], "x.home.door")
    broker.send("home/door", "", retain=True)
    eventually(lambda: "x.home.door" not in board)


def test_an_empty_payload_that_is_not_retained_is_an_event(run, broker):
    running = run(broker.start().fields)
    broker.send("home/button", "")
    running.expect([""], "x.home.button")


def test_payloads_carry_units_and_may_have_no_reading(run, broker, board):
    running = run(broker.start().fields)
    for nothing in "unavailable", "nan", "NaN", "unknown":
        broker.send("home/t", "21.5 °C")
        eventually(lambda: board.get("x.home.t") == 21.5)
        broker.send("home/t", nothing)
        eventually(lambda: math.isnan(board["x.home.t"]))
    broker.send("home/code", "007")
    running.expect(["007"], "x.home.code")


def test_a_broker_that_speaks_only_3_1_1_is_asked_in_that(run):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(20)
        versions = []

        def refuse_twice():
            for _ in range(2):
                with server.accept()[0] as link:
                    versions.append(link.recv(1000)[8])
                    link.sendall(b"\x20\x02\x00" + (b"\x01" if versions[-1] == 5 else b"\x05"))

        (thread := threading.Thread(target=refuse_twice)).start()
        port = server.getsockname()[1]
        run(f'kind = "mqtt"\nhost = "127.0.0.1"\nport = {port}\ntopics = ["#"]')
        thread.join()
    assert versions == [5, 4]


def test_a_client_id_and_a_client_certificate(run, broker, board, tmp_path, capfd):
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
    command += " -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([program("openssl"), *command.split()], cwd=tmp_path, check=True)
    files = f"cafile {tmp_path}/cert\ncertfile {tmp_path}/cert\nkeyfile {tmp_path}/key"
    broker.start(f"{files}\nrequire_certificate true\nallow_anonymous true")
    fields = broker.fields + 'tls = true\nca_file = "cert"\nclient_id = "hall-box"\n'
    run(fields).stop()
    assert not board[CONNECTED]
    run(fields + 'cert_file = "cert"\nkey_file = "key"')
    assert board[CONNECTED]
    assert " as hall-box " in capfd.readouterr().err


def test_thousands_of_topics_share_the_room_for_history(tmp_path, board_name, broker):
    with Blackboard(board_name + "-small", size=16 << 20) as board:
        running = Running(board, tmp_path, broker.start().fields)
        try:
            messages = [(f"home/{number}", "1", 0) for number in range(1000)]
            publish.multiple(messages, "127.0.0.1", broker.port)
            eventually(lambda: "x.home.999" in board)
            assert running.count("drops") == 0
        finally:
            running.stop()
            Blackboard.remove(board.name)
