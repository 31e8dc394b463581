"""What `--self-train` gains over the labels alone, with default settings, on class folders.

The test images are the same for every seed. Each seed draws its labels and its unlabeled pool from
the others.
"""

import argparse
import csv
import json
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.markdown import print_header, print_row
from benchmarks.recipe_runs import elmserve
from elmserve import Client
from elmserve.home import default_bundle
from elmserve_training.data.load import find_images
from elmserve_training.evaluate.evaluation import Answers
from tests.processes import Server

SKEW = 0.5  # each class keeps this share of the images that the one before it keeps
FOREIGN_SHARE = 0.3


def write_list(path: Path, labeled: list[Path], unlabeled: list[Path]) -> Path:
    rows = [(image, image.parent.name) for image in labeled] + [(image, "") for image in unlabeled]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "label"), *rows])
    return path


def draw(images: list[Path], args: argparse.Namespace, seed: int) -> tuple[list[Path], list[Path]]:
    rng = np.random.default_rng([seed, 1])
    classes = rng.permutation(sorted({image.parent.name for image in images})).tolist()
    images = rng.permutation(images).tolist()
    by_class = [[image for image in images if image.parent.name == name] for name in classes]
    labeled = [image for members in by_class for image in members[: args.labels]]
    pool = [image for image in images if image not in labeled]
    if args.unbalanced:
        pool = [image for image in pool if rng.random() < SKEW ** classes.index(image.parent.name)]
    foreign = find_images(args.foreign.resolve()) if args.foreign else []
    foreign = rng.permutation(foreign)[: round(FOREIGN_SHARE * args.pool)].tolist()
    return labeled, pool[: args.pool - len(foreign)] + foreign


class Trial:
    """One seed's labels, pool and test images. Each comparison gives a row of the table."""

    def __init__(
        self, images: list[Path], args: argparse.Namespace, seed: int, scratch: Path
    ) -> None:
        self.labeled, self.pool = draw(images[args.test :], args, seed)
        self.test, self.scratch = images[: args.test], scratch
        self.options = "--seed", seed, "--device", args.device

    def offline(self) -> list[float]:
        test = write_list(self.scratch / "scored.csv", self.test, [])

        def scores(bundle: Path) -> list[float]:
            head = json.loads(elmserve("evaluate", bundle, test, "--json"))["heads"]["elm"]
            return [100 * head["accuracy"], 100 * head["calibration_error"]]

        alone, tuned = self.scratch / "alone", self.scratch / "tuned"
        labels = write_list(self.scratch / "labels.csv", self.labeled, [])
        elmserve("train", labels, "--out", alone, *self.options)
        run = self._self_train(write_list(self.scratch / "all.csv", self.labeled, self.pool), tuned)
        return row(scores(alone), scores(tuned), run)

    def live(self) -> list[float]:
        """A served model, with the pool in its inbox, before and after pull, train and switch."""
        home, pulled = self.scratch / "home", self.scratch / "pulled"
        with Server(default_bundle(), home) as server, Client(server.url) as client:

            def scores() -> list[float]:
                replies = client.predict(self.test)
                names = [image.parent.name for image in self.test], [own.label for own in replies]
                classes, (truth, predicted) = np.unique(names, return_inverse=True)
                confidence = np.array([own.confidence for own in replies])
                answers = Answers(tuple(classes), truth, predicted, confidence)
                return [100 * answers.accuracy, 100 * answers.calibration_error]

            client.partial_fit(self.labeled, [image.parent.name for image in self.labeled])
            client.predict(self.pool, keep=True)
            before = scores()
            elmserve("pull", "--url", server.url, "--out", pulled)
            run = self._self_train(pulled, home / "bundles" / "tuned")
            elmserve("switch", "tuned", "--url", server.url)
            return row(before, scores(), run)

    def _self_train(self, data: Path, out: Path) -> list[float]:
        start = time.perf_counter()
        said = elmserve("train", data, "--out", out, "--self-train", *self.options)
        return [time.perf_counter() - start, "Kept the self-trained" in said]


def row(before: list[float], after: list[float], run: list[float]) -> list[float]:
    return [*before, *after, after[0] - before[0], *run]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("photos", type=Path)
    add("--classes", nargs="+", help="only these folders")
    add("--labels", type=int, default=20, help="a class")
    add("--pool", type=int, default=1000)
    add("--test", type=int, default=800)
    add("--unbalanced", action="store_true", help="halve each class's part of the pool in turn")
    add("--foreign", type=Path, help="other photos, to make up 30%% of the pool")
    add("--live", action="store_true", help="score a served model, before and after a switch")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    images = sorted(find_images(args.photos.resolve()))
    images = [image for image in images if not args.classes or image.parent.name in args.classes]
    images = [images[index] for index in np.random.default_rng(0).permutation(len(images))]
    titles = [f"{name}, {figure}" for name in ("Alone", "Self-trained") for figure in ("%", "ECE")]
    print_header(args.photos.name, *titles, "Gain", "Seconds", "Network kept")
    rows = []
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            trial = Trial(images, args, seed, Path(scratch))
            rows.append(trial.live() if args.live else trial.offline())
        print_row(f"Seed {seed}", *(f"{figure:.1f}" for figure in rows[-1]))
    print_row("Mean", *(f"{figure:.1f}" for figure in np.mean(rows, axis=0)))


if __name__ == "__main__":
    main()
