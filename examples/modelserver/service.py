"""Two processes serve a model in batches. Clients import this file to submit its functions.

shoal run examples/modelserver/service.py
python examples/modelserver/client.py    # in another terminal
"""

from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import numpy as np

from shoal import Permanent, TaskFuture
from shoald import App

app = App("modelserver", board={"size": "64MiB", "persist": ["weights"]})


@dataclass
class Embedding:
    weights: str  # the label of those that made it
    vector: list[float]


def labelled(matrix: np.ndarray) -> dict[str, Any]:
    """A value for the key "weights". The key's version is no label: a reboot starts it again."""
    return {"label": sha256(matrix.tobytes()).hexdigest()[:12], "matrix": matrix}


def load() -> None:
    """Each worker calls this before it is ready, and no client does. Import torch here."""
    app.board.setdefault("weights", labelled(np.random.default_rng(0).normal(size=(256, 4))))


@app.task(batch=8, wait=0.005, worker="model", concurrency=2, initializer=load)
def embed(texts: list[str]) -> list[Embedding]:
    if not all(texts):
        raise Permanent("the text is empty")  # The rest of the batch is then run without it.
    counts = np.array([np.bincount(list(text.encode()), minlength=256) for text in texts])
    # One copy in shared memory serves every worker. Setting the key swaps it between batches,
    # so whatever must be scored by the same weights has to be one item.
    weights = app.board["weights"]
    return [Embedding(weights["label"], row.tolist()) for row in counts @ weights["matrix"]]


@app.task(batch=8, priority=-10, worker="model")
def embed_later(texts: list[str]) -> list[Embedding]:
    """A kind of its own, so that a job's backlog does not count against the bound on requests."""
    return embed(texts)


@app.task(return_exceptions=True, worker="model")
def embed_all(texts: dict[str, str]) -> dict[str, TaskFuture[Embedding]]:
    """A background job, which gives way to requests. A bad text fails only its own place."""
    return {name: embed_later.submit(text) for name, text in texts.items()}
