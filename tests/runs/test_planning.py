import json
import re
import shutil
from functools import partial
from itertools import groupby

import pytest

import hchunk
from hchunk import HchunkError
from hchunk.config.resolve import presets, resolve
from hchunk.config.trees import dump_yaml
from tests.helpers import SMALL, plan_of, prose, snapshot

plan = partial(hchunk.plan, timed=False)


def test_a_star_is_the_depth_closest_to_the_first_arm(config):
    def mismatch(count):
        return plan(config, ["arms.bpe.layout=[T4]", f"arms.hnet.layout=[C1, [T{count}], W1]"])["arms"]["hnet"]

    chosen = mismatch("*")
    best = min((mismatch(depth) for depth in range(3, 10)), key=lambda arm: abs(arm["mismatch"]))
    assert chosen == best
    assert chosen["layout"] not in ("[C1, [T3], W1]", "[C1, [T9], W1]")


def test_the_target_is_five_bytes_by_default_and_else_the_bpes_bytes_per_token(run, config):
    assert plan(config).arms["hnet"].bytes_per_unit == pytest.approx(5, rel=0.04)
    arms = plan(config, ["arms.hnet.recipe=lookup"])["arms"]
    text = prose(500, 3000)
    measured = len(text) / len(hchunk.load(run / "bpe").score(text).bits)
    assert arms["bpe"]["bytes_per_unit"] == pytest.approx(measured, rel=0.03)
    assert arms["hnet"]["bytes_per_unit"] == pytest.approx(measured, rel=0.04)


@pytest.mark.parametrize("preset", [name for name in presets() if name not in ("vocabulary", "finetune")])
def test_every_preset_can_be_planned_and_its_arms_match(preset, config):
    tokens = ["bpe", "unigram"] if preset == "quickstart" else ["bpe"]
    text = [f"data.train={config.parent / 'corpus.jsonl'}"] if preset.startswith("large") else []
    arms = plan(preset, [*text, *(f"arms.{name}.tokenizer.max_bytes=4e5" for name in tokens)])["arms"]
    assert list(arms) == ["bpe", "hnet", *tokens[1:]]
    assert all(arm["steps"] > 100 for arm in arms.values())


def test_the_quickstart_warns_only_of_the_passages_that_its_own_corpus_repeats():
    planned = plan("quickstart", [f"arms.{name}.tokenizer.max_bytes=4e5" for name in ("bpe", "unigram")])
    assert [warning for warning in planned.warnings if "left out of the scores" not in warning] == []


@pytest.mark.parametrize(
    ("setting", "aid"),
    [
        ("copy_orders=2", "copying"),
        ("ngram_table=selected", "selected n-grams"),
        ("frequent_units=8", "a grouped head"),
    ],
)
def test_an_aid_that_only_some_arms_have_withholds_the_verdict(config, setting, aid):
    def warned(*arms):
        causes = plan(config, ["recipe=hashed", *(f"arms.{name}.{setting}" for name in arms)]).withheld
        return [cause.split()[1] for cause in causes if f" has {aid}" in cause]

    assert [warned(), warned("hnet"), warned("bpe"), warned("bpe", "hnet")] == [[], ["hnet"], ["bpe"], []]


@pytest.mark.parametrize("chunker", ["learned", "entropy"])
def test_match_gives_the_first_arms_parameters_and_a_gap_of_a_tenth_withholds_the_verdict(config, chunker):
    def planned(rows):
        keys = ["arms.bpe.ngram_rows=1024", "arms.hnet.layout=[C1, [T3], W1]"]
        keys += [f"arms.hnet.chunker.kind={chunker}", f"arms.hnet.ngram_rows={rows}"]
        found = plan(config, keys)
        ratio = found.arms["hnet"].parameters / found.arms["bpe"].parameters
        return ratio, any(f" has {max(ratio, 1 / ratio):.2f} times " in cause for cause in found.withheld)

    assert planned("match") == (pytest.approx(1, abs=2e-4), False)
    found = [planned(rows) for rows in (1, 1000, 1500, 2000, 2500, 3000, 6000)]
    assert [warned for _, warned in found] == [max(ratio, 1 / ratio) > 1.1 for ratio, _ in found]
    assert [warned for warned, _ in groupby(warned for _, warned in found)] == [True, False, True]


@pytest.mark.parametrize(("preset", "millions"), [("large", 680), ("large-2stage", 870)])
def test_the_large_shapes_have_the_papers_sizes(preset, millions, config):
    arms = plan(preset, [f"data.train={config.parent / 'corpus.jsonl'}"])["arms"]
    assert arms["hnet"]["parameters"] / 1e6 == pytest.approx(millions, rel=0.01)
    blocks = arms["bpe"]["parameters"] - 2 * arms["bpe"]["embedding_parameters"]
    assert blocks == pytest.approx(24 * 12 * 1536**2, rel=0.001)


