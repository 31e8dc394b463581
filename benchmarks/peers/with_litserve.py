"""LitServe. It takes JSON or forms, and base64 in JSON is the quicker for images."""

import base64
from typing import Any

import litserve

from benchmarks.peers.work import BATCH_WAIT_MS, CONFIG, load


class Peer(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self.work = load()

    def decode_request(self, request: dict) -> Any:
        if CONFIG["task"] == "predict":
            return base64.b64decode(request["images"][0])
        return request["logits"][0]

    def batch(self, inputs: list[Any]) -> list[Any]:
        return inputs

    def predict(self, data: Any) -> Any:
        return self.work(data) if CONFIG["batch"] > 1 else self.work([data])[0]


if __name__ == "__main__":
    api = Peer(
        max_batch_size=CONFIG["batch"],
        batch_timeout=BATCH_WAIT_MS / 1000 if CONFIG["batch"] > 1 else 0,
        api_path=f"/{CONFIG['task']}",
    )
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=CONFIG["workers"])
    server.run("127.0.0.1", CONFIG["port"], log_level="warning", generate_client_file=False)
