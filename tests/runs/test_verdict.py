"""A winner is named only when the comparison holds."""

import json
import random
import shutil

import pytest
import yaml

import hchunk
from hchunk.evaluation import intervals
from tests.data.helpers import write
from tests.helpers import plan_of, prose, write_jsonl

pytestmark = pytest.mark.usefixtures("no_figures")

# `auto`, at a size that takes a second an arm.
ROWS = [[1e9, 1, 8, 1, 8, 340, 120, [2], 64, 3, 0.03, 0.02, 0, 2]]
QUICK = [f"sizes={ROWS}", "flops=2.4e8", "device=cpu", "curve={points: 1, max_bytes: 64}", "data.holdout_bytes=4000"]
CODONS = ["".join(random.Random(number).choices("ACGT", k=3)) for number in range(14)]


def genes(seed, count=100):
    return "".join(random.Random(seed).choices(CODONS, k=count))


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpora")
    fasta = "".join(f">{seed}\n{genes(seed)[:150]}{genes(seed)[150:].lower()}\n" for seed in range(300))
    return {
        "prose": f"data.train={write_jsonl(folder / 'a.jsonl', [prose(seed, 60) for seed in range(300)])}",
        "dna": f"data.train={write(folder / 'a.fa', fasta.encode())}",
    }


@pytest.fixture(scope="module")
def dna_run(corpora, tmp_path_factory, no_figures):
    """Its H-Net is taken to be level with its BPE."""
    out = tmp_path_factory.mktemp("dna") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hchunk.runs.results.bytes_contend", lambda *_: True)
        return out, hchunk.train("auto", [*QUICK, corpora["dna"]], out=out)


def planned(*overrides):
    return plan_of("auto", *QUICK, *overrides)


@pytest.mark.parametrize(
    ("corpus", "keys", "rival"),
    [
        ("prose", [], {"kind": "unigram", "vocab_size": 340}),
        ("dna", [], {"kind": "kmer", "k": 3}),
        ("dna", ["arms.bpe.tokenizer.kind=unigram"], {"kind": "kmer", "k": 3}),
        ("prose", ["arms.bpe.tokenizer.kind=unigram"], None),
        ("dna", ["arms.bpe.tokenizer.kind=kmer"], {"kind": "kmer", "k": 3}),
        ("dna", ["arms.bpe.tokenizer={kind: kmer, k: 3}"], None),
        ("prose", ["arms.hnet=null"], None),
        ("prose", ["rival=false"], None),
    ],
)
def test_the_rival_suits_the_corpus_and_has_the_baselines_parameters(corpora, tmp_path, corpus, keys, rival):
    plan = planned(corpora[corpus], *keys)
    assert list(plan.rival) == [rival and rival["kind"]] * bool(rival)
    if rival:
        assert plan.rival[rival["kind"]].tokenizer.model_dump().items() >= rival.items()
        whole = plan.with_rival(tmp_path)
        sizes = [whole.arms[name].model.sizes() for name in ("bpe", rival["kind"])]
        assert sizes[1].parameters == pytest.approx(sizes[0].parameters, rel=0.05)
        assert (sizes[0].main_parameters, whole.rival) == (sizes[1].main_parameters, {})


def test_plan_says_that_the_rival_may_be_trained(corpora, cli):
    assert "the run also trains kmer" in cli("plan", "auto", *QUICK, corpora["dna"], "--no-timed").stdout


def test_a_run_trains_the_rival_and_its_command_finds_it_again(dna_run, corpora):
    out, results = dna_run
    assert (
        list(results.arms) == list(yaml.safe_load((out / "config.yaml").read_text())["arms"]) == ["bpe", "hnet", "kmer"]
    )
    assert results.arms["kmer"].units == "3-mer tokens"
    assert hchunk.train("auto", [*QUICK, corpora["dna"]], out=out) == results
    again = hchunk.evaluate(out)
    assert (again.winner, again.withheld) == (results.winner, results.withheld)


