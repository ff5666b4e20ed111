"""A finished run goes on to a larger budget as if it had had that budget from the start."""

import json
import os
import shlex
import shutil

import pytest
import yaml

import hchunk
from hchunk import HchunkError
from hchunk.evaluation.pools import find_pools
from hchunk.training import arm as arm_plan
from tests.helpers import SHALLOW, STORED, assert_same_run, metrics_of, plan_of, prose, snapshot, write_jsonl

pytestmark = pytest.mark.usefixtures("no_plots")

FIRST = [*SHALLOW, "data.max_bytes=30000", "training.warmup=0.2", "flops=2e8"]
ARMS = "bpe", "hnet"


@pytest.fixture(scope="module")
def first(config, tmp_path_factory, no_plots):
    hchunk.train(config, FIRST, out=(out := tmp_path_factory.mktemp("first")))
    return out


@pytest.fixture(scope="module")
def unbroken(config, tmp_path_factory, no_plots):
    """A run with twice the budget from the start, and a warm-up of the same FLOPs."""
    hchunk.train(config, [*FIRST, "flops=4e8", "training.warmup=0.1"], out=(out := tmp_path_factory.mktemp("unbroken")))
    return out


def commands(run):
    return [json.loads(line) for line in (run / "commands.jsonl").read_text().splitlines()]


def test_a_continued_run_equals_an_unbroken_one_and_takes_only_the_remaining_steps(
    first, unbroken, tmp_path, count_steps
):
    before, taken = snapshot(first), count_steps()
    results = hchunk.train(first, ["flops=4e8"], out=tmp_path)
    assert_same_run(tmp_path, unbroken)
    assert snapshot(first) == before
    assert (tmp_path / "hnet.history.jsonl").read_text() == (unbroken / "hnet.history.jsonl").read_text()
    assert not [*tmp_path.glob("*/*decay*"), *tmp_path.glob("*/checkpoint*")]

    (record,) = commands(tmp_path)
    assert record["command"] == f"hchunk train {first} flops=4e8 --out {tmp_path}"
    source = record["continues"]
    assert (source["run"], source["flops"]) == (str(first), 2e8)
    assert len(taken) == sum(results.arms[name].steps - source["arms"][name]["steps"] for name in ARMS)
    for name in ARMS:
        rows = metrics_of(first / name)
        kept, following = rows[source["arms"][name]["steps"] - 1 :][:2]
        assert source["arms"][name]["flops"] == kept["flops"] <= 0.4 * 2e8 < following["flops"] + rows[0]["flops"]
        assert results.arms[name].flops == pytest.approx(4e8, rel=0.02)


def test_a_continued_run_resumes_and_goes_on_again_without_the_first(first, unbroken, tmp_path, crash_at, monkeypatch):
    def no_links(*_):
        raise OSError

    monkeypatch.setattr(os, "link", no_links)
    earlier, middle = shutil.copytree(first, tmp_path / "first"), tmp_path / "middle"
    with crash_at(2):
        hchunk.train(earlier, {"flops": 2.01e8}, out=middle)  # It is too short to keep a later checkpoint.
    shutil.rmtree(earlier)
    with pytest.raises(HchunkError, match=f"Finish it with: hchunk train {middle} --out {middle}"):
        hchunk.train(middle, ["flops=4e8"], out=tmp_path / "last")
    hchunk.train(middle, out=middle)
    hchunk.train(middle, ["flops=4e8"], out=tmp_path / "last")
    assert_same_run(tmp_path / "last", unbroken)
    assert ["continues" in record for record in commands(middle)] == [True, False]


@pytest.mark.slow
def test_an_arm_with_no_checkpoint_starts_again_and_ends_the_same(first, unbroken, tmp_path, caplog):
    earlier = shutil.copytree(first, tmp_path / "first")
    (kept := earlier / "hnet.before-decay.safetensors").write_bytes(kept.read_bytes()[:-4] + b"oops")
    with pytest.raises(HchunkError, match=r"hnet\.before-decay\.safetensors: is damaged"):
        hchunk.train(earlier, ["flops=4e8"], out=tmp_path / "new")
    kept.unlink()
    caplog.set_level("INFO", "hchunk")
    hchunk.train(earlier, ["flops=4e8"], out=tmp_path / "new")
    assert "hnet is trained from the start" in caplog.text
    assert_same_run(tmp_path / "new", unbroken)


@pytest.mark.slow
def test_with_no_decay_the_short_last_step_is_not_kept(config, tmp_path):
    keys = [*FIRST, "arms.hnet=null", "training.decay=0", "training.warmup=0", "flops=1e8"]
    hchunk.train(config, keys, out=tmp_path / "first")
    hchunk.train(tmp_path / "first", ["flops=2e8"], out=tmp_path / "continued")
    hchunk.train(config, [*keys, "flops=2e8"], out=tmp_path / "unbroken")
    assert len({(tmp_path / run / "bpe/model.safetensors").read_bytes() for run in ("continued", "unbroken")}) == 1


def test_an_arm_that_joins_later_gets_the_first_budgets_warm_up_and_sample(config, monkeypatch):
    monkeypatch.setattr(arm_plan, "SELECTION_BYTES", (1000, 2000, 3000))
    plan = plan_of(config, *FIRST, "recipe=lookup", "rival=true", "flops=2e15", "first_flops=5e13")
    arms = plan.with_rival(config.parent / "run").arms
    assert {name: (arm.selection_bytes, arm.settings.warmup) for name, arm in arms.items()} == dict.fromkeys(
        [*ARMS, "unigram"], (1000, pytest.approx(0.005))
    )


