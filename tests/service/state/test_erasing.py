"""Once an example is erased, none of its bytes stays in the store or reaches an export."""

from contextlib import closing

import numpy as np
import pytest

from elmserve_models.bundle import Bundle
from elmserve_models.online.records import text_key
from elmserve_service.examples.inbox import Arrival
from elmserve_service.examples.selection import Filter
from elmserve_service.state.log import snapshots
from tests.formats.fixtures import FORMAT_1, install
from tests.processes import Server, eventually
from tests.service.state.helpers import RawStore, teach_marked, teach_photos
from tests.service.state.worker import Worker

PIECE = 16  # bytes: a page's end may cut a value anywhere


def traces(learner, ids):
    """All that is stored of these examples, with the hidden rows that they put in K."""
    model, found = learner.state.online["head"], []
    for example in model.examples.examples(map(text_key, ids)).values():
        found.append(example.id.encode())
        for teaching in example.teachings:
            found += [text.encode() for text in (teaching.source, teaching.name) if text]
            for name, value in zip(teaching.blobs, learner.blobs.get(teaching.blobs), strict=True):
                if name != teaching.picture:
                    row = model.head.layer.precise(learner.blobs.vectors([name]).astype(float))
                    found += pieces(row[row != 0].tobytes())
                found += pieces(value) if name != teaching.picture else pieces(value[-256:])
    return found


def pieces(value):
    cut = (value[start : start + PIECE] for start in range(0, len(value) - PIECE + 1, PIECE))
    return [piece for piece in cut if piece.count(0) < 4][::3]


def left_in(data, wanted):
    return [trace for trace in wanted if trace in data]


def exported_bytes(learner, out, until=None):
    return b"".join(file.read_bytes() for file in learner.export(out, until).path.iterdir())


@pytest.mark.parametrize("migrated", [False, True])
def test_no_byte_stays_after_many_pages_have_moved(start, store_url, bundle, tmp_path, migrated):
    if migrated:
        install(FORMAT_1, store_url)
        bundle = Bundle.load(FORMAT_1 / "bundle")
    learner, raw = start(store_url, bundle=bundle), RawStore(store_url, bundle.id)
    doomed = []
    for seed in range(0, 24, 3):
        doomed += teach_marked(learner, seed, 2, "doomed", mixed=seed % 2)
        kept = teach_marked(learner, seed + 1, 20, "kept")
        learner.erase(teach_marked(learner, seed + 2, 20, "churn") and Filter(source="from-churn"))
    learner.relabel(doomed[:3], "class 2")
    snapshots.save(learner.store, learner.state)
    if migrated:
        table = learner.state.online["head"].examples
        old = [name for row in range(len(table)) if (name := table.example(row).id)[0] == "v"]
        doomed += old
    wanted = traces(learner, doomed)
    assert len(left_in(raw.everything(), wanted)) > len(wanted) / 4

    learner.erase(Filter(id=doomed))
    assert left_in(exported_bytes(learner, tmp_path / "export"), wanted) == []
    eventually(lambda: not left_in(raw.everything(), wanted), 20)
    assert left_in(raw.everything(), traces(learner, kept))


def test_a_mixture_goes_with_either_of_its_examples(start, store_url, bundle, tmp_path):
    learner, raw = start(store_url), RawStore(store_url, bundle.id)
    first, second = teach_marked(learner, 0, 2, "pair", mixed=True)
    (partner,) = learner.state.online["head"].examples.examples([text_key(second)]).values()
    wanted = pieces(*learner.blobs.get([partner.teachings[0].second_blob]))
    assert left_in(raw.everything(), wanted)
    learner.erase(first)
    assert left_in(exported_bytes(learner, tmp_path / "export"), wanted) == []
    eventually(lambda: not left_in(raw.everything(), wanted), 20)


def test_a_deleted_class_leaves_no_byte_even_in_an_export_of_an_earlier_version(
    start, store_url, bundle, tmp_path
):
    learner, raw = start(store_url), RawStore(store_url, bundle.id)
    teach_marked(learner, 0, 6, "kept")
    doomed = teach_marked(learner, 1, 6, "doomed")
    version, wanted = learner.relabel(doomed, "unwanted"), traces(learner, doomed)
    assert left_in(exported_bytes(learner, tmp_path / "before"), wanted)
    learner.retire("unwanted")
    assert left_in(exported_bytes(learner, tmp_path / "after", version), wanted) == []
    eventually(lambda: not left_in(raw.everything(), wanted), 20)


def test_an_inbox_item_leaves_no_byte(start, store_url, bundle):
    learner, raw, rng = start(store_url), RawStore(store_url, bundle.id), np.random.default_rng(0)
    items = [
        Arrival(
            rng.bytes(16).hex(), rng.normal(size=8), "none", rng.bytes(400), None, None, True, False
        )
        for _ in range(600)
    ]
    for first in range(0, len(items), 20):
        learner.inbox.keep(items[first : first + 20])
    wanted = [trace for item in items[::2] for trace in (item.id.encode(), item.picture[:PIECE])]
    assert left_in(raw.everything(), wanted)
    # SQLite leaves a name behind only now and then, so the search below would seldom show it.
    assert left_in("".join(learner.blobs.aside.names("")).encode(), wanted) == []
    for first in range(0, len(items), 100):
        learner.erase(Filter(id=[item.id for item in items[first : first + 100 : 2]]))
    eventually(lambda: not left_in(raw.everything(), wanted), 20)


def test_an_inbox_item_that_two_workers_kept_leaves_no_byte(start, store_url, bundle):
    workers, raw = [start(store_url, idle=True) for _ in "ab"], RawStore(store_url, bundle.id)
    pictures = [np.random.default_rng(seed).bytes(400) for seed in range(2)]
    for worker, picture in zip(workers, pictures, strict=True):
        worker.inbox.keep([Arrival("twice", np.ones(8), "none", picture, None, None, True, False)])
    wanted = [picture[:PIECE] for picture in pictures]
    assert left_in(raw.everything(), wanted) == wanted

    workers[0].erase("twice")
    start(store_url)
    eventually(lambda: not left_in(raw.everything(), wanted), 20)


def test_another_worker_finishes_for_one_that_is_killed_at_once(
    start, store_url, cnn_bundle, tmp_path
):
    raw = RawStore(store_url, cnn_bundle.id)
    with Server(cnn_bundle.path, tmp_path, store_url) as server:
        teach_photos(server, {"stays": (0, 0), "too": (1, 0)}).raise_for_status()
        teach_photos(
            server, {"a-doomed-photo": (1, 1)}, source="a-doomed-camera"
        ).raise_for_status()
        with closing(Worker(cnn_bundle, store_url, tmp_path).start(idle=True)) as reader:
            wanted = traces(reader, ["a-doomed-photo"])
        assert b"a-doomed-photo.upload" in left_in(raw.everything(), wanted)
        server.http.delete("/examples/a-doomed-photo").raise_for_status()
    start(store_url, bundle=cnn_bundle)
    eventually(lambda: not left_in(raw.everything(), wanted), 20)
