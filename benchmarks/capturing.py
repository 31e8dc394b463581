"""What keeping live predictions costs /predict: its rate with the `inbox` setting off and on."""

import argparse
import tempfile
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from benchmarks.load import Load, Result, in_turns, under_load
from benchmarks.markdown import print_header, print_row
from benchmarks.workloads import photo_load, to_json
from elmserve import Client
from elmserve.home import default_bundle
from elmserve_service.examples.inbox import MOST_CAPTURED
from tests.processes import Server

TAUGHT = 40
# More than the inbox holds, so that trimming is timed too.
ITEMS = 2 * MOST_CAPTURED


def loads(photos: list[bytes], features: np.ndarray) -> dict[str, Load]:
    # Bytes after its end make a JPEG another item.
    files = [photo + b"%d" % n for n, photo in enumerate(islice(cycle(photos), ITEMS))]
    rng = np.random.default_rng(0)
    rows = rng.choice(features, 5 * ITEMS) * rng.uniform(0.9, 1.1, (5 * ITEMS, 1)).astype("f4")
    single = [to_json(features=row[None]) for row in rows[:ITEMS]]
    batches = [to_json(features=part) for part in rows.reshape(-1, 100, rows.shape[1])]
    return {
        "A photo, 1 connection": photo_load(files, 1),
        "A photo, 16 connections": photo_load(files, 16),
        "A feature row, 1 connection": Load("/predict", single, 1),
        "A feature row, 32 connections": Load("/predict", single, 32),
        "100 feature rows, 4 connections": Load("/predict", batches, 4),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="class folders of .jpg photos")
    parser.add_argument("--bundle", type=Path, help="default: the default bundle")
    parser.add_argument("--seconds", type=int, default=10, help="over 5, to include trimming")
    parser.add_argument("--turns", type=int, default=2)
    args = parser.parse_args()
    paths = np.random.default_rng(0).permutation(sorted(args.photos.glob("*/*.jpg")))[:100]
    photos = [path.read_bytes() for path in paths]
    with (
        tempfile.TemporaryDirectory() as home,
        Server(args.bundle or default_bundle(), home) as server,
        Client(server.url) as client,
    ):
        client.partial_fit(photos[:TAUGHT], [path.parent.name for path in paths[:TAUGHT]])
        features = [own.features for own in client.predict(photos, return_features=True)]

        def trial(load: Load, setting: str) -> Result:
            client.delete_examples(inbox=True)
            client.configure(inbox=setting)
            return under_load(server, load, args.seconds)

        print_header("Requests a second", "`off`", "`all`", "Cost", "In the inbox", "Errors")
        for name, load in loads(photos, np.array(features, np.float32)).items():
            trials = {setting: partial(trial, load, setting) for setting in ("off", "all")}
            off, on = in_turns(trials, args.turns).values()
            kept = client.examples(inbox=True, limit=1).total
            rates = f"{off.rate:,.1f}", f"{on.rate:,.1f}", f"{1 - on.rate / off.rate:.1%}"
            print_row(name, *rates, f"{kept:,}", off.errors + on.errors)


if __name__ == "__main__":
    main()
