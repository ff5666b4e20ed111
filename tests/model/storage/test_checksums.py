"""No model is used in silence once a file that decides its scores has changed."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import pytest

import hchunk
from hchunk import HchunkError
from tests.helpers import STORED, prose, shake

TEXTS = [prose(seed, 20) for seed in range(3)]


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(STORED / "format-7/bpe", tmp_path / "my model")


def edit_json(path, change):
    change(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))


def swap_tokens(tokenizer):
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["e"] = ids["e"], ids["a"]


EDITS = {
    "model.safetensors": shake,
    "tokenizer.json": lambda folder: edit_json(folder / "tokenizer.json", swap_tokens),
    "config.json": lambda folder: edit_json(folder / "config.json", lambda c: c["arm"].update(norm_epsilon=0.001)),
}


def scored(model):
    results = hchunk.evaluate(model, TEXTS)
    (arm,) = results.arms.values()
    return arm.bits_per_byte, [warning for warning in results.warnings if "accepted" in warning]


def test_the_weights_checksum_is_what_sha256sum_prints(run):
    recorded = json.loads((run / "hnet/config.json").read_text())["checksums"]
    assert recorded["model.safetensors"] == hashlib.sha256((run / "hnet/model.safetensors").read_bytes()).hexdigest()


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_refused_until_it_is_accepted_and_is_then_reported_until_it_is_undone(model, name, cli):
    (before, _), original = scored(model), (model / name).read_bytes()
    EDITS[name](model)
    with pytest.raises(HchunkError, match=f"^{re.escape(str(model / name))}: .* hchunk accept '{model}'$"):
        scored(model)
    assert f"Accepted the edit of {name}" in cli("accept", model).stdout
    after, (warning,) = scored(model)
    assert (after != before, name in warning) == (True, True)
    (model / name).write_bytes(original)
    assert scored(model) == (before, [])


def test_accepting_one_edit_accepts_no_later_one(model):
    shake(model)
    hchunk.accept(model)
    shake(model)
    with pytest.raises(HchunkError, match="hchunk accept"):
        hchunk.load(model)


@pytest.mark.parametrize(
    "command",
    [
        "generate {model} hello",
        "boundaries {model} {text}",
        "boundaries {other} {text} --against {model}",
        "convert {model} --out {out}",
        "convert {model} --to transformers --out {out}",
        "train finetune start_from={model} data.train={text} flops=1e8 training.batch_size=1 --out {out}",
    ],
)
def test_every_command_that_loads_a_model_checks_it(model, tmp_path, command, cli):
    shake(model)
    paths = {"model": model, "other": STORED / "format-7/hnet", "text": STORED / "format-7-unfinished/corpus.jsonl"}
    done = cli(*(word.format(**paths, out=tmp_path / "out") for word in command.split()))
    assert (done.exit_code, f"{model / 'model.safetensors'}: not what" in done.stderr) == (2, True)


def test_a_model_from_the_hub_is_checked_and_accepting_it_spares_the_hubs_shared_files(model, hub):
    shake(model)
    hub.add("someone/model", model)
    with pytest.raises(HchunkError, match="hchunk accept") as refused:
        hchunk.load("someone/model")
    snapshot = Path(str(refused.value).partition("hchunk accept ")[2])
    shared = (snapshot / "config.json").resolve()
    hchunk.accept(snapshot)
    assert hchunk.load("someone/model").score("text").bits.sum() > 0
    assert shared.read_bytes() == (model / "config.json").read_bytes()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + json.dumps(json.loads(text), indent=4, ensure_ascii=False).replace("\n", "\r\n"),
        lambda text: json.dumps(json.loads(re.sub(r"\.0\b(?=,)", "", text)), sort_keys=True, separators=",:"),
    ],
    ids=["a mark and CRLF", "sorted, on one line, with whole numbers"],
)
def test_saving_the_json_again_is_no_edit(model, tmp_path, saved):
    before = scored(model)
    for name in ("config.json", "tokenizer.json"):
        (model / name).write_bytes(saved((model / name).read_text()).encode())
    assert (scored(model), hchunk.accept(model)) == (before, [])
    assert scored(hchunk.convert(model, out=tmp_path / "copy")) == before


def test_a_copy_of_an_edited_model_does_not_pass_for_the_trained_one(model, tmp_path):
    shake(model)
    hchunk.accept(model)
    assert json.loads((hchunk.convert(model, out=tmp_path / "copy") / "config.json").read_text())["origin"] is None


def test_an_older_folder_has_nothing_to_accept_and_gains_checksums_by_conversion(tmp_path):
    older = shutil.copytree(STORED / "format-6/bpe", tmp_path / "older")
    with pytest.raises(HchunkError, match="has no checksums"):
        hchunk.accept(older)
    assert (older / "config.json").read_bytes() == (STORED / "format-6/bpe/config.json").read_bytes()
    shake(copy := hchunk.convert(older, out=tmp_path / "copy"))
    with pytest.raises(HchunkError, match="hchunk accept"):
        hchunk.load(copy)