def test_a_plan_of_a_continued_run_counts_only_the_time_of_its_remaining_steps(first):
    further = hchunk.plan(first, ["flops=4e8"], on="T4")
    anew = hchunk.plan(first / "config.yaml", ["flops=4e8"], on="T4")
    # The checkpoints lie just before 40% of half the budget.
    assert 0.8 <= further.seconds_estimated / anew.seconds_estimated < 0.85
    assert further.seconds_estimated == pytest.approx(sum(arm.seconds_estimated for arm in further.arms.values()))
    assert further.notes[0].startswith("bpe goes on from step")
    with pytest.raises(HchunkError, match="these differ: seed"):
        hchunk.plan(first, ["flops=4e8", "seed=1"])


def test_models_are_pooled_only_if_their_first_budget_is_the_same(first, tmp_path):
    for name, first_flops in {"unbroken": None, "as given": 2e8, "half": 1e8, "half too": 1e8, "less": 5e7}.items():
        path = shutil.copytree(first, tmp_path / name) / "config.yaml"
        path.write_text(
            yaml.safe_dump(yaml.safe_load(path.read_text()) | {"first_flops": first_flops}, sort_keys=False)
        )
    pools = find_pools({model.parent.name: model for model in tmp_path.glob("*/bpe")}).values()
    assert {pool.arm for pool in pools} == {"bpe"}  # A run and its continuation lie on one curve over budgets.
    assert sorted(sorted(pool.all_models) for pool in pools) == [
        ["as given", "unbroken"],
        ["half", "half too"],
        ["less"],
    ]


@pytest.mark.slow
def test_continued_runs_are_seeds_of_each_other_but_not_of_a_run_with_a_longer_warm_up(config, first, tmp_path):
    keys = ["arms.hnet=null", "flops=2.5e8"]
    hchunk.train(first, keys, out=tmp_path / "continued")
    hchunk.train(config, [*FIRST, *keys, "seed=1", "first_flops=2e8"], out=tmp_path / "alike")
    hchunk.train(config, [*FIRST, *keys, "seed=2"], out=tmp_path / "unbroken")
    pools = find_pools({name: tmp_path / name / "bpe" for name in ("continued", "alike", "unbroken")})
    assert [pool.members for pool in pools.values()] == [["continued", "alike"], ["unbroken"]]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["seed=1"], r"give flops above its 2e8\. .* from the start, run: hchunk train \S+config\.yaml seed=1 --out"),
        (["flops=1e8"], "give flops above its 2e8"),
        (["flops=4e8", "seed=1"], r"these differ: seed \(was 0, now 1\)\."),
        (["flops=4e8", "arms.bpe.training.decay=0.1"], r"these differ: arms\.bpe\.training\.decay"),
        (["flops=4e8", "first_flops=4e8"], "these differ: first_flops"),
    ],
)
def test_any_change_but_a_larger_budget_is_refused_before_anything_is_written(first, tmp_path, keys, message):
    with pytest.raises(HchunkError, match=message):
        hchunk.train(first, keys, out=tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_folder_that_cannot_be_continued_says_why(first, tmp_path):
    for run, out, message in (
        (STORED / "format-10", tmp_path, r"no checkpoint from before the decay.* \S+config\.yaml flops=1e15"),
        (first, first / "more", "is inside"),
        (first / "hnet", tmp_path, r"a folder with no config\.yaml"),
    ):
        with pytest.raises(HchunkError, match=message):
            hchunk.train(run, ["flops=1e15"], out=out)


def test_raising_the_budget_in_place_prints_the_command_that_works(config, first, tmp_path, cli):
    run = shutil.copytree(first, tmp_path / "my run")
    refused = cli("train", config, *FIRST, "flops=2.1e8", "--out", run)
    assert refused.exit_code == 2
    assert cli(*shlex.split(refused.stderr.rpartition("run: hchunk")[2])).exit_code == 0
    assert yaml.safe_load((tmp_path / "my run-2.1e8/config.yaml").read_text())["first_flops"] == 2e8


@pytest.mark.slow
def test_a_run_inside_its_corpus_is_continued_once_it_is_excluded(config, tmp_path):
    write_jsonl(tmp_path / "corpus.jsonl", [prose(seed, 60) for seed in range(60)])
    hchunk.train(config, [*SHALLOW, "arms.hnet=null", f"data.train={tmp_path}"], out=tmp_path / "runs/first")
    hchunk.train(tmp_path / "runs/first", ["flops=1.1e8", "data.exclude=runs/"], out=tmp_path / "runs/new")
    assert commands(tmp_path / "runs/new")[0]["continues"]["arms"]["bpe"]["steps"]


def test_a_run_records_each_command_that_trained_once(config, first, tmp_path):
    run = shutil.copytree(first, tmp_path / "run")
    hchunk.train(run, out=run)  # It is finished, so nothing is trained.
    (record,) = commands(run)
    assert shlex.split(record["command"]) == ["hchunk", "train", str(config), *FIRST, "--out", str(first)]
    assert (record["hchunk"], record["directory"], record["plugins"]) == (hchunk.__version__, os.getcwd(), {})
