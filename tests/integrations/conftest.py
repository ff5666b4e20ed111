import hashlib
from importlib import import_module
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub.utils import _http

STORED = Path(__file__).parents[1] / "stored/format-2"
httpx = import_module("httpx" if huggingface_hub.__version__.startswith("1.") else "httpx2")  # The client's own.


class Hub:
    """Answers the real client in place of the network. `folders` maps (name, revision) to a local folder."""

    def __init__(self):
        self.folders, self.requests, self.fetched, self.down = {}, [], [], False

    def add(self, name, folder, revision="main"):
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        self.folders[name, revision] = self.folders[name, commit] = folder, commit
        return commit

    def answer(self, request):
        self.requests.append(request)
        if self.down:
            raise httpx.ConnectError("no route to the Hub")
        owner, name, *rest = request.url.path.removeprefix("/api/models").strip("/").split("/")
        action, revision, *path = rest or ["revision", "main"]
        if not (found := self.folders.get((f"{owner}/{name}", revision))):
            return httpx.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        folder, commit = found
        files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        tags = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        if action == "revision":
            return httpx.Response(200, json={"id": f"{owner}/{name}", "sha": commit})
        if action == "tree":
            entries = [{"type": "file", "path": file, "size": len(files[file]), "oid": tags[file]} for file in files]
            return httpx.Response(200, json=entries)
        file = "/".join(path)
        self.fetched += [file] * (request.method == "GET")
        return httpx.Response(200, headers={"X-Repo-Commit": commit, "ETag": tags[file]}, content=files[file])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(hub.answer)))
    yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)
