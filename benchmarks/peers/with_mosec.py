"""mosec, with dynamic batching where the batch size is above one."""

import sys
from typing import Any

import orjson
from mosec import Runtime, Server, Worker

from benchmarks.peers.work import BATCH_WAIT_MS, CONFIG, load


class Peer(Worker):
    def __init__(self) -> None:
        super().__init__()
        self.work = load()

    def deserialize(self, data: bytes) -> Any:
        return data if CONFIG["task"] == "predict" else orjson.loads(data)["logits"][0]

    def forward(self, data: Any) -> Any:
        return self.work(data) if CONFIG["batch"] > 1 else self.work([data])[0]

    def serialize(self, data: Any) -> bytes:
        return orjson.dumps(data)


if __name__ == "__main__":
    sys.argv += ["--address", "127.0.0.1", "--port", str(CONFIG["port"])]
    sys.argv += ["--timeout", "60000", "--log-level", "warning"]
    runtime = Runtime(
        Peer, num=CONFIG["workers"], max_batch_size=CONFIG["batch"], max_wait_time=BATCH_WAIT_MS
    )
    server = Server()
    server.register_runtime({f"/{CONFIG['task']}": [runtime]})
    server.run()
