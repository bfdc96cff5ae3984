import json

import dagster as dg
import pytest
from dagster._core.definitions.definitions_load_context import DefinitionsLoadContext, DefinitionsLoadType
from dagster._core.definitions.repository_definition import RepositoryLoadData

from shardmill import ShardmillError
from shardmill.dagster import definitions
from shardmill.dagster.factory import code_location
from shardmill.recipe.load import own_files, packaged_recipes
from tests.support import chats

FLAT = {"layout": "flat", "mix": {"web": 1}}


def recipe(name, **keys):
    return {"name": name, "tokenizer": "t", "sources": {"web": "web.jsonl"}, "sets": {"main": FLAT}} | keys


def described(defs):
    return {spec.key.to_user_string(): spec.description for spec in defs.resolve_all_asset_specs()}


@pytest.mark.filterwarnings("ignore")  # Dagster's own, of a preview
def test_recipes_merge_with_a_project_and_impose_nothing():
    class Unused(dg.ConfigurableIOManager):
        def handle_output(self, context, obj): ...
        def load_input(self, context): ...

    mine = dg.Definitions(executor=dg.multiprocess_executor, resources={"io_manager": Unused()})
    defs = dg.Definitions.merge(mine, definitions(recipe("a")), definitions(recipe("b")))
    defs = defs.map_asset_specs(func=lambda s: s.replace_attributes(owners=["team:data"], group_name="data"))
    dg.Definitions.validate_loadable(defs)
    parts = ["source_web", "lane_web", "main_shards", "main", "hub"]
    assert set(described(defs)) == {f"{name}_{part}" for name in "ab" for part in parts}
    graph = defs.resolve_asset_graph()
    assert {(node.group_name, *node.owners) for node in graph.asset_nodes} == {("data", "team:data")}
    assert graph.get(dg.AssetKey("a_source_web")).is_observable
    assert defs.resolve_implicit_global_asset_job_def().executor_def is dg.multiprocess_executor


def test_a_source_shows_its_path_and_no_credentials():
    source = {"path": ["crawl/*.jsonl", "https://me:secret@127.0.0.1/a.jsonl?sig=secret"]}
    defs = definitions(recipe("a", sources={"web": source}))
    assert described(defs)["a_source_web"] == r"crawl/\*.jsonl, https://127.0.0.1/a.jsonl"


def test_the_users_asset_runs_first_and_makes_the_release_stale(location):
    counts = iter([5, 6, 7])

    @dg.asset(key=["zendesk", "tickets"])
    def tickets():
        location.project.jsonl("talk.jsonl", chats(next(counts)))

    (location.project.folder / "talk.jsonl").unlink()
    location.mine, location.deps = (
        dg.Definitions([tickets], resources={"io_manager": dg.mem_io_manager}),
        {"talk": tickets},
    )
    location.reload()
    assert location.materialize("demo_pre", "zendesk/tickets").success
    assert location.not_fresh() == set()
    location.materialize("zendesk/tickets")
    assert {"demo_lane_talk", "demo_pre", "demo_sft"} <= location.not_fresh()
    location.tick()
    assert "demo_sft" in location.not_fresh()
    assert location.run("demo_refresh").success
    assert (location.not_fresh(), location.shown("demo_lane_talk")["records read"]) == (set(), 7)


def test_deps_may_be_partitioned_or_live_elsewhere_and_a_wrong_one_is_refused():
    daily = dg.asset(name="daily", partitions_def=dg.DailyPartitionsDefinition("2024-01-01"))(lambda: None)
    ours = definitions(recipe("a"), deps={"web": [daily, "other/place", dg.AssetSpec("spec")]})
    defs = dg.Definitions.merge(dg.Definitions([daily]), ours)
    dg.Definitions.validate_loadable(defs)
    assert defs.resolve_job_def("a_refresh").asset_layer.executable_asset_keys == {dg.AssetKey("a_main")}
    assert (
        dg.AssetKey(["other", "place"]) in defs.resolve_asset_graph().get(dg.AssetKey("a_main")).parent_keys
    )
    with pytest.raises(ShardmillError, match=r"no source `wbe`\. Did you mean `web`"):
        definitions(recipe("a"), deps={"wbe": daily})


