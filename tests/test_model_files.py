"""A Hub model that is updated between two of its files, read with the Hub's own client."""

import hashlib
import http.server

import pytest
from huggingface_hub import constants

from tests.loopback import LoopbackServer
from ultrajax.errors import InputError
from ultrajax.model_files import CONFIG, ModelFiles

OLD, NEW, WEIGHTS = "a" * 40, "b" * 40, "model.safetensors"


class Handler(http.server.BaseHTTPRequestHandler):
    """Each file holds its commit and its name. The last of `commits` is `main`."""

    def do_GET(self):
        *_, revision, name = self.path.split("/")
        commit = self.server.commits[-1] if revision == "main" else revision
        body = f"{commit} {name}".encode()
        fault = None if name in (CONFIG, WEIGHTS) else "EntryNotFound"
        fault = fault if commit in self.server.commits else "RevisionNotFound"
        self.send_response(404 if fault else 200)
        self.send_header(
            "X-Error-Code" if fault else "ETag", fault or hashlib.sha1(body).hexdigest()
        )
        self.send_header("X-Repo-Commit", commit)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with LoopbackServer(Handler) as server:
        server.commits, url = [OLD], server.url
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield server


def commit_of(name, files=None):
    return (files or ModelFiles("a/b")).file(name).read_text().split()[0]


def test_a_cached_config_gets_its_own_weights_also_offline(hub, monkeypatch):
    assert commit_of(CONFIG) == OLD
    hub.commits.append(NEW)
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert ModelFiles("a/b").file("absent.json") is None
        assert commit_of(WEIGHTS) == commit_of(CONFIG) == OLD


def test_a_reader_keeps_its_revision_when_another_program_updates_the_cache(hub, tmp_path):
    files = ModelFiles("a/b")
    assert commit_of(CONFIG, files) == OLD
    hub.commits.append(NEW)
    (tmp_path / "models--a--b/refs/main").write_text(NEW)
    assert (commit_of(WEIGHTS, files), commit_of(WEIGHTS)) == (OLD, NEW)


def test_a_revision_that_has_left_the_hub_is_not_taken_for_a_missing_file(hub):
    assert commit_of(CONFIG) == OLD
    hub.commits = [NEW]
    with pytest.raises(InputError, match=rf"{OLD}.*hf download a/b config\.json"):
        commit_of(WEIGHTS)


def test_a_cached_model_is_not_asked_for_an_adapter(hub, monkeypatch):
    ModelFiles("a/b").file(CONFIG)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert not ModelFiles("a/b").has_adapter()