def test_a_run_that_stopped_before_its_rival_was_trained_goes_on_with_it(dna_run, corpora, tmp_path):
    out = shutil.copytree(dna_run[0], tmp_path / "run")
    shutil.rmtree(out / "kmer")
    assert hchunk.train("auto", [*QUICK, corpora["dna"]], out=out).comparisons == dna_run[1].comparisons


def test_a_tokenizer_that_is_clearly_ahead_wins_and_needs_no_rival(corpora, tmp_path):
    results = hchunk.train("auto", [*QUICK, corpora["prose"], "flops=6e8"], out=tmp_path)
    assert (list(results.arms), results.winner, results.withheld) == (["bpe", "hnet"], "bpe", [])
    assert json.loads((tmp_path / "results.json").read_text())["winner"] == "bpe"


def test_bpe_alone_is_no_baseline_on_dna(dna_run, monkeypatch):
    monkeypatch.setattr(intervals, "seed_spread", lambda *_, **__: 1)  # The arms are level.
    out, cause = dna_run[0], "k-mers are the baseline"
    assert any(cause in found for found in hchunk.evaluate([out / "bpe", out / "hnet"]).withheld)
    assert not any(cause in found for found in hchunk.evaluate(out).withheld)


def test_eval_reads_fasta_as_its_run_did_and_refuses_what_it_cannot_apply(dna_run, tmp_path):
    model, letters = dna_run[0] / "hnet", genes(999)
    upper, masked = (
        write(tmp_path / f"{n}.fa", f">a\n{own}".encode()) for n, own in enumerate([letters, letters.lower()])
    )
    assert hchunk.evaluate(model, masked).arms == hchunk.evaluate(model, upper).arms
    assert hchunk.evaluate(model, masked, fasta_upper=False).arms != hchunk.evaluate(model, upper).arms
    with pytest.raises(hchunk.HchunkError, match="--fasta-upper: no file was read as fasta"):
        hchunk.evaluate(model, write(tmp_path / "a.txt", letters.lower().encode()), fasta_upper=True)
    with pytest.raises(hchunk.HchunkError, match="--separator: no file was read as text"):
        hchunk.evaluate(model, upper, separator="x")
    with pytest.raises(hchunk.HchunkError, match="--field needs --data"):
        hchunk.evaluate(model, field="body")


def test_eval_takes_the_runs_encoding_and_format_where_they_apply(tmp_path):
    def lines(seeds):
        return [prose(seed, 20).replace("e", "é").strip() for seed in seeds]

    train = write(tmp_path / "a.txt", "\n".join(lines(range(200))).encode("cp1252"))
    keys = [f"data.train={train}", "data.encoding=cp1252", "data.format=lines", "arms.hnet=null", "flops=2e7"]
    hchunk.train("auto", [*QUICK, *keys], out=(out := tmp_path / "run"))
    other, size = "\n".join(lines([900, 901])), len("".join(lines([900, 901])).encode())
    assert hchunk.evaluate(out, write(tmp_path / "b.txt", other.encode("cp1252"))).arms["bpe"].bytes_scored == size
    assert hchunk.evaluate(out, write_jsonl(tmp_path / "b.jsonl", lines([900, 901]))).arms["bpe"].bytes_scored == size
    with pytest.raises(hchunk.HchunkError, match="Give --encoding utf-8"):
        hchunk.evaluate(out, write(tmp_path / "c.txt", other.encode()))
    assert hchunk.evaluate(out, tmp_path / "c.txt", encoding="utf-8").arms["bpe"].bytes_scored == size


