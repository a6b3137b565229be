"""The world around the soaked daemon: its servers, and its input."""

import os
import random
import threading
import time
import urllib.request
from collections import deque
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import cv2
import numpy as np
from paho.mqtt.client import CallbackAPIVersion, Client

from shoal import TaskBus, TaskFailed, plans
from shoald import approval_client
from tests.capture.test_mqtt import Broker
from tests.hive.servers import Redis

FRAMES_A_SECOND = 50
KEEP_SECONDS = 90.0  # for more results than the board holds, so eviction is at work throughout
PATIENCE = 50.0  # for a task: a killed worker's lease may have to lapse
LOG_BYTES = 1 << 20


class Sink(BaseHTTPRequestHandler):
    """Takes webhooks, notices and traces. Asked as an LLM, it is one that gives no answer."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def servers(directory):
    """Start them on loopback, and yield the environment that the config reads."""
    film = cv2.VideoWriter(
        str(directory / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), FRAMES_A_SECOND, (320, 180)
    )
    for number in range(2 * FRAMES_A_SECOND):
        film.write(np.full((180, 320, 3), 20 + number % 200, "uint8"))
    film.release()
    broker = Broker(directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), Sink) as sink, Redis() as redis:
        sink.handle_error = lambda *_: None  # its clients are killed in mid-request
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        llm = os.environ.get("SHOAL_TEST_LLM_URL") or f"http://127.0.0.1:{sink.server_port}/v1"
        try:
            broker.start("allow_anonymous true\nlog_dest none")
            yield {
                "SOAK_PORT": str(sink.server_port),
                "SOAK_MQTT_PORT": str(broker.port),
                "SOAK_REDIS_URL": redis.url,
                "SOAK_LLM_URL": llm,
            }
        finally:
            broker.stop()
            sink.shutdown()


class Load:
    """Each source of input is a thread, and notes what must come of it."""

    def __init__(self, directory, board, mqtt_port):
        self.fatal, self.tasks, self.plans, self.faults = [], 0, 0, []
        self._log = directory / "app.log"
        self._board = board
        self._sensors = Client(CallbackAPIVersion.VERSION2)
        self._sensors.connect("127.0.0.1", mqtt_port)
        self._bus = TaskBus(board, keep=KEEP_SECONDS)
        self._chains = deque()
        self._numbers = board.stream("numbers", readers=["counter"])
        self.items = self.approvals = 0
        self._stopping = threading.Event()
        periods = {self._write_log: 0.1, self._submit: 0.05, self._plan: 1, self._live: 0.5}
        periods |= {self._browse: 1, self._stream: 0.05, self._approve: 5}
        self._threads = [threading.Thread(target=self._repeat, args=p) for p in periods.items()]

    def __enter__(self):
        self._sensors.loop_start()
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, failure, *_):
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        self._sensors.disconnect()
        if failure is None:
            self._collect(0)

    def _repeat(self, work, period):
        due = time.monotonic()
        for number in count():
            due = max(due + period, time.monotonic() - 1)
            if self._stopping.wait(due - time.monotonic()):
                return
            try:
                work(number)
            except Exception as error:
                self.faults.append(f"{work.__name__}: {error!r}")

    def _write_log(self, number):
        """200 lines a second: 10 are fatal, and one each half minute is of a new shape."""
        word = "".join(random.Random(number // 300).choices("abcdefgh", k=8))
        self.fatal.append(f"FATAL {number}")
        with open(self._log, "a") as log:
            log.write(f"INFO request {number} was served in 3 ms\n" * 18)
            log.write(f"ERROR the {word} service has failed\nFATAL {number}\n")
            if log.tell() > LOG_BYTES:
                self._log.rename(f"{self._log}.1")

    def _submit(self, number):
        """100 durable tasks a second, in chains of five."""
        ids = [f"{number}.{stage}" for stage in range(5)]
        self._bus.submit_many(
            {"kind": "stage", "id": task, "after": ids[:stage][-1:], "attempts": 10}
            for stage, task in enumerate(ids)
        )
        self._chains.append(ids[-1])
        self._collect(100)

    def _collect(self, but_for):
        while len(self._chains) > but_for:
            task = self._chains.popleft()
            try:
                assert self._bus.result(task, timeout=PATIENCE) == 1
                self.tasks += 5
            except (TaskFailed, TimeoutError) as error:
                self.faults.append(f"task {task}: {error}")

    def _plan(self, number):
        steps = {name: plans.Step(kind="double", payload=number, attempts=10) for name in "ab"}
        plan = plans.Plan(steps=steps | {"both": plans.Step(all=("a", "b"))}, name=f"p{number}")
        with suppress(plans.PlanError):  # refused at once, while its workers are down
            assert plans.run(self._bus, plan, timeout=PATIENCE) == dict.fromkeys("ab", 2 * number)
            self.plans += 1

    def _stream(self, _):
        self._numbers.put(self.items, timeout=PATIENCE)
        self.items += 1

    def _approve(self, _):
        for request in approval_client.waiting(self._board):
            approval_client.approve(self._board, request["id"], "soak")
            self.approvals += 1

    def _live(self, number):
        """A person who comes and goes, in a house with sensors."""
        if number % 20 < 10:
            self._board.set("user.interaction", time.time())
        for room in range(10):
            self._sensors.publish(f"room/{room}", random.gauss(22, 1.5), qos=1)

    def _browse(self, _):
        with suppress(OSError, KeyError):  # the observer is killed too
            for path in "metrics", "api/status", "api/keys", "api/decisions", "api/tasks":
                urllib.request.urlopen(
                    f"{self._board['shoal.observer.url']}/{path}", timeout=5
                ).read()
