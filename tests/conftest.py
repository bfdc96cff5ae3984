import json
import os
import time
from types import SimpleNamespace

import pytest
from hypothesis import settings
from typer.testing import CliRunner

from shardmill.cli.app import make_app
from tests.reader.releases import copy, release, scratch
from tests.stand_in_hub import StandInHub
from tests.support import NoWorkers, Project

__all__ = ["copy", "release", "scratch"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
# For longer fuzzing: pytest -k fuzz --hypothesis-profile long
settings.register_profile("long", deadline=None, max_examples=5000, database=None)
settings.load_profile("seeded")

# Without bytecode, each process that a test starts would compile the engine again.
UNSET = ["DAGSTER_HOME", "HF_TOKEN", "PYTHONDONTWRITEBYTECODE"]
for name in [name for name in os.environ if name.startswith("SHARDMILL_")] + UNSET:
    os.environ.pop(name, None)
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DAGSTER_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def built(project):
    """Builds one file as the source `s`, and returns its documents."""

    def build(name, data, lane=None, **keys):
        (project.folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        project.recipe({"s": {"path": name, **keys}}, lanes={"s": lane or {}})
        project.build()
        return project.documents("s")

    return build


@pytest.fixture
def hub(monkeypatch):
    """The stand-in, with every pause before a retry noted in `hub.pauses` and not waited for.

    Tasks run in this process. Tests that go through the command line have real workers.
    """
    with StandInHub() as hub:
        hub.pauses = []
        clock = SimpleNamespace(**vars(time) | {"sleep": hub.pauses.append})
        monkeypatch.setattr("shardmill.hub.client.time", clock)
        monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
        monkeypatch.setattr("shardmill.base.workers.LocalWorkers", NoWorkers)
        yield hub


class Shardmill:
    """Runs commands in this process, in the project's folder. A user's mistake is raised."""

    def __call__(self, *arguments, status=0, **environment):
        words = list(map(str, arguments))
        result = CliRunner().invoke(make_app(words[0]), words, env=environment, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.stdout

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json"))


@pytest.fixture
def shardmill(project, in_process, monkeypatch):
    monkeypatch.chdir(project.folder)
    return Shardmill()


@pytest.fixture
def upstream(monkeypatch):
    """The stand-in Hub. Tasks run in this process, since a worker cannot be forked beside its threads."""
    monkeypatch.setattr("shardmill.base.workers.LocalWorkers", NoWorkers)
    with StandInHub() as hub:
        yield hub


@pytest.fixture
def in_process(monkeypatch):
    """Tasks run in this process, where a test's patches reach them."""
    monkeypatch.setattr("shardmill.base.workers.LocalWorkers", NoWorkers)