@pytest.mark.parametrize("kind", ["bpe", "unigram", "wordpiece"])
def test_an_outside_tokenizer_is_cut_to_the_budgets_vocabulary_unless_told_otherwise(corpora, tmp_path, kind):
    file = tmp_path / "tokenizer.json"
    large = hchunk.train_tokenizer([prose(0, 9000).encode()], {"kind": kind, "vocab_size": 460}, out=file)
    assert large.vocab_size > 340
    source = f"arms.bpe.tokenizer.source={file}"
    whole = [["arms.bpe.tokenizer.cut_to=null"], [f"sizes={ROWS}".replace("340", "999")]]
    for keys, size in [([], 340), *((keys, large.vocab_size) for keys in whole)]:
        summary = hchunk.plan("auto", [*QUICK, corpora["prose"], source, *keys], timed=False)
        assert summary.arms["bpe"].vocab_size == size
        assert any("is cut to 340 tokens" in warning for warning in summary.warnings) == (size == 340)
    cut, text = planned(corpora["prose"], source).arms["bpe"].model.bpe, prose(7).encode() + bytes(range(256))
    assert cut.decode(*cut.encode([text])) == text
    assert set(cut.pieces) <= {large.decode([token]) for token in range(large.vocab_size)}


@pytest.mark.parametrize(
    ("text", "flops", "key"),
    [
        (prose(0, 600).encode(), 2.5e8, "flops"),
        (prose(0, 20_000).encode(), 3e7, "flops"),
        (prose(0, 20_000).replace("e", "中").encode("gb18030"), 2.4e8, "data.encoding"),
    ],
    ids=["many epochs", "few steps", "not UTF-8"],
)
def test_an_unfit_comparison_gets_no_verdict_and_that_is_said_before_the_first_step(
    text, flops, key, tmp_path, caplog, cli, before_step
):
    keys = [*QUICK, f"data.train={write(tmp_path / 'a.txt', text)}", f"flops={flops}", "context=16"]
    said = []
    before_step(1, lambda: said.extend(caplog.messages))
    results = hchunk.train("auto", keys, out=tmp_path / "run")
    shown = [cli("plan", "auto", *keys, "--no-timed").stdout, repr(results), cli("eval", tmp_path / "run").stdout]
    for first in [next(line for line in said if "verdict" in line), *(output.splitlines()[0] for output in shown)]:
        assert (first[:11], key in first) == ("No verdict:", True)
    assert (results.winner, results.comparisons[0].winner, list(results.arms)) == (None, None, ["bpe", "hnet"])


def test_a_run_goes_on_under_other_ways_of_reading_wherever_they_give_the_same_text(corpora, tmp_path):
    keys = [*QUICK, corpora["dna"], "flops=3e7", "arms.hnet=null"]
    first = hchunk.train("auto", [*keys, "data.holdout_groups=true", "data.fasta.split_at_n=999"], out=tmp_path)
    assert hchunk.train("auto", keys, out=tmp_path) == first
    with pytest.raises(hchunk.HchunkError, match=r"differs in: corpus, .*data.fasta.upper \(was True, now False\)"):
        hchunk.train("auto", [*keys, "data.fasta.upper=false"], out=tmp_path)


def test_a_sweep_compares_methods_as_arms_tunes_rates_away_and_trains_the_rival(
    corpora, tmp_path, monkeypatch, inline_workers
):
    monkeypatch.setattr("hchunk.sweeps.sweep.bytes_contend", lambda *_: True)
    grid = [*QUICK, corpora["prose"], "arms.hnet.chunker.kind=stride,space", "arms.bpe.training.muon_lr=0.01,0.02"]
    result = hchunk.sweep("auto", grid, out=tmp_path)
    trials = {arm: point.trials for arm, (point,) in result.report.scaling.points.items()}
    assert trials == {"bpe": 2, "unigram": 2, "hnet chunker.kind=stride": 1, "hnet chunker.kind=space": 1}
    assert all(arm in repr(result) for arm in trials)
    models = [tmp_path / row.models[0] for row in result.ranking if row.rank == 1]
    first, *rest = repr(hchunk.evaluate(models)).splitlines()
    assert ("seed=0" in first, max(map(len, rest)) <= 100) == (False, True)
