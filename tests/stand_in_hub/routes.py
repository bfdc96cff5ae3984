"""The part of the Hub's HTTP API that the real client uses to read and publish."""

import base64
import hashlib
import json
import re
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

import yaml

from tests.stand_in_hub.repos import Blob, Repo, goes_to_lfs
from tests.stand_in_hub.xet import stored_by_xet

TOKEN = "hf_stand_in_token"
PAGE = 50
OVER_QUOTA = "Private repository storage limit reached, please upgrade your plan to increase your private storage limit"
_API = r"/api/(?P<kind>dataset|model)s/(?P<name>[^/]+/[^/]+)"
_WEB = r"(/(?P<kind>dataset)s)?/(?P<name>[^/]+/[^/]+)"
ROUTES = [
    ("create", "POST", r"/api/repos/create"),
    ("validate", "POST", r"/api/validate-yaml"),
    ("info", "GET", _API + r"(/revision/(?P<revision>[^/]+))?"),
    ("auth", "GET", _API + r"/auth-check(?P<write>/write)?"),
    ("tree", "GET", _API + r"/tree/(?P<revision>[^/]+)"),
    ("paths", "POST", _API + r"/paths-info/(?P<revision>[^/]+)"),
    ("preupload", "POST", _API + r"/preupload/(?P<revision>[^/]+)"),
    ("commit", "POST", _API + r"/commit/(?P<revision>[^/]+)"),
    ("commits", "GET", _API + r"/commits/(?P<revision>[^/]+)"),
    ("refs", "GET", _API + r"/refs"),
    ("squash", "POST", _API + r"/super-squash/(?P<revision>[^/]+)"),
    ("branch", "POST|DELETE", _API + r"/branch/(?P<branch>[^/]+)"),
    ("batch", "POST", _WEB + r"\.git/info/lfs/objects/batch"),
    ("upload", "PUT", r"/storage" + _WEB + r"/(?P<oid>\w{64})"),
    ("part", "PUT", r"/storage" + _WEB + r"/(?P<oid>\w{64})/(?P<number>\d+)"),
    ("complete", "POST", r"/storage" + _WEB + r"/(?P<oid>\w{64})"),
    ("xet_token", "GET", _API + r"/xet-write-token/(?P<revision>[^/]+)"),
    ("cas", "GET|HEAD|POST|PUT", r"/cas/.*"),
    ("storage", "GET|HEAD", r"/storage" + _WEB + r"/(?P<oid>\w{64})"),
    ("resolve", "GET|HEAD", _WEB + r"/resolve/(?P<revision>[^/]+)/(?P<path>.+)"),
    ("page", "GET|HEAD", r"/pages/(?P<path>.+)"),
]
_WRITES = ("create", "preupload", "commit", "squash", "branch", "batch", "xet_token")


@dataclass
class Limits:
    """The Hub's own. A test lowers them."""

    commit_files: int = 25_000
    folder_entries: int = 10_000
    commits: int = 128  # in an hour
    file_bytes: int = 500 * 10**9
    get_bytes: int = 50 * 10**9
    part_bytes: int = 16_000_000  # a larger LFS file is sent in parts


@dataclass
class Reply:
    body: object = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    content: bool = False  # the body is a file's bytes


class Refusal(Exception):
    def __init__(self, status, message, code=None):
        headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
        self.reply = Reply({"error": message}, status, headers)


