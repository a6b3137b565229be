"""The soaked daemon's own code: two sources, two handlers, a detector and a reader."""

import asyncio
import math
import os
import random
import time

from shoal import Blackboard


def wave():
    while True:
        yield math.sin(time.time() * 2) + random.gauss(0, 0.05) + 5 * (random.random() < 0.001)
        time.sleep(0.02)


def orders():
    """Each comes twice, and two new customers a second soon fill the log of approvals."""
    while True:
        tick = int(10 * time.time())
        yield from [{"id": tick, "customer": tick // 5}] * 2
        time.sleep(0.1)


def count_items():
    """Keeps the highest number below which the stream has missed none."""
    board = Blackboard(os.environ["SHOAL_BOARD"], create=False)
    with board.stream("numbers", readers=["counter"]).reader("counter") as numbers:
        for number in numbers:
            if number == board.get("numbers.counted", 0):
                board.set("numbers.counted", number + 1)


async def stage(task):
    await asyncio.sleep(0.02)
    return len(task.inputs)


def double(task):
    time.sleep(0.01)
    return 2 * task.payload


def detect(board):
    """Slower than the camera. A new object comes every two seconds, and then expires."""
    version = 0
    while True:
        frame = board.wait("camera", after=version)
        version = frame.version
        board.set(f"object.{int(time.time()) // 2}", {"x": float(frame.value.mean())}, ttl=2)
        board.set("counter.frames", board.get("counter.frames", 0) + 1)
        time.sleep(0.04)


if __name__ == "__main__":
    detect(Blackboard(os.environ["SHOAL_BOARD"], create=False))
