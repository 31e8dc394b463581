"""Bare FastAPI: no validation, limits, metrics or log, with orjson, uvloop and httptools."""

import orjson
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool

from benchmarks.peers.work import CONFIG, load


def create_app() -> FastAPI:
    app, work = FastAPI(), load()

    @app.post("/predict")
    async def predict(request: Request) -> Response:
        files = [await request.body()]
        # With one thread a worker has a core to itself; otherwise requests share the session.
        found = work(files) if CONFIG["threads"] == 1 else await run_in_threadpool(work, files)
        return Response(orjson.dumps(found), media_type="application/json")

    @app.post("/rectify")
    async def rectify(request: Request) -> Response:
        found = work(orjson.loads(await request.body())["logits"])
        return Response(orjson.dumps(found), media_type="application/json")

    @app.post("/rectify-standard", response_model=None)
    async def rectify_standard(request: Request) -> list[dict]:
        """With the JSON reader and writer that FastAPI comes with."""
        return work((await request.json())["logits"])

    return app


if __name__ == "__main__":
    uvicorn.run(
        "benchmarks.peers.with_fastapi:create_app",
        factory=True,
        host="127.0.0.1",
        port=CONFIG["port"],
        workers=CONFIG["workers"],
        access_log=False,
        proxy_headers=False,
    )
