import pytest
import yaml

from tests.crawls import article, crawl, packed

GERMAN = "Der Hafen öffnet früh am Morgen, und die Boote fahren mit der Flut hinaus auf das Meer. " * 4
NORWEGIAN = "Havnen åpner tidlig om morgenen, og båtene drar ut på havet mens vi ikke er våkne ennå. " * 4
CHINESE = "港口在黎明时开放，船只随着潮水离开，大多数在中午之前回来。" * 9


@pytest.fixture
def started(project, shardmill):
    def run(texts, tokenizer="tokenizer"):
        (project.folder / "web.warc.gz").write_bytes(packed(crawl(texts)))
        shown = shardmill("init", "web.warc.gz", "--tokenizer", tokenizer)
        return yaml.safe_load((project.folder / "recipes/web.yaml").read_text()), " ".join(shown.split())

    return run


def test_a_crawl_gets_finewebs_steps_for_its_language(started, shardmill):
    recipe, shown = started([GERMAN, *map(article, range(8)), article(0)])
    assert recipe["lanes"]["web"] == {
        "filters": [{"language": ["en"]}, "fineweb"],
        "dedup": "near",
        "redact": ["email", "ip"],
    }
    assert "is a crawl (en 90%, de 10%)" in shown and "web.warc.gz, record 1" in shown
    lane = shardmill.json("build", "web")["sets"]["train"]["web"]
    assert (lane["documents"], lane["dropped"]["language_min_score"]) == (8, 1)


@pytest.mark.parametrize(
    ("text", "filters"),
    [
        (CHINESE, [{"language": ["zh"]}, {"length": {"min_chars": 200}}]),
        (NORWEGIAN, [{"language": ["no"]}]),  # it repeats itself, so `fineweb` would keep nothing
    ],
    ids=["zh", "no"],
)
def test_rules_that_do_not_fit_are_left_out(started, text, filters):
    assert started([text])[0]["lanes"]["web"]["filters"] == filters


def test_a_tokenizer_to_train(started, shardmill, project):
    assert started(map(article, range(3)), "train:400")[0]["tokenizer"] == {"train": {"vocab_size": 400}}
    assert not (project.folder / "out").exists()
