"""The pages are model-written."""

import json

import pytest

from shardmill.base.errors import ShardmillError
from tests.filters.pages import dropped, words
from tests.filters.test_held_out import CASES
from tests.filters.test_rules import build

GERMAN = (
    "Der Hafen öffnet im Morgengrauen, und die Boote laufen mit der Flut aus. Die meisten sind vor Mittag mit einem "
    "kleinen Fang zurück. Der Markt am Kai verkauft alles, was sie bringen. Der Rest geht in die Räucherei auf dem "
    "Hügel. Wer zuschauen möchte, sollte sich warm anziehen. Eine Teestube öffnet früh für die Mannschaften."
)
RUSSIAN = (
    "Гавань открывается на рассвете, и лодки уходят вместе с приливом. Большинство возвращается до полудня с "
    "небольшим уловом скумбрии. Рынок на набережной продаёт всё, что они привозят. Остальное отправляют в коптильню "
    "на холме. Гостям стоит одеваться теплее даже летом. Чайная открывается рано утром специально для рыбаков. "
    "Одна семья управляет ею уже шестьдесят лет."
)
INDONESIAN = [
    "Pelabuhan dibuka pada waktu subuh, dan perahu berangkat bersama air pasang. Pasar di tepi dermaga menjual ikan.",
    "Para petani di desa itu menanam padi dua kali setahun. Hasil panen dijual ke kota dengan harga yang lebih baik.",
    "Hujan turun sejak pagi, sehingga banyak murid datang terlambat ke sekolah. Guru meminta mereka membaca buku.",
    "Hutan hujan tropis merupakan rumah bagi ribuan jenis tumbuhan dan burung yang tidak terdapat di tempat lain.",
]
CROATIAN = [
    "Luka se otvara u zoru, a brodovi isplovljavaju s plimom. Većina ih se vraća prije podneva s malim ulovom.",
    "Seljaci u dolini uzgajaju kukuruz i vinovu lozu. Ove je godine urod bio bolji nego što su očekivali.",
    "Kiša je padala od jutra, pa su mnogi učenici zakasnili u školu. Učiteljica im je rekla da čitaju knjigu.",
    "Gradska knjižnica nalazi se pokraj rijeke i otvorena je svakog dana osim nedjelje, od osam do dvadeset sati.",
]
CYRILLIC_SERBIAN = (
    "Лука се отвара у зору, а бродови испловљавају са плимом. Већина се враћа пре поднева са малим уловом."
)


def case(name):
    return [json.loads(line)["text"] for line in (CASES / name).read_text().splitlines()]


def test_fineweb_takes_each_pages_own_stop_words_unless_the_recipe_names_some(project):
    assert not dropped(build(project, [GERMAN, RUSSIAN], ["fineweb"]))
    english = {"fineweb": {"gopher_quality": {"stop_words": ["the", "of", "and"]}}}
    outcome = build(project, [GERMAN, RUSSIAN, case("space_only_lines.jsonl")[0]], [english])
    assert dropped(outcome) == {"gopher_quality_min_stop_words": 2}


def test_a_language_without_a_list_of_stop_words_stops(project):
    pages = [GERMAN, *(" ".join(words(seed, 60)) for seed in range(20))]
    with pytest.raises(
        ShardmillError, match=r"20 of 21 documents have no stop words.*`min_stop_words: null`"
    ):
        build(project, pages, ["gopher_quality"])
    assert not dropped(build(project, pages, [{"gopher_quality": {"min_stop_words": None}}]))


@pytest.mark.parametrize(("code", "pages"), [("id", INDONESIAN), ("hr", CROATIAN)])
def test_a_language_with_near_neighbours_keeps_its_pages(project, code, pages):
    build(project, [*pages, GERMAN, RUSSIAN, CYRILLIC_SERBIAN], [{"language": code}])
    assert project.documents("s") == pages


def test_capitals_do_not_hide_a_language(project):
    build(project, [*case("mostly_capitals.jsonl"), "Notiz: " + GERMAN.upper()], [{"language": "en"}])
    assert project.documents("s") == case("mostly_capitals.jsonl")


def test_lines_of_white_space_are_blank_and_not_repeated(project):
    assert not dropped(build(project, case("space_only_lines.jsonl"), ["fineweb"]))
