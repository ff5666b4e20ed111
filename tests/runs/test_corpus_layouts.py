import os
import shutil

import pytest

import hchunk
from tests.helpers import STORED, prose, write_jsonl

pytestmark = pytest.mark.usefixtures("no_plots")


def test_a_run_on_a_folder_whose_name_is_not_utf8_is_scored_on_its_test_split(config, tmp_path):
    corpus = tmp_path / os.fsdecode(b"caf\xe9")
    corpus.mkdir()
    texts = {"train": [prose(seed, 60) for seed in range(40)], "test": [prose(seed, 30) for seed in range(90, 95)]}
    for split, own in texts.items():
        write_jsonl(corpus / os.fsdecode(b"\xff-%s.jsonl" % split.encode()), own)
    overrides, out = [f"data.train={corpus}", "flops=4e8", "curve.points=1"], tmp_path / os.fsdecode(b"\xfc")
    results = hchunk.train(config, overrides, out=out)
    assert (results.split, results.corpus.test.bytes) == ("test", len("".join(texts["test"])))
    assert results.corpus.train.bytes + results.corpus.validation.bytes == len("".join(texts["train"]))
    assert hchunk.train(out / "config.yaml", out=out) == hchunk.train(config, overrides, out=out) == results
    assert not any("left out" in warning for warning in hchunk.evaluate(out, split="validation").warnings)
    assert hchunk.evaluate(out).arms["hnet"].bits_per_byte == pytest.approx(results.arms["hnet"].bits_per_byte)


def test_an_earlier_releases_run_that_read_every_split_of_a_folder_is_refused_and_loses_nothing(tmp_path):
    run = shutil.copytree(STORED / "format-6-unfinished", tmp_path / "run")
    first, *rest = (run / "corpus.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "corpus.jsonl").mkdir()
    (tmp_path / "corpus.jsonl/test.jsonl").write_bytes(first)
    (tmp_path / "corpus.jsonl/train.jsonl").write_bytes(b"".join(rest))
    for name in ("config.yaml", "unfinished.json"):
        (run / name).write_text((run / name).read_text().replace("/data/", f"{tmp_path}/"))
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    with pytest.raises(hchunk.HchunkError, match="differs in: corpus"):
        hchunk.train(run / "config.yaml", out=run)
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before