def test_a_small_vocabulary_many_epochs_and_text_that_is_not_utf8_are_flagged(config, tmp_path):
    (tmp_path / "latin.txt").write_bytes(prose(0, 2000).replace("e", "é").encode("latin-1"))
    overrides = [f"data.train={tmp_path / 'latin.txt'}", "arms.bpe.tokenizer.vocab_size=5000", "flops=1e11"]
    warnings = " ".join(plan(config, overrides)["warnings"])
    assert all(text in warnings for text in ("of 5,000 tokens", "epochs, so overfitting", "are not UTF-8"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("flops=1e6", "flops: .* too small for one step of bpe"),
        ("arms.hnet.width=[256, 256]", "arms.hnet.layout: .* outer blocks alone cost"),
        ("arms.bpe.width=[2048]", "arms.hnet.layout: .* over 1024 blocks"),
        ("data.train=nowhere", "nowhere: no such file"),
        ("data.test=nowhere", "nowhere: no such file"),
        ("device=cuda:99", "device: .* not available"),
    ],
)
def test_an_impossible_run_is_refused_before_anything_is_written(config, tmp_path, override, message):
    with pytest.raises(HchunkError, match=message):
        hchunk.train(config, [override], out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("keys", "ignored"),
    [
        (["chunker={kind: stride, guidance: 0.5, controller: false}"], ["guidance", "controller"]),
        (["chunker={kind: space, ratio_weight: 2}"], ["ratio_weight"]),
        (["chunker={kind: entropy, controller: false}"], ["controller"]),
        (["chunker={kind: learned, guidance: 0.5, controller: true}"], []),
        (["chunker={kind: space, max_length: 9, pooling: max}"], []),
        (["chunker.kind=stride", "recipe=paper"], []),
    ],
)
def test_a_key_that_the_chunker_ignores_gets_a_warning_and_a_saved_recipe_does_not(config, tmp_path, keys, ignored):
    keys = [f"arms.hnet.{key}" for key in keys]
    assert re.findall(r"chunker\.(\w+) does nothing", " ".join(plan(config, keys).warnings)) == ignored
    (tmp_path / "saved.yaml").write_text(dump_yaml(resolve(config, keys).model_dump()))
    warnings = plan(tmp_path / "saved.yaml")["warnings"]
    assert any("does nothing" in warning for warning in warnings) == bool(ignored)


def test_an_entropy_models_table_counts_among_the_embeddings(config):
    table = ["arms.hnet.ngram_rows=2048", "arms.hnet.ngram_slices=1", "arms.hnet.output_rows=0"]
    stride, entropy = (
        plan(config, [*table, f"arms.hnet.chunker.kind={kind}"])["arms"]["hnet"] for kind in ("stride", "entropy")
    )
    assert stride["embedding_parameters"] == (257 + 2048) * 16
    assert entropy["embedding_parameters"] == (257 + 2048) * (16 + 8)


TOKENS = {"tokenizer": {"vocab_size": 320}, "layout": ["T2"], "width": 32}
BYTES = {"layout": ["C1", ["T2"], "C1"], "width": [16, 32]}


@pytest.mark.parametrize("arms", [{"bpe": TOKENS, "hnet": BYTES}, {"hnet": BYTES, "bpe": TOKENS}, {"hnet": BYTES}])
def test_tables_are_sized_to_the_model_by_default(config, arms):
    given = {"data": {"train": config.with_name("corpus.jsonl")}, "flops": 1e10, "context": 64, "arms": arms}
    sizes = hchunk.plan(given, timed=False).arms
    hnet = sizes["hnet"]
    if tokens := sizes.get("bpe"):
        assert tokens.embedding_parameters == 321 * 32 + 320 * 30  # A table's row is six slices of five.
        assert abs(hnet.parameters - tokens.parameters) <= 8
    else:
        ngram_table = hnet.embedding_parameters - 16 * (257 + 2500)
        assert ngram_table / hnet.parameters == pytest.approx(0.5, abs=0.001)


@pytest.mark.usefixtures("no_plots")
def test_after_prepare_training_adds_nothing_to_the_cache(config, tmp_path, monkeypatch, cli):
    monkeypatch.setenv("HCHUNK_CACHE", str(cache := tmp_path / "cache"))
    assert f"is ready in {cache}" in cli("prepare", config, *SMALL).stdout
    prepared, before = json.loads(cli("prepare", config, *SMALL, "--json").stdout), sorted(cache.rglob("*"))
    assert hchunk.train(config, SMALL, out=tmp_path / "run")["corpus"]["hash"] == prepared["hash"]
    assert sorted(set(cache.rglob("*")) - {*cache.glob("check-*"), *cache.glob("check-*/*")}) == before


def test_an_output_table_has_a_row_for_each_token_of_the_first_token_arm(config):
    arms = plan_of(config, "arms.bpe.tokenizer={kind: char}").arms
    assert len(arms["hnet"].model.network.output_table.vectors) == arms["bpe"].model.bpe.vocab_size == 256


