"""The OpenAPI document tells the truth, and nothing that it describes or forbids gives a 5xx."""

import subprocess
import sys

import pytest

from tests.http.helpers import ok, serving, small_bundle, teach
from tests.processes import Server


def test_every_example_works(bundle, tmp_path):
    """Those with vectors are four wide, so they get a bundle of that width."""
    narrow = small_bundle(tmp_path / "narrow", features=4)
    with serving(bundle, tmp_path / "a") as for_images, serving(narrow, tmp_path / "b") as others:
        paths = ok(others.get("/openapi.json"))["paths"]
        for path in ("/partial-fit", "/predict", "/rectify", "/v2/models/{name}/infer"):
            examples = paths[path]["post"]["requestBody"]["content"]["application/json"]["examples"]
            assert examples
            for name, example in examples.items():
                client = for_images if name in ("images", "classifier") else others
                ok(client.post(path.format(name=name), json=example["value"]))


@pytest.mark.parametrize("path", ["/", "/static/main.js", "/docs"])
def test_pages_may_load_nothing_from_elsewhere(taught, path):
    policy = taught.get(path).headers["content-security-policy"]
    assert policy.startswith("default-src 'self';")
    assert "unsafe" not in policy


def test_schemathesis_finds_no_server_error(bundle, tmp_path):
    with Server(bundle, tmp_path) as server:
        teach(server.http)
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        command += ["--checks", "not_a_server_error,response_schema_conformance"]
        command += ["--phases", "examples,coverage,fuzzing", "--max-examples", "15", "--seed", "1"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
        assert "Traceback" not in server.log
