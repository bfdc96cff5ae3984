"""A Hugging Face Hub on 127.0.0.1, for the real client.

with StandInHub() as hub:       # this process and its children now talk to it, and to no other Hub
    hub.add("org/web", {"data/0.jsonl": b"..."})
    hub.fail("commit", 504, applied=True)
    ...
    hub.files("me/shards"), hub.commits("me/shards"), hub.bytes_sent
"""

import importlib
import os
import shutil
import sys
import tempfile
import threading

from tests.stand_in_hub.repos import Blob, Repo, goes_to_lfs
from tests.stand_in_hub.routes import TOKEN, Limits
from tests.stand_in_hub.server import Fault, make_server

__all__ = ["TOKEN", "StandInHub"]


class StandInHub:
    def __init__(self):
        self.repos, self.faults, self.lock = {}, [], threading.RLock()
        self.pages = {}  # plain files, served under `url`/pages/
        self.fault_headers = {}  # sent with each injected status
        self.limits = Limits()
        self.over_quota = None  # the route that refuses for that reason
        self.reset_counts()

    def reset_counts(self):
        self.requests = []  # route and path
        self.uploads = []  # the SHA-256 of each LFS upload
        self.bytes_sent = 0  # to the Hub, in uploads and commits
        self.bytes_served = 0  # of files' contents

    def __enter__(self):
        self._server, self._home = make_server(self), tempfile.mkdtemp(prefix="stand-in-hub-")
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.cas_url = f"local://{self._home}/cas"  # a folder, which hf_xet writes itself
        self.environment = {
            "HF_ENDPOINT": self.url,
            "HF_HOME": self._home,
            "HF_HUB_CACHE": f"{self._home}/hub",
            "HF_TOKEN": TOKEN,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_XET_CACHE": f"{self._home}/xet",
            "HF_XET_DATA_DEFAULT_CAS_ENDPOINT": f"{self.url}/cas",
            "HF_XET_TELEMETRY_ENABLED": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        self._before = {name: os.environ.get(name) for name in self.environment}
        _use(self.environment)
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exception):
        _use(self._before)
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()
        shutil.rmtree(self._home, ignore_errors=True)

    def use_xet(self):
        """Uploads go through the real hf_xet from here on, as they do for users."""
        _use({"HF_HUB_DISABLE_XET": "0"})
        if xet := sys.modules.get("huggingface_hub.utils._xet"):
            xet.abort_xet_session()  # it has read another stand-in's settings

    def repo(self, name, kind="dataset"):
        """Has `private`, `gated` and `read_only` to set, and `branches`."""
        return self.repos[kind, name]

    def add(self, name, files, kind="dataset", branch="main"):
        """Commits bytes or text by path (None deletes), making the repo if need be. Returns the commit."""

        def blob(path, content):
            data = content.encode() if isinstance(content, str) else content
            return None if data is None else Blob(data, goes_to_lfs(path, len(data), data))

        with self.lock:
            repo = self.repos.setdefault((kind, name), Repo())
            return repo.commit(
                branch, "Add files", {path: blob(path, data) for path, data in files.items()}
            ).sha

    def files(self, name, revision="main", kind="dataset"):
        """Bytes by path, without `.gitattributes`. Empty if there is no such repo."""
        return self.repos[kind, name].at(revision).files if (kind, name) in self.repos else {}

    def commits(self, name, kind="dataset"):
        """Those of `main` after the repo was made, oldest first. Each has `sha`, `message` and `files`."""
        found, commit = [], self.repos[kind, name].at("main") if (kind, name) in self.repos else None
        while commit and commit.parent:
            found.insert(0, commit)
            commit = commit.parent
        return found

    def fail(self, route, how, times=1, skip=0, applied=False):
        """After `skip` requests to a route, spoils the next `times`.

        `how` is a status, "drop" (no answer), "cut" (half an answer), "corrupt" (one wrong bit), or a
        function to call before answering. With `applied`, the request takes effect all the same.
        """
        self.faults.append(Fault(route, how, times, skip, applied))


def _use(environment):
    for name, value in environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    # The client reads its environment when it is imported.
    if client := sys.modules.get("huggingface_hub.utils._http"):
        client.close_session()
    if constants := sys.modules.get("huggingface_hub.constants"):
        importlib.reload(constants)
        if api := sys.modules.get("huggingface_hub.hf_api"):
            api.api.endpoint = constants.ENDPOINT
        if config := sys.modules.get("datasets.config"):
            config.HF_ENDPOINT = constants.ENDPOINT
