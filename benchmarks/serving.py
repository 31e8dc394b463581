"""elmserve beside other model servers, under load from wrk on loopback.

    python -m venv /tmp/peers && /tmp/peers/bin/pip install -r benchmarks/requirements.txt
    python -m benchmarks.serving PHOTOS --peer-python /tmp/peers/bin/python [--rows predict ...]

PHOTOS has one folder of JPEG photos a class. Each peer is run with every setting in `settings`,
and its best is shown. elmserve is taught first and keeps all its checks; the peers check nothing
and send only the best label. Memory is the resident size of all of a server's processes.
"""

import argparse
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.load import Load, Peer, Result, in_turns, one_by_one, under_load
from benchmarks.markdown import print_header, print_row
from benchmarks.workloads import COLUMNS, FEATURES, Workloads, photo_load, tensor_load, to_json
from models.bundle import Bundle
from models.threads import available_cores
from tests.processes import Process, RedisServer, Server

PEERS = ("fastapi", "mosec", "bentoml", "litserve")
ROWS = (
    *("predict", "int8", "phone", "latency", "default", "accuracy"),
    *("rectify", "tensors", "fit", "stream"),
)
CORES = available_cores()
UPDATES_A_SECOND = 10

Results = dict[str, Result]


def settings(peer: str, connections: int) -> list[dict[str, int]]:
    """A worker a core or one for all cores, each with and without batching."""
    batches = [1] if peer == "fastapi" or connections == 1 else [1, connections // CORES or 1]
    shapes = dict.fromkeys([(CORES, 1), (1, CORES)])
    return [{"workers": w, "threads": t, "batch": batch} for w, t in shapes for batch in batches]


def report(title: str, ours: Results, peers: Results, rows: int = 1) -> None:
    best_rate = max((result.rate for result in peers.values()), default=np.nan)
    best_p50 = min((result.p50 for result in peers.values()), default=np.nan)
    unit = "Requests/s" if rows == 1 else "Rows/s"
    print_header(title, unit, "× best peer", "p50 ms", "× best peer", "p99 ms", "MB", "Errors")
    for name, (rate, p50, p99, errors, memory) in (ours | peers).items():
        speed = f"{rate * rows:,.1f}", f"{rate / best_rate:.2f}"
        latency = f"{p50:.2f}", f"{p50 / best_p50:.2f}", f"{p99:.2f}"
        print_row(name, *speed, *latency, f"{memory:.0f}", errors)


def described(peer: str, setting: dict[str, int]) -> str:
    return f"{peer} ({', '.join(f'{name} {value}' for name, value in setting.items())})"


def photo_task(bundle: Path, int8: bool) -> dict[str, Any]:
    """What a peer needs to run this bundle's CNN."""
    backbone = Bundle.load(bundle).backbone
    assert backbone
    graph = str(backbone.path if int8 else backbone.float32_path)
    return {
        "task": "predict",
        "graph": graph,
        **backbone.spec.preprocessing.model_dump(mode="json"),
    }


def upload(server: Server, route: str, paths: list[Path], **fields: Any) -> dict[str, Any]:
    files = [("file", path.read_bytes()) for path in paths]
    return server.http.post(route, files=files, data=fields, timeout=600).raise_for_status().json()


class Benchmark:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch = args, scratch
        self.data = Workloads(args.photos, args.work or scratch)

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    @contextmanager
    def taught_photos(self, bundle: Path, *options: object) -> Iterator[Server]:
        with Server(bundle, self.folder(), None, *options) as server:
            paths = self.data.to_teach[:200]
            upload(server, "/partial-fit", paths, label=[path.parent.name for path in paths])
            yield server

    def peer(self, peer: str, config: dict[str, Any]) -> Peer:
        return Peer(self.args.peer_python, f"with_{peer}", self.folder(), **config)

    def best_setting(self, peer: str, load: Load, config: dict[str, Any]) -> tuple[dict, Result]:
        trials = []
        for setting in settings(peer, load.connections):
            with self.peer(peer, config | setting) as server:
                trials.append((setting, under_load(server, load, self.args.seconds)))
        return max(trials, key=lambda trial: (not trial[1].errors, trial[1].rate))

    def best(self, peer: str, load: Load, note: str = "", **config: Any) -> Results:
        setting, result = self.best_setting(peer, load, config)
        return {described(peer + note, setting): result}

    def on_photos(
        self, title: str, bundle: Path, photos: list[bytes], connections: int, peers: list[str]
    ) -> None:
        ours, theirs, load = {}, {}, photo_load(photos, connections)
        for workers in dict.fromkeys((1, min(CORES, connections))):
            with self.taught_photos(bundle, "--workers", workers) as server:
                ours[f"elmserve (workers {workers})"] = under_load(server, load, self.args.seconds)
        for peer in peers:
            load = photo_load(photos, connections, as_json=peer in ("bentoml", "litserve"))
            theirs |= self.best(peer, load, ", float32", **photo_task(bundle, int8=False))
        report(title, ours, theirs)

    def among(self, *peers: str) -> list[str]:
        return [peer for peer in self.args.peers if peer in peers]

    def predict(self) -> None:
        data = self.data
        self.on_photos(
            "ResNet-18, 16 connections", data.resnet, data.web_photos, 16, self.args.peers
        )

    def int8(self) -> None:
        """The gap here is smaller than a machine's drift, so the servers take turns."""
        bundle, load = self.data.resnet, photo_load(self.data.web_photos, 16)
        config = photo_task(bundle, int8=True)
        chosen = {p: self.best_setting(p, load, config)[0] for p in self.among("fastapi", "mosec")}
        with ExitStack() as stack:
            servers: dict[str, Process] = {
                "elmserve": stack.enter_context(self.taught_photos(bundle))
            }
            for peer, setting in chosen.items():
                servers[described(peer, setting)] = stack.enter_context(
                    self.peer(peer, config | setting)
                )
            results = in_turns(servers, load, self.args.seconds)
        report("ResNet-18, peers given our graph", {"elmserve": results.pop("elmserve")}, results)

    def phone(self) -> None:
        photos = self.data.phone_photos
        title = f"ResNet-18, 12 MP photos of {np.mean([*map(len, photos)]) / 1e6:.1f} MB"
        self.on_photos(title, self.data.resnet, photos, 16, self.args.peers)

    def latency(self) -> None:
        data = self.data
        self.on_photos(
            "ResNet-18, one connection", data.resnet, data.web_photos, 1, self.args.peers
        )

    def default(self) -> None:
        data, title = self.data, "The default bundle, 16 connections"
        self.on_photos(title, data.default, data.web_photos, 16, self.among("fastapi"))

    def accuracy(self) -> None:
        """What the served precision costs, on photos that neither calibration nor teaching saw."""
        paths = self.data.to_test[:1000]
        truth = np.array([path.parent.name for path in paths])

        def labels(bundle: Path) -> list[np.ndarray]:
            with self.taught_photos(bundle) as server:
                replies = [upload(server, f"/predict?head={h}", paths) for h in ("elm", "cnn")]
            return [np.array([p["label"] for p in reply["predictions"]]) for reply in replies]

        print_header(f"{len(paths)} photos", "Taught, served", "Taught, float32", "Same CNN label")
        for name, bundle in (("ResNet-18", self.data.resnet), ("Default", self.data.default)):
            (taught, cnn), (exact, exact_cnn) = labels(bundle), labels(self.data.in_float32(bundle))
            matches = taught == truth, exact == truth, cnn == exact_cnn
            print_row(name, *(f"{same.mean():.1%}" for same in matches))

    def on_logits(self, load: Load) -> tuple[Results, dict[str, Any]]:
        """Our results, and the settings of a peer whose rectifier is as wide."""
        results, (logits, labels) = {}, self.data.logits(2000)
        for workers in dict.fromkeys((1, CORES)):
            options = "--workers", workers
            with Server(self.data.vectors_only, self.folder(), None, *options) as server:
                lesson = to_json(logits=logits, labels=labels)
                server.http.post("/partial-fit", content=lesson).raise_for_status()
                hidden = server.http.get("/model").json()["rectifier"]["hidden"]
                results[f"elmserve (workers {workers})"] = under_load(
                    server, load, self.args.seconds
                )
        return results, {"task": "rectify", "columns": COLUMNS, "hidden": hidden}

    def rectify(self) -> None:
        load = Load("/rectify", [to_json(logits=self.data.logits(1)[0]) for _ in range(100)], 32)
        (ours, config), theirs = self.on_logits(load), {}
        for peer in self.args.peers:
            theirs |= self.best(peer, load, **config)
        report("One row of 100 logits, 32 connections", ours, theirs)

    def tensors(self) -> None:
        logits, _ = self.data.logits(256)
        ours, config = self.on_logits(tensor_load(logits, 32))
        for path, library in (("/rectify-standard", "its own JSON"), ("/rectify", "orjson")):
            for peer in self.among("fastapi"):
                theirs = self.best(peer, Load(path, [to_json(logits=logits)], 32), **config)
                report(f"256 binary rows, against FastAPI with {library}", ours, theirs, 256)

    def fit(self) -> None:
        """Each on a Redis of its own, with `appendfsync always`."""
        for rows in (1, 32):
            bodies = [self.data.lesson(rows) for _ in range(self.args.calls)]
            with (
                RedisServer(self.folder()) as redis,
                Server(self.data.vectors_only, self.folder(), redis.url) as server,
            ):
                width = server.http.get("/model").json()["hidden"]
                ours = {"elmserve": one_by_one(server, "/partial-fit", bodies)}
            config = {"width": width, "features": FEATURES, "columns": COLUMNS, "threads": CORES}
            with (
                RedisServer(self.folder()) as redis,
                Peer(
                    self.args.peer_python, "whole_state", self.folder(), store=redis.url, **config
                ) as peer,
            ):
                theirs = {"β and K in Redis": one_by_one(peer, "/partial-fit", bodies)}
            report(f"/partial-fit, batches of {rows}, K {width:,} wide", ours, theirs)

    def stream(self) -> None:
        print_header("/predict beside 10 updates/s", "Updates/s", "p50 ms", "p99 ms", "× idle p99")
        photos = self.data.to_teach
        updates: dict[str, Callable[[Server, int], object]] = {
            "no updates": lambda server, n: None,
            "32 feature rows each": lambda server, n: server.http.post(
                "/partial-fit", content=self.data.lesson(32)
            ).raise_for_status(),
            "one photo each": lambda server, n: upload(
                server, "/partial-fit", [path := photos[n % len(photos)]], label=path.parent.name
            ),
        }
        for connections in (1, 16):
            load, idle = photo_load(self.data.web_photos, connections), None
            for name, update in updates.items():
                with self.taught_photos(self.data.resnet) as server, paced(server, update) as rate:
                    result = under_load(server, load, self.args.seconds)
                    sent = rate() if idle else 0
                idle = idle or result.p99
                figures = sent, result.p50, result.p99, result.p99 / idle
                print_row(f"{connections} at a time, {name}", *(f"{x:.2f}" for x in figures))


@contextmanager
def paced(server: Server, update: Callable[[Server, int], object]) -> Iterator[Callable[[], float]]:
    """Sends updates on a schedule, slow replies or not. Yields what tells the rate answered."""
    stop, began = threading.Event(), time.monotonic()
    sent: list[Future] = []

    def send() -> None:
        while not stop.wait(max(0, began + len(sent) / UPDATES_A_SECOND - time.monotonic())):
            sent.append(pool.submit(update, server, len(sent)))

    with ThreadPoolExecutor(UPDATES_A_SECOND) as pool:
        sender = pool.submit(send)
        try:
            yield lambda: sum(reply.done() for reply in sent) / (time.monotonic() - began)
        finally:
            stop.set()
        sender.result()
    for reply in sent:
        reply.result()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("photos", type=Path)
    add("--peer-python", type=Path, required=True, help="with benchmarks/requirements.txt")
    add("--rows", nargs="+", choices=ROWS, default=ROWS)
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    add("--seconds", type=int, default=10, help="of each run under load")
    add("--calls", type=int, default=200, help="of each /partial-fit run")
    add("--work", type=Path, help="keeps the bundles between runs")
    args = parser.parse_args()
    if args.work:
        args.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(args, Path(scratch))
        for row in args.rows:
            getattr(benchmark, row)()


if __name__ == "__main__":
    main()
