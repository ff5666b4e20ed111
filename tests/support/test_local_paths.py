import base64
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hchunk
from hchunk.support.local_paths import shareable
from tests.helpers import prose
from tests.tokenizers.cases import trained


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/home/ann/books: left out 2 files, such as /home/ann/books/a/.x.", "books: left out 2 files, such as .x."),
        ("/home/ann/en/train.txt, /home/ann/de/train.txt, /srv/c/", "en/train.txt, de/train.txt, c/"),
        ("hf:/home/ann/tiny is better than run-1/hnet", "hf:tiny is better than run-1/hnet"),
        ("hf:/home/ann/tiny - run-1/hnet", "hf:tiny - run-1/hnet"),
        ("data.train=[/home/ann/a,/home/ann/b] start=/home/ann/m", "data.train=[a,b] start=m"),
        ("/home/ann/a/bpe.json@300 and /home/ann/b/bpe.json", "a/bpe.json@300 and b/bpe.json"),
        ("hub:/home/ann/set:de ('/home/ann/x.tar:docs/1.txt')", "hub:set:de ('x.tar:docs/1.txt')"),
        (r"C:\Users\ann\a.txt, \\host\ann\b.txt, file:///home/ann/c.txt", "a.txt, b.txt, c.txt"),
        (r"C:\a.txt and D:\a.txt", "C:/a.txt and D:/a.txt"),
        ("/home/ann/a/../a//x and /home/ann/a/x", "x and x"),
        ("/home/ann/(old) notes.txt, by a slash (/)", "(old) notes.txt, by a slash (/)"),
        ("/a/x and /b/a/x", "a/x and b/a/x"),
        ("https://example.org/a/b, hub:owner/set, a / b, 1/2 and/or </b>", None),
    ],
)
def test_a_path_keeps_only_what_tells_it_apart_and_the_sentence_stays(text, shown):
    assert shareable(text) == (shown or text)


def test_a_folder_with_spaces_goes_if_it_exists_or_is_in_a_name(tmp_path):
    (folder := tmp_path / "OneDrive - Smith, Ann (old): b").mkdir()
    assert shareable(f"{folder}/a.txt is not b/c. See {folder}/b.txt.") == "a.txt is not b/c. See b.txt."
    assert shareable(f"{folder.relative_to('/')}/a.txt") == "a.txt"
    assert shareable({"/home/Ann Lee/a.txt": "/home/Ann Lee/b.txt"}) == {"a.txt": "b.txt"}


@given(st.lists(st.tuples(st.sampled_from(["", "/", "file:///"]), st.lists(st.sampled_from("pqr"), min_size=1))))
def test_no_key_is_lost_or_stays_absolute(paths):
    content = {root + "/".join(parts): number for number, (root, parts) in enumerate(paths)}
    shown = shareable(content)
    assert list(shown.values()) == list(content.values())
    for old, new in zip(content, shown, strict=True):
        assert not new.startswith(("/", "file:"))
        assert old.endswith(new.removeprefix("…/").rstrip())


def with_plots_decoded(page):
    text = page.read_text(encoding="utf-8")
    return text + "".join(base64.b64decode(plot).decode() for plot in re.findall(r'base64,([^"]*)', text))


def test_no_page_or_notebook_output_names_a_local_folder(run, tmp_path, monkeypatch):
    monkeypatch.setattr("hchunk.report.plots.scaling_plots", lambda *_: {})  # They name only arms.
    monkeypatch.setattr("hchunk.report.plots.MEASURES", {"bytes per token": lambda text: text.bytes_per_token})
    home = tmp_path / "Ann Secret"
    for number, name in enumerate(["one", "two"]):
        (home / name / "text").mkdir(parents=True)
        (home / name / "text/a.txt").write_text(prose(number, 30))
        (home / name / "text/.hidden").touch()  # A warning names it.
        (home / name / "bpe.json").write_text(trained().to_json())
    texts, tokenizers = ([home / name / end for name in ("one", "two")] for end in ("text", "bpe.json"))
    model = hchunk.load(run / "hnet")
    hchunk.export_boundaries(model, texts, out=tmp_path / "explorer.html")
    results = [
        hchunk.evaluate(run, texts, report=tmp_path / "report"),
        hchunk.compare_tokenizers(tokenizers, texts, out=tmp_path / "comparison.html"),
        hchunk.compare_boundaries(model, texts, against=tokenizers),
    ]
    inspections = hchunk.inspect_tokenizers(tokenizers, out=tmp_path / "inspection.html")
    pages = [with_plots_decoded(page) for page in tmp_path.glob("**/*.html")]
    assert len(pages) == 4
    for shown in [*pages, *(result._repr_html_() for result in results)]:
        assert all(re.search(rf"\b{name}/(text|bpe)", shown) for name in ("one", "two"))
    for shown in [*pages, *(result._repr_html_() for result in [*results, *inspections, model])]:
        assert not any(name in shown for name in ("Secret", tmp_path.name, tmp_path.parent.name, run.parent.name + "/"))
    assert all(str(home) in json.dumps(result) for result in results + inspections)


def test_a_token_that_looks_like_a_path_is_shown_whole(tmp_path):
    (tmp_path / "a.txt").write_text("/usr/bin/env\n" * 9)
    hchunk.train_tokenizer(tmp_path / "a.txt", ["pretokenizer=none", "vocab_size=268"], out=tmp_path / "t.json")
    (found,) = hchunk.inspect_tokenizers(tmp_path / "t.json", tmp_path / "a.txt")
    assert "[/usr/bin/env↵]" in found._repr_html_()


def test_a_relative_path_is_cut_if_it_exists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my-ward/2024").mkdir(parents=True)
    (tmp_path / "my-ward/t.json").touch()
    sentence = "my-ward/2024/a.txt: bits/byte of owner/name, my-ward/t.json@300 and ./my-ward/t.json."
    assert shareable(sentence) == "a.txt: bits/byte of owner/name, t.json@300 and t.json."
