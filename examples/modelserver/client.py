"""What a web front end does with the model. Any number of these may run at once."""

import asyncio
from hashlib import sha256

from service import app, embed, embed_all

from shoal import BusFull, DeadlinePassed, TaskFailed


async def request(text: str) -> tuple[int, object]:
    """Equal texts share one task, which is cancelled once all of their callers have hung up."""
    # With the label in the id, new weights start a new cache. A call that is waiting at a swap gets
    # the new weights, so trust the label in the answer.
    key = f"{app.board['weights']['label']}-{sha256(text.encode()).hexdigest()}"
    try:
        call = embed.options(id=key, deadline="10s", max_tasks=100, durable=False)
        return 200, await call.submit(text)
    except BusFull:
        return 429, "too many requests"
    except DeadlinePassed:
        return 504, "the model took too long"
    except TaskFailed as failure:
        return 422 if failure.permanent else 503, failure.message


async def main() -> None:
    await asyncio.to_thread(app.board.wait, "weights", timeout=60)
    for status, body in await asyncio.gather(*map(request, ["cod", "cod", "", "herring"])):
        print(status, body)
    job = embed_all.submit({"a.txt": "sprat", "b.txt": "", "c.txt": "mackerel"})
    for name, result in (await job).items():
        print(name, f"failed: {result.reason}" if isinstance(result, TaskFailed) else result)


if __name__ == "__main__":
    asyncio.run(main())
