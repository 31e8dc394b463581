"""The plain way to share an online ELM: read β and K from Redis under a lock, and write them back.

K is kept as its inverse, so that an update is DF-DAELM's Eq. 8 and needs no large solve.
"""

import numpy as np
import orjson
import redis
import uvicorn
from fastapi import FastAPI, Request

from benchmarks.peers.work import CONFIG

WIDTH, CLASSES = CONFIG["width"], CONFIG["columns"]
LAYER = np.random.default_rng(0).standard_normal((CONFIG["features"], WIDTH)) / WIDTH

app = FastAPI()
store = redis.Redis.from_url(CONFIG["store"], socket_timeout=60)
store.mset({"K": np.eye(WIDTH).tobytes(), "beta": np.zeros((WIDTH, CLASSES)).tobytes()})


@app.post("/partial-fit")
async def partial_fit(request: Request) -> dict[str, int]:
    body = orjson.loads(await request.body())
    h = np.array(body["features"]) @ LAYER
    h, y = np.maximum(h, 0.01 * h), np.eye(CLASSES)[[int(label) for label in body["labels"]]]
    with store.lock("lock", timeout=60):
        inverse, beta = (np.frombuffer(x).reshape(WIDTH, -1) for x in store.mget("K", "beta"))
        spread = inverse @ h.T
        gain = np.linalg.solve(np.eye(len(h)) + h @ spread, spread.T).T
        inverse, beta = inverse - gain @ spread.T, beta + gain @ (y - h @ beta)
        store.mset({"K": inverse.data.cast("B"), "beta": beta.data.cast("B")})
    return {"learned": len(h)}


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=CONFIG["port"], access_log=False)
