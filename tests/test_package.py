"""The package as users install it."""

import json
import math
import shutil
import zipfile

import pytest

from shardmill.layouts import LAYOUTS
from shardmill.recipe.sets import SPECS
from tests.support import ROOT, texts


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The wheel's files, as an installer lays them out."""
    from hatchling.builders.wheel import WheelBuilder

    folder = tmp_path_factory.mktemp("wheel")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_the_engine_and_the_datasets_alone(installed):
    packages = sorted(path.name for path in installed.iterdir() if "." not in path.name)
    assert packages == ["fruit_assets", "khmer_assets", "shardmill", "zenyx_assets"]


def test_the_command_runs_as_a_module(installed, project):
    project.recipe({"s": project.jsonl("s.jsonl", texts(3))})
    done = project.run(
        "python", "-m", "shardmill", "build", "recipe.yaml", PYTHONPATH=installed, PYTHONDONTWRITEBYTECODE="1"
    )
    assert done.returncode == 0, done.stderr
    assert project.documents("s") == texts(3)


@pytest.mark.parametrize("marker", ["__init__.py", "README.md"], ids=["package", "namespace"])
def test_it_builds_in_a_project_that_has_a_shared_package_of_its_own(installed, project, marker):
    (project.folder / "shared").mkdir()
    (project.folder / "shared" / marker).write_text("")
    (project.folder / "shared/mine.py").write_text("def loud(texts): return [t.upper() for t in texts]")
    project.recipe({"s": project.jsonl("s.jsonl", texts(3))}, lanes={"s": {"clean": "shared.mine:loud"}})
    script = "import shardmill, shared.mine; shardmill.build('recipe.yaml')"
    done = project.run("python", "-c", script, PYTHONPATH=str(installed))
    assert done.returncode == 0, done.stderr
    assert project.documents("s") == [text.upper() for text in texts(3)]


def test_the_example_project_crawls_releases_and_trains_under_the_multiprocess_executor(installed, project):
    """With the byte tokenizer in place of the Hub's, so that it needs no download."""
    shutil.copytree(ROOT / "examples/dagster_project", project.folder, dirs_exist_ok=True)
    recipe, home = project.folder / "recipes/manual.yaml", project.folder / "home"
    recipe.write_text(recipe.read_text().replace("openai-community/gpt2", "../tokenizer"))
    home.mkdir()
    (home / "dagster.yaml").write_text("telemetry: {enabled: false}")
    (home / "dg.toml").write_text("cli.telemetry.enabled = false")
    environment = {"PYTHONPATH": installed, "DAGSTER_HOME": home, "DG_CLI_CONFIG": home / "dg.toml"}
    for command in ("check defs", "launch --assets crawl,manual_pretrain,model"):
        done = project.run("dg", *command.split(), **environment)
        assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert "Executing steps using multiprocess executor" in done.stderr
    assert json.loads((project.folder / "model.json").read_text())["loss"] < math.log(256) / 2


def test_every_layout_has_its_keys_and_its_registration():
    assert LAYOUTS.keys() == SPECS.keys()


def test_a_command_says_what_an_install_for_the_reader_lacks(project):
    script = "import sys; sys.modules['yaml'] = None; from shardmill.__main__ import main; main()"
    done = project.run("python", "-c", script, "build", "recipe.yaml")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "full install" in done.stderr and "`yaml`" in done.stderr


def test_build_answers_alike_with_and_without_the_parser(project):
    project.recipe({"s": "s.jsonl"})
    forms = ["recipe.yaml", "--json"], ["--json", "recipe.yaml"]
    plain, parsed = (project.cli("build", *form) for form in forms)
    assert (plain.returncode, plain.stderr) == (parsed.returncode, parsed.stderr)
    assert plain.returncode == 1 and plain.stderr.startswith("error: Source `s`")
    project.jsonl("s.jsonl", texts(3))
    plain, parsed = (json.loads(project.cli("build", *form).stdout) for form in forms)
    assert plain["digest"] == parsed["digest"]
