"""What makes a build start sooner, or serve many workers, changes no byte."""

import os
import shutil
import threading

import pytest

from shardmill.base import workers
from shardmill.building.context import Settings, Workspace
from shardmill.building.release import build
from shardmill.recipe.load import load_recipe
from shardmill.tokenizing import libraries
from shardmill.tokenizing.preload import preload_tokenizer
from tests.support import InProcess, snapshot, texts


def built_anew(project, settings):
    for name in ("out", ".shardmill"):
        shutil.rmtree(project.folder / name, ignore_errors=True)
    outcome = build(load_recipe(project.path), settings)
    assert outcome.verdict.passed
    return snapshot(outcome.folder)


def test_a_small_input_starts_no_worker_unless_it_runs_a_users_function(project, monkeypatch):
    started, start = [], workers.LocalWorkers._start
    monkeypatch.setattr(workers.LocalWorkers, "_start", lambda self: started.append(1) or start(self))
    sources, place = {"s": project.jsonl("s.jsonl", texts(20))}, Workspace.at(project.folder)
    project.recipe(sources)
    alone = built_anew(project, Settings(place))
    assert not started
    assert built_anew(project, Settings(place, workers=1)) == alone
    assert len(started) == 1
    (project.folder / "mine.py").write_text(
        "import os\ndef pid(texts): return [str(os.getpid())] * len(texts)"
    )
    project.recipe(sources, lanes={"s": {"clean": "mine:pid"}})
    built_anew(project, Settings(place))
    assert str(os.getpid()) not in project.documents("s")


def test_tasks_of_several_pieces_give_the_bytes_of_single_ones(project):
    source = {"path": project.jsonl("s.jsonl", [*texts(150), "", *texts(150, "b")]), "piece_bytes": 4096}
    project.recipe({"s": source})
    few, many = (built_anew(project, InProcess(Workspace.at(project.folder), count)) for count in (1, 256))
    assert few == many


@pytest.mark.skipif(not libraries.IS_COMPILED, reason="tokenizers before 1.0 loads with the GIL held")
@pytest.mark.parametrize("is_edited", [False, True])
def test_a_preloaded_tokenizer_is_used_only_while_its_file_is_unchanged(project, is_edited):
    path, threads = project.folder / "tokenizer/tokenizer.json", threading.active_count()
    preload_tokenizer(["--json", str(project.recipe({"s": "s.jsonl"}))])
    early = libraries._opening[0][2].result()
    if is_edited:
        path.write_text(path.read_text() + "\n")
    assert (libraries.open_file(path) is early) != is_edited
    assert threading.active_count() == threads


@pytest.mark.parametrize(
    "text", ["", "[1", "name: a", "tokenizer: 5", "tokenizer: {train: {}}", "tokenizer: a/b"]
)
def test_preloading_leaves_a_recipes_faults_to_the_build(tmp_path, text):
    (tmp_path / "recipe.yaml").write_text(text)
    preload_tokenizer([str(tmp_path / "recipe.yaml")])
    assert not libraries._opening