@pytest.mark.parametrize(
    ("files", "faulty", "message"),
    [
        ({"a.yaml": recipe("a", sed=1)}, ["a"], "unknown key `sed`. Did you mean `seed`?"),
        ({"a.yaml": recipe("a", refresh="often")}, ["a"], "cron line"),
        ({"a.yaml": recipe("a", sets={"hub": FLAT})}, ["a"], "Rename the set"),
        ({"a.yaml": recipe("a", sets={"check": FLAT})}, ["a"], "Rename the set"),
        ({"a.yaml": recipe("x"), "b.yaml": recipe("x")}, ["a", "b"], "recipes/a.yaml and recipes/b.yaml"),
        ({"a.yaml": recipe("x"), "a.yml": recipe("x")}, ["a"], "recipes/a.yaml and recipes/a.yml"),
        (
            {"a.yaml": recipe("x", sets={"y_main": FLAT}), "b.yaml": recipe("x_y")},
            ["b"],
            "and recipes/a.yaml",
        ),
        ({"a.yaml": recipe("khmer", sed=1), "._a.yaml": 0}, ["a"], "Did you mean"),
    ],
)
def test_a_faulty_recipe_becomes_an_asset_that_says_so_and_the_others_stay(tmp_path, files, faulty, message):
    (tmp_path / "recipes").mkdir()
    for name, keys in (files | {"good.yaml": recipe("good")}).items():
        (tmp_path / "recipes" / name).write_text(json.dumps(keys))
    defs = code_location([], own_files(tmp_path), tmp_path)
    dg.Definitions.validate_loadable(defs)
    errors = {name: text for name, text in described(defs).items() if name.endswith("_recipe_error")}
    assert sorted(errors) == [f"{name}_recipe_error" for name in faulty]
    assert all(message in text for text in errors.values()) and "good_main" in described(defs)


def test_an_own_recipe_replaces_a_built_in_one(tmp_path):
    (tmp_path / "mine.yaml").write_text(json.dumps(recipe("khmer")))
    found = described(code_location([packaged_recipes()["khmer"]], [tmp_path / "mine.yaml"], tmp_path))
    assert "khmer_main" in found and "khmer_llada" not in found


def test_a_run_after_a_typo_without_a_reload_fails_with_the_recipes_error(location):
    """A run's process loads the definitions again, with what the code server noted."""
    with DefinitionsLoadContext.scoped(DefinitionsLoadContext(DefinitionsLoadType.INITIALIZATION)) as server:
        location.reload()
    location.edit(sed=1)
    noted = RepositoryLoadData(reconstruction_metadata=server.get_pending_reconstruction_metadata())
    with DefinitionsLoadContext.scoped(DefinitionsLoadContext(DefinitionsLoadType.RECONSTRUCTION, noted)):
        location.reload()
    assert "Did you mean `seed`" in location.failure(location.materialize("demo_sft"))


@pytest.mark.parametrize("text", ["name: khmer\nsed: 1", "sets: [\nname: 'khmer'", "nmae: khmer"])
def test_a_typo_in_an_own_recipe_does_not_bring_the_built_in_one_back(tmp_path, text):
    (tmp_path / "mine.yaml").write_text(text)
    defs = code_location([packaged_recipes()["khmer"]], [tmp_path / "mine.yaml"], tmp_path)
    assert list(described(defs)) == ["mine_recipe_error"] and not defs.schedules


def test_faulty_recipes_with_alike_file_names_each_show_their_error(tmp_path):
    files = [tmp_path / "a-b.yaml", tmp_path / "a_b.yaml"]
    for file in files:
        file.write_text(json.dumps(recipe("a", sed=1)))
    errors = described(code_location([], files, tmp_path))
    assert sorted(text.split(":")[0] for text in errors.values()) == ["a-b.yaml", "a_b.yaml"]
