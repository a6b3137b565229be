"""The model's functions. Workers import this to run them, and clients to submit them."""

import os

import numpy as np

from shoal import Blackboard, Permanent, TaskBus, TaskFuture

board = Blackboard(os.environ["SHOAL_BOARD"])
bus = TaskBus(board, keep="10m")  # which is how long an answer is cached


def load() -> None:
    """Each worker calls this before it is ready, and no client does. Import torch here."""
    if "weights" not in board:
        board.set_if_version("weights", np.random.default_rng(0).normal(size=(256, 4)), 0)


@bus.task(batch=8, wait=0.005)
def embed(texts: list[str]) -> list[list[float]]:
    if not all(texts):
        raise Permanent("the text is empty")  # The rest of the batch is then run without it.
    counts = np.array([np.bincount(list(text.encode()), minlength=256) for text in texts])
    # One copy in shared memory serves every worker. Setting the key swaps it between batches.
    return [row.tolist() for row in counts @ board["weights"]]


# A kind of its own, so that a job's backlog does not count against the bound on requests.
embed_later = bus.task(batch=8, kind="embed_later", priority=-10)(embed.function)


@bus.task
def embed_all(texts: dict[str, str]) -> dict[str, TaskFuture[list[float]]]:
    """A background job, which gives way to requests."""
    return {name: embed_later.submit(text) for name, text in texts.items()}
