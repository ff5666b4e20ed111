import re

import pytest

import hchunk
from hchunk.data.languages import english, language_names
from tests.tokenizers.cases import trained


@pytest.mark.parametrize(
    "names",
    [
        {"zho_Hans": "Chinese", "zho_Hant": "Chinese", "eng_Latn": "English", "ell_Grek": "Modern Greek"},
        {"pt-BR": "Portuguese", "zh-tw": "Chinese", "ger": "German", "EN": "English", "swh": "Swahili"},
        {"dev.en": "English", "dev.my": "Burmese"},
        {"udhr_eng": "English", "udhr_heb": "Hebrew"},
        {"all.en-de.en": "English", "all.en-de.de": "German"},
        {"en/all.txt": "English", "fr/all.txt": "French"},
        {"English": None, "Klingon": None, "qqq": None, "學": None},
    ],
)
def test_a_group_is_named_by_the_code_that_is_its_own(names):
    assert language_names(names) == {group: name for group, name in names.items() if name}
    assert english(names) == next(group for group, name in names.items() if "English" in (name, group))


def test_who_pays_most_comes_first_by_name_and_the_json_keeps_the_codes(tmp_path, monkeypatch):
    monkeypatch.setattr("hchunk.report.plots.size_plots", lambda result: {})
    (tmp_path / "t.json").write_text(trained().to_json())
    (tmp_path / "flores").mkdir()
    # The tokenizer has no merges of control bytes, so each is a token.
    for code, size in {"amh_Ethi": 30, "deu_Latn": 5, "eng_Latn": 10, "zho_Hans": 70}.items():
        (tmp_path / f"flores/{code}.devtest").write_text("\x01" * size)
    result = hchunk.compare_tokenizers(tmp_path / "t.json", parallel=tmp_path / "flores", out=tmp_path / "page.html")
    (found,) = result.tokenizers.values()
    assert (result.reference, list(found.languages)) == ("eng_Latn", ["amh_Ethi", "deu_Latn", "eng_Latn", "zho_Hans"])
    page = re.sub("<[^>]*>", " ", (tmp_path / "page.html").read_text(encoding="utf-8").partition("</h1>")[2])
    for shown in (repr(result), page):
        assert shown.strip().startswith("Chinese (zho_Hans) pays most: with t.json, 7.00 times the tokens of English")
        assert re.findall(r"(\w+) \(\w+\) +([\d.]+)", shown)[:4] == [
            ("Chinese", "7.00"),
            ("Amharic", "3.00"),
            ("English", "1.00"),
            ("German", "0.50"),
        ]
