import re

import numpy as np
import pytest

from elmserve.cli import main
from tests.cnn import FEATURES, photo
from tests.product.helpers import KEY, class_folders


@pytest.fixture
def teach(client, server, monkeypatch):
    monkeypatch.setenv("ELMSERVE_API_KEY", KEY)
    return lambda *words: main(["teach", *map(str, words), "--url", server.url])


def test_batches_mix_the_classes(teach, client, tmp_path, capsys):
    teach(class_folders(tmp_path, each=48))
    assert client.model().counts == {"rose": 48, "tulip": 48}
    assert all(len(update.classes) == 2 for update in client.updates(3))
    assert capsys.readouterr().out.startswith("96 learned.")


def test_damaged_images_are_named_and_the_rest_learned_once(teach, client, tmp_path, capsys):
    for file in class_folders(tmp_path, each=4).glob("*/*"):
        file.write_bytes(file.read_bytes() + bytes(300_000))  # so that the batch is split
    (tmp_path / "rose" / "cut.jpg").write_bytes(photo(0, 9)[:900])
    (tmp_path / "tulip" / "huge.jpg").write_bytes(bytes(2**20))
    teach(tmp_path)
    printed = capsys.readouterr()
    assert client.model().counts == {"rose": 4, "tulip": 4}
    assert printed.out.startswith("8 learned, 2 refused.")
    assert "cut.jpg" in printed.err
    assert "huge.jpg" in printed.err


def test_unlabeled_images_come_after_the_labeled(teach, client, tmp_path, capsys):
    class_folders(tmp_path / "more", each=10, first_seed=100)
    teach(class_folders(tmp_path / "photos", each=16), "--unlabeled", tmp_path / "more")
    counts = {outcome: int(n) for n, outcome in re.findall(r"(\d+) (\w+)", capsys.readouterr().out)}
    assert counts.get("pseudo", 0) + counts.get("left", 0) == 20
    first = [update for update in client.updates() if update.undoable][-1]
    assert (first.learned, first.pseudo_labeled, first.skipped) == (32, 0, 0)


def test_vectors_of_the_wrong_width_stop_the_command(teach, client, tmp_path):
    rows = np.random.default_rng(0).normal(size=(6, FEATURES))
    np.savez(tmp_path / "narrow.npz", x_train=rows[:, 1:], y_train=[0, 1] * 3)
    np.savez(tmp_path / "right.npz", x_train=rows, y_train=[0, 1] * 3, classes=["on", "off"])
    with pytest.raises(SystemExit, match=str(FEATURES)):
        teach(tmp_path / "narrow.npz")
    teach(tmp_path / "right.npz")
    assert client.model().counts == {"on": 3, "off": 3}
