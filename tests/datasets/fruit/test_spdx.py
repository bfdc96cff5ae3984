import pytest
import yaml

from fruit_assets import spdx
from shardmill.base.errors import ShardmillError
from tests.support import ROOT

MIT = "/json/details/MIT.json"


@pytest.fixture
def load(tmp_path):
    return lambda **options: {
        r["id"]: r["text"] for r in spdx.licenses(tmp_path, tmp_path / "cache", **options)
    }


def test_texts_come_in_order_of_id_and_are_downloaded_once(spdx_server, load):
    for _ in range(2):
        assert list(load(leave_out=["Apache-2.0"]).items()) == [
            ("GPL-2.0+", "made-up two"),
            ("MIT", "made-up one"),
        ]
    assert sorted(spdx_server.requests) == ["/json/details/GPL-2.0+.json", MIT, "/json/licenses.json"]
    assert load(only=["Apache-2.0"]) == {"Apache-2.0": "the probe"}


def test_the_recipe_trains_mit_though_it_sorts_into_the_validation_tail(spdx_server, project):
    spdx_server.offer({name: f"The made-up terms of {name}" for name in ("Apache-2.0", "BSD", "GPL", "MIT")})
    source = yaml.safe_load((ROOT / "fruit_assets/recipe.yaml").read_text())["sources"]["spdx"]
    sets = {"main": {"layout": "flat", "mix": {"spdx": 1}, "val_tokens": 10, "val_from": "tail"}}
    project.recipe({"spdx": source}, sets=sets)
    project.build()
    assert [text.split()[-1] for text in project.documents("spdx")] == ["MIT", "BSD", "GPL"]


def test_the_tag_is_in_the_address_and_has_a_cache_of_its_own(spdx_server, load, monkeypatch):
    monkeypatch.delenv("SHARDMILL_SPDX_URL")
    monkeypatch.setattr(spdx, "UPSTREAM", spdx_server.url + "/{tag}")
    for tag in ("v1", "v2"):
        spdx_server.offer({"MIT": f"as of {tag}"})
        spdx_server.files = {f"/{tag}{path}": content for path, content in spdx_server.files.items()}
        assert load(tag=tag) == {"MIT": f"as of {tag}"}


@pytest.mark.parametrize("fault", [503, 429, "cut", "silent", b"<html>Sign in</html>"])
def test_a_passing_fault_is_tried_again(spdx_server, load, monkeypatch, fault):
    if fault == "silent":
        monkeypatch.setattr(spdx, "TIMEOUT_SECONDS", 1)
    spdx_server.faults[MIT] = [fault]
    assert load()["MIT"] == "made-up one"
    assert spdx_server.requests.count(MIT) >= 2


@pytest.mark.parametrize(
    ("fault", "attempts", "cause"),
    [(404, 1, "HTTP 404"), (500, 4, "HTTP 500"), (b'{"licenseText": ""}', 4, "licenseText")],
)
def test_a_failed_download_is_an_error_and_the_next_run_goes_on(spdx_server, load, fault, attempts, cause):
    spdx_server.faults[MIT] = [fault] * attempts
    with pytest.raises(ShardmillError, match=f"MIT.json .* cannot be downloaded: .*{cause}"):
        load()
    assert spdx_server.requests.count(MIT) == attempts
    spdx_server.requests.clear()
    assert len(load()) == 3
    assert spdx_server.requests == [MIT]


def test_a_damaged_cached_file_is_downloaded_again(spdx_server, load, tmp_path):
    first = load()
    next(tmp_path.rglob("MIT.json")).write_text("{")
    assert load() == first


@pytest.mark.parametrize("option", ["only", "leave_out"])
def test_a_mistyped_id_is_refused(spdx_server, load, option):
    with pytest.raises(ShardmillError, match="no licence 'Apache-2'"):
        load(**{option: ["Apache-2"]})


def test_an_id_that_is_a_path_is_refused(spdx_server, load):
    spdx_server.offer({"../MIT": "text"})
    with pytest.raises(ShardmillError, match="list of licence ids"):
        load()


def test_the_option_wins_over_the_variable_and_a_folder_has_no_gaps_either(spdx_server, load, tmp_path):
    (tmp_path / "list/json/details").mkdir(parents=True)
    (tmp_path / "list/json/licenses.json").write_text('{"licenses": [{"licenseId": "Own"}]}')
    with pytest.raises(ShardmillError, match=r"^json/details/Own\.json .* No such file"):
        load(url="list")
    (tmp_path / "list/json/details/Own.json").write_text('{"licenseText": "ours"}')
    assert load(url="list") == {"Own": "ours"}
    assert not spdx_server.requests
