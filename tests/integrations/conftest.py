import hashlib
import re
from importlib import import_module
from pathlib import Path
from urllib.parse import parse_qs

import huggingface_hub
import pytest
from huggingface_hub.utils import _http

STORED = Path(__file__).parents[1] / "stored/format-2"
httpx = import_module("httpx" if huggingface_hub.__version__.startswith("1.") else "httpx2")  # The client's own.


class Hub:
    """Answers the real client in place of the network. `folders` maps (name, revision) to a local folder."""

    def __init__(self):
        self.folders, self.requests, self.fetched, self.down = {}, [], [], False
        self.refuse = lambda request: None  # It may give the headers of a 429.

    def add(self, name, folder, revision="main"):
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        self.folders[name, revision] = self.folders[name, commit] = folder, commit
        return commit

    def answer(self, request):
        self.requests.append(request)
        if self.down:
            raise httpx.ConnectError("no route to the Hub")
        if (headers := self.refuse(request)) is not None:
            return httpx.Response(429, headers=headers)
        owner, name, *rest = re.sub(r"^(/api)?(/models|/datasets)?", "", request.url.path).strip("/").split("/")
        action, revision, *path = rest or ["revision", "main"]
        if not (found := self.folders.get((f"{owner}/{name}", revision))):
            return httpx.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        folder, commit = found
        files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        tags = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        if action == "revision":
            siblings = [{"rfilename": file} for file in files]
            return httpx.Response(200, json={"id": f"{owner}/{name}", "sha": commit, "siblings": siblings})
        entries = [{"type": "file", "path": file, "size": len(files[file]), "oid": tags[file]} for file in files]
        if action == "tree" and not path:
            return httpx.Response(200, json=entries)
        if action == "paths-info":
            wanted = parse_qs(request.read().decode())["paths"]
            return httpx.Response(200, json=[entry for entry in entries if entry["path"] in wanted])
        if (file := "/".join(path)) not in files:
            return httpx.Response(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        start, end = map(int, request.headers.get("range", f"bytes=0-{len(files[file])}")[6:].split("-"))
        self.fetched += [file] * (request.method == "GET")
        headers = {"X-Repo-Commit": commit, "ETag": tags[file]}
        return httpx.Response(200, headers=headers, content=files[file][start : end + 1])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(hub.answer)))
    yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)
