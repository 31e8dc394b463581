"""Runs the examples as they are written, with a tiny CNN as the default bundle."""

import re
import shlex
import shutil
import subprocess

import pytest

from elmserve.cli import main
from tests.cnn import photo
from tests.processes import Server
from tests.product.helpers import ROOT, class_folders, program


@pytest.fixture(scope="module")
def default_server(bundle, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    shutil.copytree(bundle, home / "default")
    with Server(None, home) as server:
        yield server


@pytest.fixture
def examples(default_server, tmp_path, monkeypatch):
    """Gives a page's code blocks in one language, and a folder with the files that they name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ELMSERVE_HOME", str(default_server.folder))
    class_folders(tmp_path / "photos", each=4)
    for name, kind, seed in [("rose", 0, 50), ("tulip", 1, 50), ("new", 1, 51)]:
        (tmp_path / f"{name}.jpg").write_bytes(photo(kind, seed))

    def blocks(page, language):
        text = (ROOT / page).read_text().replace(":8000", f":{default_server.port}")
        return "".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))

    return blocks


def test_curl_gets_the_replies_that_are_shown(examples):
    program("curl")
    exchanges = re.findall(r"\$ (.*)\n(.*)", examples("README.md", "console"))
    assert len(exchanges) == 3
    for command, shown in exchanges:
        reply = subprocess.check_output(shlex.split(command, comments=True), text=True)
        assert re.fullmatch(re.escape(shown).replace("…", ".*"), reply), reply


@pytest.mark.parametrize("page", ["README.md", "docs/client.md"])
def test_python_examples_find_the_tulip(examples, page, capsys):
    exec(examples(page, "python"), {})
    assert capsys.readouterr().out.startswith("tulip")


def test_commands_teach_train_and_predict(examples, default_server, capsys):
    for line in re.findall(r"^elmserve (.*)", examples("README.md", "sh"), re.MULTILINE):
        words = shlex.split(line, comments=True)
        main([*words, "--url", default_server.url] if words[0] == "teach" else words)
    printed = capsys.readouterr().out
    assert "8 learned" in printed
    assert "new.jpg,tulip," in printed


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\((?!http)([\w./-]+)", page.read_text())
    ]
    assert [link for link in links if not link.exists()] == []
