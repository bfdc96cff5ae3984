"""Reads a destination at a URL from its files' bytes, as the docs describe it, without the engine."""

import hashlib
import json


def releases_in(files):
    """The bytes by path of each release that is kept, newest first. Every file must be there, and right."""

    def stored(name):
        data = files[f"shardmill-objects/{name}"]
        assert hashlib.sha256(data).hexdigest() == name[:64]
        return data

    entry = json.loads(files[max(name for name in files if name.startswith("shardmill-log/"))])
    listings = [json.loads(stored(release["listing"]))["files"] for release in entry["releases"]]
    return [{path: stored(file["object"]) for path, file in listing.items()} for listing in listings]


def unnamed_objects(files):
    """The hashes of objects that are neither a kept release's file nor its listing."""
    entry = json.loads(files[max(name for name in files if name.startswith("shardmill-log/"))])
    named = {release["listing"] for release in entry["releases"]}
    for listing in list(named):
        named |= {
            file["object"] for file in json.loads(files[f"shardmill-objects/{listing}"])["files"].values()
        }
    return {name.partition("/")[2] for name in files if name.startswith("shardmill-objects/")} - named
