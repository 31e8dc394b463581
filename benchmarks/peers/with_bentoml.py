"""BentoML, with adaptive batching where the batch size is above one."""

import base64
import os
import sys

import bentoml

from benchmarks.peers.work import CONFIG, load

BATCHING = {"batchable": True, "max_batch_size": CONFIG["batch"]} if CONFIG["batch"] > 1 else {}


@bentoml.service(
    workers=CONFIG["workers"], logging={"access": {"enabled": False}}, metrics={"enabled": False}
)
class Peer:
    def __init__(self) -> None:
        self.work = load()

    @bentoml.api(**BATCHING)
    def predict(self, images: list[str]) -> list[dict]:
        return self.work([base64.b64decode(image) for image in images])

    @bentoml.api(**BATCHING)
    def rectify(self, logits: list[list[float]]) -> list[dict]:
        return self.work(logits)


if __name__ == "__main__":
    command = [sys.executable, "-m", "bentoml", "serve", "benchmarks.peers.with_bentoml:Peer"]
    os.execv(sys.executable, [*command, "--host", "127.0.0.1", "--port", str(CONFIG["port"])])
