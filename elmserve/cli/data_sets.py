"""torchvision's data sets by name, kept in the home folder."""

from pathlib import Path

from elmserve.home import home
from training.data import Split
from training.sets import ImageSet

NAMES = ("cifar10", "cifar100", "svhn", "mnist", "caltech256")


def is_data_set(data: Path) -> bool:
    return str(data) in NAMES and not data.exists()


def load_data_set(name: str, split: Split) -> ImageSet:
    from training.benchmark_sets import load_torchvision

    return load_torchvision(name, home() / "data", split)
