"""Kept predictions wait for a label, and change no model until they get one."""

import pytest

from elmserve_service.examples import allowance, inbox
from tests.cnn import FEATURES
from tests.processes import eventually
from tests.service.helpers import (
    NAMES,
    ok,
    parts,
    photos,
    refused,
    serving,
    small_bundle,
    teach,
    vectors,
)

IMAGES, LABELS = photos(3)


@pytest.fixture(autouse=True)
def time_to_spare(monkeypatch):
    monkeypatch.setattr(allowance, "MOST_SAVED_SECONDS", 1e6)


def keep(client, images=IMAGES):
    return [
        own["id"]
        for own in ok(client.post("/predict?keep=true", files=parts(images)))["predictions"]
    ]


def waiting(client):
    return ok(client.get("/examples?inbox=true"))["examples"]


def test_it_works_before_the_model_can_predict(tmp_path):
    with serving(small_bundle(tmp_path / "bundle"), tmp_path) as client:
        reply = ok(client.post("/predict?keep=true", json={"features": vectors(1)[0]}))
        assert [own["label"] for own in reply["predictions"]] == [None] * 3
        assert {own["id"] for own in reply["predictions"]} == {own["id"] for own in waiting(client)}
        refused(
            client.post("/predict?keep=true", json={"features": [[1] * (FEATURES + 1)]}),
            422,
            "values",
            0,
        )


def test_it_makes_no_version_and_outlives_a_restart(bundle, tmp_path, store_url):
    with serving(bundle, tmp_path, store=store_url) as client:
        ok(client.post("/partial-fit", files=parts(photos(4, 50)[0]), data={"label": photos(4)[1]}))
        assert keep(client) == keep(client)
    with serving(bundle, tmp_path, store=store_url) as client:
        assert ok(client.get("/model"))["version"] == 1
        items = waiting(client)[::-1]
        assert [(own["label"], own["pseudo"], own["has_image"]) for own in items] == [
            (None, False, True)
        ] * 9
        assert [own["suggested"] for own in items] == LABELS
        assert client.get(f"/examples/{items[0]['id']}/image").is_success
        assert len(ok(client.get("/examples?order=useful"))["examples"]) == 9


def test_a_label_teaches_an_item_as_an_upload_would_and_undo_puts_it_back(bundle, tmp_path):
    probes = parts(photos(2, 100)[0])
    with serving(bundle, tmp_path / "a") as labeled, serving(bundle, tmp_path / "b") as uploaded:
        ids = keep(labeled)
        for kind, name in enumerate(NAMES):
            change = ok(labeled.patch("/examples", json={"ids": ids[kind::3], "label": name}))
            ok(uploaded.post("/partial-fit", files=parts(IMAGES[kind::3]), data={"label": name}))
        first, second = (
            [own["confidence"] for own in ok(client.post("/predict", files=probes))["predictions"]]
            for client in (labeled, uploaded)
        )
        assert first == pytest.approx(second, abs=1e-3)
        assert waiting(labeled) == []
        ok(labeled.delete(f"/updates/{change['update_id']}"))
        assert {(own["id"], own["pseudo"]) for own in waiting(labeled)} == {
            (name, False) for name in ids[2::3]
        }


def test_an_erased_example_does_not_come_back_from_the_inbox(client):
    ids = keep(client)
    ok(client.patch("/examples", json={"ids": ids[:2], "label": "rose"}))
    assert ok(client.delete(f"/examples/{ids[0]}"))["deleted"] == 1
    ok(client.delete("/classes/rose"))
    assert ok(client.delete(f"/examples/{ids[2]}")) == {"version": 3, "deleted": 1}
    assert {own["id"] for own in ok(client.get("/examples"))["examples"]} == set(ids[3:])


def test_the_setting_keeps_live_predictions(client):
    teach(client, each=20)
    rows = {"features": [vectors(1, 5)[0][0], [1] * FEATURES]}
    for setting, kept in (
        ("off", [False, False]),
        ("uncertain", [False, True]),
        ("all", [True, True]),
    ):
        ok(client.patch("/model", json={"inbox": setting}))
        assert [
            "id" in own for own in ok(client.post("/predict", json=rows))["predictions"]
        ] == kept
        assert len(waiting(client)) == sum(kept)


def test_labels_of_picked_items_are_corrections(client):
    teach(client, each=20)
    ok(client.patch("/model", json={"inbox": "uncertain"}))
    doubtful = ok(client.post("/predict", json={"features": [1] * FEATURES}))["predictions"][0][
        "id"
    ]
    fair, picked = keep(client, IMAGES[:2])
    for name, said, expected in (
        (doubtful, False, True),
        (fair, False, False),
        (picked, True, True),
    ):
        ok(client.patch(f"/examples/{name}", json={"label": "rose", "correction": said}))
        assert ok(client.get(f"/examples/{name}"))["correction"] is expected


def test_captured_items_make_way_and_asked_ones_never_do(client, monkeypatch):
    monkeypatch.setattr(inbox, "MOST_ASKED", 3)
    monkeypatch.setattr(inbox, "MOST_CAPTURED", 2)
    asked = keep(client, IMAGES[:3])
    refused(client.post("/predict?keep=true", content=IMAGES[3]), 409, "inbox is full")
    ok(client.patch("/model", json={"inbox": "all"}))
    live = [
        ok(client.post("/predict", content=image))["predictions"][0]["id"] for image in IMAGES[3:]
    ]
    eventually(lambda: {own["id"] for own in waiting(client)} == {*asked, *live[-2:]})


def test_an_item_that_is_kept_again_stays_as_it_was(bundle, tmp_path, store_url):
    with (
        serving(bundle, tmp_path / "a", store=store_url) as first,
        serving(bundle, tmp_path / "b", store=store_url) as second,
    ):
        ok(first.post("/predict?keep=true&source=door", content=IMAGES[0]))
        before = waiting(second)
        ok(second.post("/predict?keep=true&source=gate", content=IMAGES[0]))
        assert waiting(second) == waiting(first) == before
        assert first.get(f"/examples/{before[0]['id']}/image").is_success


def test_a_captured_item_that_is_then_asked_for_never_makes_way(client, monkeypatch):
    monkeypatch.setattr(inbox, "MOST_CAPTURED", 1)
    teach(client)
    ok(client.patch("/model", json={"inbox": "all"}))
    ok(client.post("/predict", content=IMAGES[0]))
    assert len(waiting(client)) == 1
    (asked,) = keep(client, IMAGES[:1])
    live = [
        ok(client.post("/predict", content=image))["predictions"][0]["id"] for image in IMAGES[:3]
    ]
    eventually(lambda: {own["id"] for own in waiting(client)} == {asked, live[-1]})


def test_repeats_take_no_room(client, monkeypatch):
    monkeypatch.setattr(inbox, "MOST_ASKED", 3)
    for images in (IMAGES[:2], IMAGES[:2], IMAGES[2:3], IMAGES[:3]):
        keep(client, images)
    assert len(waiting(client)) == 3