class Call:
    """One request. Each route is the method of its name."""

    def __init__(self, hub, method, target, headers, body):
        url = urlsplit(target)
        self.hub, self.method, self.headers, self.body = hub, method, headers, body
        self.path, self.query, self.route, self.parts = url.path, parse_qs(url.query), "unknown", {}
        for route, methods, pattern in ROUTES:
            if method in methods.split("|") and (match := re.fullmatch(pattern, url.path)):
                self.route = route
                self.parts = {key: unquote(value) for key, value in match.groupdict().items() if value}
                break
        self.signed_in = headers.get("Authorization") == f"Bearer {TOKEN}"

    def answer(self):
        try:
            if self.route in _WRITES and not self.signed_in:
                raise Refusal(401, "Invalid username or password.")
            if "name" in self.parts:
                self.find()
            if self.route == self.hub.over_quota:
                return Reply({"message" if self.route == "batch" else "error": OVER_QUOTA}, 403)
            reply = getattr(self, self.route)()
        except Refusal as refusal:
            return refusal.reply
        return reply if isinstance(reply, Reply) else Reply(reply)

    def find(self):
        self.repo = self.hub.repos.get((self.parts.get("kind", "model"), self.parts["name"]))
        self.place = ("/datasets/" if self.parts.get("kind") == "dataset" else "/") + self.parts["name"]
        presigned = self.route in ("upload", "part", "complete", "storage")
        if not self.repo or (self.repo.private and not self.signed_in and not presigned):
            raise Refusal(404 if self.signed_in else 401, "Repository not found", "RepoNotFound")
        if self.repo.gated and self.route in ("auth", "resolve"):
            raise Refusal(403 if self.signed_in else 401, "Access is restricted", "GatedRepo")
        if self.repo.read_only and (self.route in _WRITES or "write" in self.parts):
            raise Refusal(403, "A write token is needed")
        self.at = self.repo.at(self.parts.get("revision", "main"))
        if not self.at:
            raise Refusal(404, "Invalid rev id", "RevisionNotFound")

    def unknown(self):
        raise Refusal(404, "The stand-in has no such route")

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        key, url = (asked.get("type", "model"), name), {"url": f"{self.hub.url}/datasets/{name}"}
        if key in self.hub.repos:
            return Reply(url | {"error": "You already created this repo"}, 409)
        self.hub.repos[key] = Repo(private=asked.get("visibility") == "private")
        return url

    def validate(self):
        fields = yaml.safe_load(json.loads(self.body)["content"].split("\n---\n")[0])
        wrong = [
            tag
            for tag in fields.get("language", [])
            if not re.fullmatch(r"[a-z]{2,3}|code|multilingual", tag)
        ]
        errors = [{"message": f'"language" with value "{tag}" is not valid'} for tag in wrong]
        return Reply({"errors": errors, "warnings": []}, 400 if errors else 200)

    def info(self):
        gated = "manual" if self.repo.gated else False
        return {"id": self.parts["name"], "sha": self.at.sha, "private": self.repo.private, "gated": gated}

    def auth(self):
        if "write" in self.parts and not self.signed_in:
            raise Refusal(401, "Invalid username or password.")
        return {}

    def tree(self):
        start = int(self.query.get("cursor", [0])[0])
        folders = {path.rpartition("/")[0] for path in self.at.tree} - {""}
        entries = [{"type": "directory", "path": path, "oid": "0" * 40} for path in sorted(folders)]
        entries += [blob.entry(path) for path, blob in sorted(self.at.tree.items())]
        following = f'<{self.hub.url}{self.path}?cursor={start + PAGE}>; rel="next"'
        return Reply(
            entries[start : start + PAGE], headers={"Link": following} if entries[start + PAGE :] else {}
        )

    def paths(self):
        asked = parse_qs(self.body.decode()).get("paths", [])
        return [self.at.tree[path].entry(path) for path in asked if path in self.at.tree]

    def preupload(self):
        def mode(file):
            lfs = goes_to_lfs(file["path"], file["size"], base64.b64decode(file["sample"]))
            return {"path": file["path"], "uploadMode": "lfs" if lfs else "regular", "shouldIgnore": False}

        return {"files": [mode(file) for file in json.loads(self.body)["files"]]}

    def batch(self):
        objects, limits = json.loads(self.body)["objects"], self.hub.limits
        for each in objects:
            href, parts = (
                f"{self.hub.url}/storage{self.place}/{each['oid']}",
                -(-each["size"] // limits.part_bytes),
            )
            if each["size"] > limits.file_bytes:
                each["error"] = {"code": 422, "message": "The file is too large"}
            elif each["oid"] not in self.repo.objects:
                header = {f"{n:05}": f"{href}/{n}" for n in range(1, parts + 1)} | {
                    "chunk_size": str(limits.part_bytes)
                }
                each["actions"] = {"upload": {"href": href, "header": header if parts > 1 else {}}}
        return {"transfer": "basic", "objects": objects}

    def part(self):
        etag = hashlib.md5(self.body).hexdigest()
        self.repo.parts[int(self.parts["number"]), etag] = self.body
        return Reply(headers={"ETag": etag})

    def complete(self):
        listed = json.loads(self.body)["parts"]
        self.body = b"".join(self.repo.parts.get((part["partNumber"], part["etag"]), b"") for part in listed)
        return self.upload()

    def xet_token(self):
        token = {"casUrl": self.hub.cas_url, "accessToken": "xet-secret", "exp": int(time.time()) + 3600}
        names = {
            "casUrl": "X-Xet-Cas-Url",
            "accessToken": "X-Xet-Access-Token",
            "exp": "X-Xet-Token-Expiration",
        }
        return Reply(token, headers={names[key]: value for key, value in token.items()})

    def cas(self):
        """Xet's store over HTTP is there only to be given faults."""
        raise Refusal(404, "No such chunk")

    def upload(self):
        blob = Blob(self.body, True)
        if blob.sha256 != self.parts["oid"]:
            raise Refusal(400, "The bytes do not have this hash")
        self.repo.objects[blob.sha256] = blob
        return b""

    def commit(self):
        header, *operations = (json.loads(line) for line in self.body.splitlines())
        if header["value"].get("parentCommit", self.at.sha) != self.at.sha:
            raise Refusal(412, "A commit has happened since")
        changes, limits = {}, self.hub.limits
        if sum(operation["key"] == "lfsFile" for operation in operations) > limits.commit_files:
            raise Refusal(413, "The commit has too many LFS files")
        if len(self.repo.commits) > limits.commits:  # a test takes less than an hour
            raise Refusal(429, "You have exceeded the rate limit for repository commits")
        for operation in operations:
            key, value = operation["key"], operation["value"]
            if key == "lfsFile" and value["oid"] not in self.repo.objects:
                self.repo.objects |= {blob.sha256: blob for blob in stored_by_xet(self.hub.cas_url)}
            if key == "file":
                changes[value["path"]] = Blob(base64.b64decode(value["content"]), False)
            elif key == "lfsFile" and value["oid"] in self.repo.objects:
                changes[value["path"]] = self.repo.objects[value["oid"]]
            elif key == "deletedFile" and value["path"] in self.at.tree:
                changes[value["path"]] = None
            else:
                raise Refusal(400, "The commit names a file that is not there")
        paths = [PurePosixPath(path) for path, blob in (self.at.tree | changes).items() if blob]
        entries = {entry for path in paths for entry in (path, *path.parents[:-1])}
        if max(Counter(entry.parent for entry in entries).values()) > limits.folder_entries:
            raise Refusal(400, "Your push was rejected because it contains too many files per directory")
        message = f"{header['value']['summary']}\n\n{header['value'].get('description', '')}".strip()
        sha = self.repo.commit(self.parts["revision"], message, changes).sha
        return {"commitOid": sha, "commitUrl": f"{self.hub.url}{self.place}/commit/{sha}"}

    def commits(self):
        start, found, commit = int(self.query.get("cursor", [0])[0]), [], self.at
        while commit:
            title, _, message = commit.message.partition("\n\n")
            date = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(commit.time))
            found.append({"id": commit.sha, "title": title, "message": message, "date": date, "authors": []})
            commit = commit.parent
        following = f'<{self.hub.url}{self.path}?cursor={start + PAGE}>; rel="next"'
        return Reply(
            found[start : start + PAGE], headers={"Link": following} if found[start + PAGE :] else {}
        )

    def refs(self):
        branches = [
            {"name": name, "ref": f"refs/heads/{name}", "targetCommit": commit.sha}
            for name, commit in self.repo.branches.items()
        ]
        return {"branches": branches, "tags": [], "converts": []}

    def squash(self):
        self.repo.squash(self.parts["revision"], json.loads(self.body)["message"])
        return {}

    def branch(self):
        name = self.parts["branch"]
        if self.method == "DELETE":
            if not self.repo.branches.pop(name, None):
                raise Refusal(404, "Invalid rev id", "RevisionNotFound")
        elif name in self.repo.branches:
            raise Refusal(409, "The branch exists")
        else:
            self.repo.branches[name] = self.repo.at(json.loads(self.body).get("startingPoint", "main"))
        return {}

    def resolve(self):
        headers = {"X-Repo-Commit": self.at.sha}
        if not (blob := self.at.tree.get(self.parts["path"])):
            return Reply({}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        if not blob.lfs:
            return self.ranged(blob.data, headers | {"ETag": f'"{blob.oid}"'})
        linked = {"X-Linked-Etag": f'"{blob.sha256}"', "X-Linked-Size": len(blob.data)}
        return Reply(
            b"", 302, headers | linked | {"Location": f"{self.hub.url}/storage{self.place}/{blob.sha256}"}
        )

    def storage(self):
        return self.ranged(self.repo.objects[self.parts["oid"]].data, {"ETag": f'"{self.parts["oid"]}"'})

    def page(self):
        if self.parts["path"] not in self.hub.pages:
            raise Refusal(404, "No such page")
        return self.ranged(self.hub.pages[self.parts["path"]], {})

    def ranged(self, data, headers):
        match = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, stop = (
            int(match[1]) if match else 0,
            min(len(data), int(match[2]) + 1 if match and match[2] else len(data)),
        )
        if self.method == "GET" and stop - start > self.hub.limits.get_bytes:
            raise Refusal(400, "The file is too large for one request")
        if not match:
            return Reply(data, 200, headers, content=True)
        if start >= stop:
            raise Refusal(416, "The range is outside the file")
        headers |= {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}
        return Reply(data[start:stop], 206, headers, content=True)