def plan_by_hand(config, **arms):
    data = {"train": config.with_name("corpus.jsonl")}
    return hchunk.plan({"data": data, "flops": 1e10, "context": 64, "arms": arms}, timed=False)


def test_a_wide_byte_level_still_gets_a_table_or_there_is_no_verdict(config):
    wide = BYTES | {"width": [48, 32]}
    bpe, hnet = plan_by_hand(config, bpe=TOKENS, hnet=wide).arms.values()
    assert (hnet.embedding_parameters, abs(bpe.parameters - hnet.parameters) <= 15) == ((257 + 2 * 320) * 48, True)
    withheld = plan_by_hand(config, bpe=TOKENS | {"ngram_rows": 320}, hnet=wide).withheld
    assert any("hnet's n-gram table has only one row" in cause for cause in withheld)


def test_a_first_arm_with_no_table_sets_the_size_that_the_others_match(config):
    first, second = plan_by_hand(config, none=TOKENS | {"ngrams": [], "layout": ["T3"]}, table=TOKENS).arms.values()
    assert abs(first.parameters - second.parameters) <= 15


def test_a_plan_shows_each_arms_own_widths_batch_and_rates(config):
    planned = plan(config, ["training.muon_lr=0.013", "arms.hnet.training={optimizer: adamw, batch_size: 5}"])
    rows = {cells[0]: cells[1:] for line in repr(planned).splitlines() if (cells := re.split("  +", line.strip()))}
    assert (rows["widths"], rows["windows in a batch"]) == (["32", "16, 32"], ["8", "5"])
    assert (rows["Muon's learning rate"], rows["AdamW's learning rate"]) == (["0.013"], ["0.006", "0.006"])
    assert "at a context of 64 bytes" in repr(planned)


def test_the_text_that_a_plan_asks_for_is_where_the_verdict_ends(config):
    usual = plan(config)
    assert "corpus is small" not in repr(usual)
    for share, withheld in (0.98, False), (1.02, True):
        planned = plan(config, {"flops": share * usual.flops * usual.corpus.train.bytes / usual.bytes_needed})
        assert any("epochs" in cause for cause in planned.withheld) == withheld == ("for a verdict" in repr(planned))
        assert "for no text to repeat" in repr(planned)


def test_parameters_sizes_the_arms_or_the_plan_says_that_it_did_not(config):
    keys = [f"data.train={config.parent / 'corpus.jsonl'}", "parameters=3e4"]
    planned = plan("auto", keys)
    assert [arm.parameters for arm in planned.arms.values()] == pytest.approx([3e4, 3e4], rel=0.07)
    assert ("asked for" in repr(planned), "never been measured" in repr(planned)) == (False, True)
    assert "not the 30,000 that were asked for" in repr(plan("auto", [*keys, "arms.bpe.width=64"]))


@pytest.mark.usefixtures("no_plots")
def test_the_config_that_a_plan_writes_trains_the_same_run_from_anywhere(config, tmp_path, monkeypatch, cli):
    keys = ["data.train=corpus.jsonl", "data.max_bytes=2e4", "parameters=1e4", "flops=1e8", "curve.points=1"]
    keys += ["rival=false", "device=cpu"]
    file = tmp_path / "a.yaml"
    monkeypatch.chdir(config.parent)
    assert "hchunk train" in cli("plan", "auto", *keys, "--no-timed", "--out", file).stdout
    planned = plan("auto", keys)
    monkeypatch.chdir(tmp_path)
    assert plan(file).arms == planned.arms
    hchunk.train(file, out="run")
    assert resolve("run/config.yaml") == resolve(file)


def test_a_plan_replaces_no_file_unasked_and_never_an_input_or_a_runs_config(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "run")
    (tmp_path / "texts").mkdir()
    shutil.copy(run.parent / "corpus.jsonl", "texts")
    for name in ("given.yaml", "mine.yaml"):
        shutil.copy(run.parent / "tiny.yaml", name)
    write, before = partial(plan, "given.yaml", ["data.train=texts"]), snapshot(tmp_path)
    for out, overwrite, message in [
        ("mine.yaml", False, "exists already"),
        ("given.yaml", True, "part of an input"),
        ("texts/corpus.jsonl", True, "part of an input"),
        ("run/config.yaml", True, "a file of a run"),
        ("texts/new.yaml", True, "would become part of the corpus"),
        ("runs/first", False, "ends in .yaml"),
        (None, True, "--overwrite needs --out"),
    ]:
        with pytest.raises(HchunkError, match=message):
            write(out=out, overwrite=overwrite)
    assert snapshot(tmp_path) == before
    write(out="mine.yaml", overwrite=True)
    assert resolve("mine.yaml").data.train == [str(tmp_path / "texts")]
