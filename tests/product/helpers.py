import shutil
from pathlib import Path

import pytest

from tests.cnn import photo

ROOT = Path(__file__).parents[2]
KEY = "a-key-for-tests"
NAMES = ("rose", "tulip", "daisy")


def photos(each, kinds=2, first_seed=0):
    """(images, labels), class by class."""
    pairs = [(kind, first_seed + seed) for kind in range(kinds) for seed in range(each)]
    return [photo(*pair) for pair in pairs], [NAMES[kind] for kind, _ in pairs]


def class_folders(root, each, kinds=2, first_seed=0):
    for number, (image, label) in enumerate(zip(*photos(each, kinds, first_seed), strict=True)):
        (root / label).mkdir(parents=True, exist_ok=True)
        (root / label / f"{number}.jpg").write_bytes(image)
    return root


def program(name):
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    if not path:
        pytest.skip(f"{name} is not installed (on Debian: apt-get install {name})")
    return path
