import json
import math
import shlex
import shutil
from collections import Counter
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hchunk
from hchunk import HchunkError, migrations
from hchunk.config.resolve import Draft, resolve
from hchunk.evaluation import scored_models
from hchunk.model.plugins.registry import Bundle
from hchunk.sweeps import design, dispatch, jobs
from hchunk.sweeps.costs import Costs
from hchunk.sweeps.design import TUNING, Search, Setting, config_at, for_alphabet, open_sizes
from hchunk.sweeps.forecast import SECONDS_PER_STUDY, ArmCost, Cost, forecast
from hchunk.sweeps.ladder import Budget, Ladder, Planner, flops_at, step_of
from hchunk.sweeps.next_run import write_next_run
from hchunk.sweeps.study import StudyResult
from tests.helpers import STORED, Inline, plan_of, prose, write_jsonl

ROWS = [[10.0**power, 1, 8 * power - 40, 1, 8, 300, 64, [2], 64, 4, 0.02, 0.01] for power in range(6, 11)]


def test_a_config_gives_up_its_sizes_and_keeps_the_rest(config):
    template = open_sizes(Draft.read(config), ["arms.bpe.mlp_ratio=3"])
    small, large = config_at(template, 1e12), config_at(template, 1e16)
    assert list(large.arms) == ["tokens", "hnet"]
    assert all(large.arms[name].width > arm.width for name, arm in small.arms.items())
    tokens, hnet = large.arms.values()
    assert (large.context, tokens.mlp_ratio, hnet.attention_window, hnet.layout.stacks[-1]) == (64, 3, 8, "W1")
    assert tokens.layout.stacks[0] == hnet.layout.stacks[1] != small.arms["tokens"].layout.stacks[0]
    assert list(config_at(open_sizes(Draft.read("quickstart"), []), 1e12).arms) == ["tokens", "hnet"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--hours 0", "--hours: should be over 0"),
        ("--hours nan", "--hours: should be over 0"),
        ("--hours 1 arms.hnet.width=[8,16]", "arms.hnet.width: a study chooses"),
        ("--hours 1 arms.hnet=null", "at least two arms"),
        ("--hours 1 flop=1", 'Did you mean "flops"'),
        ("--hours 1 data.train=nowhere", "nowhere: no such file"),
        ("--hours 1 --submit timeout_min=5", "--submit needs --cluster"),
        ("--hours 1 --cluster pbs", "slurm"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, arguments, message, cli):
    done = cli("study", *arguments.split(), "--out", tmp_path / "out")
    assert (done.exit_code, message in done.stderr, (tmp_path / "out").exists()) == (2, True, False)


def cost_of(seconds, row=0, epochs=0, new_shape=0):
    arms = dict.fromkeys("ab", ArmCost(seconds, new_shape, 0, 0, False))
    return Cost(row, dict.fromkeys(range(-2, 2), arms), {}, epochs, [], 0, 0, 0, 0)


@given(st.lists(st.floats(1, 100), min_size=1, max_size=5), st.integers(1, 12))
def test_a_forecast_is_within_grahams_bound_of_the_least_possible(seconds, slots):
    """A budget has nine runs of two arms, in five rounds that follow each other."""
    work, chain = 18 * sum(seconds) / slots, 5 * max(seconds)
    found = forecast(list(map(cost_of, seconds)), slots)
    assert max(work, chain) - 1e-6 <= found.seconds - SECONDS_PER_STUDY <= work + chain + 1e-6
    assert found.busy == pytest.approx(work / (found.seconds - SECONDS_PER_STUDY))


def test_a_forecast_compiles_each_shape_once():
    """Each arm has four sizes and one other chunk length, which budgets of one row share."""
    same, apart = ([cost_of(1, row, new_shape=100) for row in rows] for rows in ((5, 5), (5, 6)))
    assert [forecast(costs, 1).seconds - SECONDS_PER_STUDY for costs in (same, apart)] == [1036, 2036]


@given(st.floats(1e6, 1e24))
def test_a_step_is_the_largest_budget_under_a_figure(flops):
    assert flops_at(step_of(flops)) <= flops < flops_at(step_of(flops) + 1)


@pytest.fixture
def laid_out(monkeypatch, tmp_path):
    """Ladders for a machine on which each arm does 1e10 FLOPs a second, and reads the corpus once in 1e15 FLOPs."""

    def lay_out(hours, slots=1, above=None, *overrides):
        template = open_sizes(Draft.read("auto"), ["device=cpu", *overrides])
        return Planner(template, tmp_path, 3600 * hours, slots, slots, above, Bundle.of([]), "cpu")(None)

    monkeypatch.setattr(Costs, "at", lambda _, flops: cost_of(flops / 1e10, epochs=flops / 1e15))
    monkeypatch.setattr(Costs, "time", lambda *_: None)
    monkeypatch.setattr(Costs, "compiles", lambda *_: False)
    return lay_out


@pytest.mark.parametrize("hours", [0.2, 1, 8, 100])
def test_the_ladder_fills_the_hours(laid_out, hours):
    budgets = laid_out(hours).budgets
    flops, seconds = [budget.flops for budget in budgets], sum(budget.seconds_estimated for budget in budgets)
    assert len(flops) >= 3
    assert [high / low for low, high in pairwise(flops)] == pytest.approx([4] * len(flops[1:]), 0.03)
    assert 0.75 * hours < seconds / 3600 <= hours
    assert 0 < seconds - 9 * 2 * sum(flops) / 1e10 < 160  # Eight runs an arm, an extension, and overheads.


def test_the_ladder_follows_the_slots_the_corpus_and_the_users_cap(laid_out):
    assert 1.5 < laid_out(8, 2).budgets[-1].flops / laid_out(8).budgets[-1].flops <= 2.05
    assert laid_out(8, 1, None, "flops=3e12").budgets[-1].flops == 2.5e12
    assert laid_out(1, 1, None, "size=-2").budgets[0].flops > 3e10  # It needs three rows below it.
    capped = laid_out(8000)
    assert (capped.budgets[-1].flops, "The corpus ends the ladder" in capped.notes[0]) == (4e15, True)
    with pytest.raises(
        HchunkError, match=r"--hours: the smallest study takes about .* Give at least (0\.\d+)"
    ) as error:
        laid_out(0.001)
    assert len(laid_out(float(str(error.value).split()[-1][:-1])).budgets) == 3


def test_idle_slots_get_more_seeds_and_budgets_but_never_a_smaller_top_budget(laid_out):
    few, many = laid_out(8, 2).budgets, laid_out(8, 16).budgets
    assert [budget.seeds for budget in few] == [None] * 4
    assert [budget.seeds for budget in many] == [None] * 6 + [5]
    assert [high.flops / low.flops for low, high in pairwise(many)] == pytest.approx([2] * 6, 0.03)
    assert many[-1].flops == 5e13  # Five rounds of the next budget, 6.3e13, would take 8.75 hours.


def test_more_hours_add_only_larger_budgets_and_too_few_add_none(laid_out):
    assert [budget.flops for budget in laid_out(12, 1, 1e12).budgets] == [4e12, 1.6e13]
    assert laid_out(0.1, 1, 1e12).budgets == laid_out(12, 1, 1e12, "flops=1e12", "context=512").budgets == []


def test_each_arm_finds_its_own_best_with_equal_trials(monkeypatch):
    """Tokens are best two sizes up, with Unigram, at half the rates. The H-Net is best as it starts."""
    template, scores, trained = open_sizes(Draft.read("auto"), []), {}, []
    usual, larger = config_at(template, 1e12), resolve(template, ["flops=1e12", "size=2"])

    def score(name, config):
        arm = config.arms[name]
        best = {"tokens": (larger, 0.5), "hnet": (usual, 1)}[name]
        units = arm.tokenizer.kind != "unigram" if arm.tokenizer else arm.chunker.bytes_per_chunk != 5
        rate = config.training_of(arm).muon_lr / usual.training.muon_lr
        return abs(math.log(arm.width[-1] / best[0].arms[name].width[-1])) + units + abs(math.log(rate / best[1]))

    def train(choices):
        points = []
        for choice in choices:
            point = SimpleNamespace(choice=choice, config=resolve(template, choice.overrides), folder=Path(str(choice)))
            point.run = SimpleNamespace(model=lambda arm: SimpleNamespace(exists=True))
            scores.update({point.folder / name: score(name, point.config) for name in point.config.arms})
            points.append(point)
        trained.extend(points)
        return points

    def rank(folders, device):
        best = {folder.name: name for name, folder in sorted(folders.items(), key=lambda item: -scores[item[1]])}
        return [SimpleNamespace(arm=arm, rank=1, models=[name]) for arm, name in best.items()]

    monkeypatch.setattr(design, "rank", rank)
    search = Search(template, 1e12, None)
    for found in search.rounds():
        search.trials += train(found.choices)
    assert [point.choice.varied[1] for point in trained] == [
        *("size=-1", "size=+0", "size=+1", "size=+2", "size=+3"),
        *("trial=other-units", "rates=0.5", "rates=2", "trial=best", "trial=best"),
    ]
    assert [point.config.seed for point in trained] == [0] * 8 + [1, 2]
    assert [score(name, point.config) for point in trained[-2:] for name in ("tokens", "hnet")] == [0] * 4
    (units,), (half, _) = (tuning.trials.values() for tuning in TUNING)
    settings = search.settings_of(search.best())
    assert (settings["tokens"], settings["hnet"].size) == ((2, (units, half)), 0)


@pytest.fixture(scope="module")
def studied(tmp_path_factory, no_figures, cli):
    """A real study of one tiny budget. Only the ladder is made up."""
    folder, trained, tested = tmp_path_factory.mktemp("study"), [], []
    splits = {"train": range(150), "validation": range(200, 212), "test": range(300, 311)}
    files = {name: write_jsonl(folder / f"{name}.jsonl", [prose(n, 12) for n in own]) for name, own in splits.items()}
    keys = [f"data.{name}={file}" for name, file in files.items()]
    keys += ["device=cpu", f"sizes={ROWS}", "curve={points: 1, max_bytes: 64}"]
    train_arms, with_progress = jobs.train_arms, scored_models._with_progress

    def lay_out(planner, advance):
        arms = dict.fromkeys(["tokens", "hnet"], 1)
        flops = 2 * planner.above if planner.above else 5e7
        return Ladder([Budget(flops=flops, seconds_estimated=30, seconds_a_run=arms, parameters=arms)], 64, [], [])

    def record(name, windows):
        tested.extend([name] * (len(windows.documents) == 11))
        return with_progress(name, windows)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "Worker", Inline)
        patch.setattr(Planner, "__call__", lay_out)
        patch.setattr(design, "MAX_EXTENSIONS", 0)
        patch.setattr(scored_models, "_with_progress", record)
        patch.setattr(jobs, "train_arms", lambda arms, out, *more: (trained.append(out), train_arms(arms, out, *more)))
        planned = cli("study", *keys, "--hours", 1, "--out", folder / "out", "--plan")
        untouched = not (trained or (folder / "out").exists())
        shown = cli("study", *keys, "--hours", 1, "--out", out := folder / "out").stdout
        longer = hchunk.study("auto", keys, hours=2, out=out, plan=True)
    return SimpleNamespace(
        planned=planned,
        untouched=untouched,
        shown=shown,
        first=StudyResult.parse(json.loads((out / "study.json").read_text())),
        longer=longer,
        trained=trained,
        tested=tested,
        out=out,
        keys=keys,
    )


def test_a_plan_lists_the_runs_that_are_then_trained_and_writes_nothing(studied):
    assert studied.untouched
    assert "16 runs" in studied.planned.stdout
    assert "Expect about 30.0 seconds" in studied.planned.stdout
    assert len(studied.trained) == len(studied.first.runs) == 16


def test_the_arms_get_equal_trials_and_only_the_winners_meet_the_test_split_once(studied):
    ranking, scaling = studied.first.ranking, studied.first.report.scaling
    assert Counter(row.arm for row in ranking) == {"tokens": 6, "hnet": 6}
    assert {"tokenizer.kind=bpe", "tokenizer.kind=unigram"} < {key for row in ranking for key in row.setting.split()}
    winners = [row for row in ranking if row.rank == 1]
    assert [row.seeds for row in winners] == [[0, 1, 2]] * 2
    assert len(studied.tested) == len(set(studied.tested)) == 6
    assert scaling.text == "the test split"


def test_the_answer_opens_the_output_and_the_report(studied):
    assert " ".join(studied.shown.split()).startswith(studied.first.answer)
    assert studied.shown.splitlines()[0] in (studied.out / "report/index.html").read_text()


@pytest.mark.slow
def test_a_repeated_study_trains_nothing_though_its_corpus_moved_and_a_run_lost_its_results(
    studied, tmp_path, monkeypatch, inline_workers
):
    out = shutil.copytree(studied.out, tmp_path / "out")
    keys = [key for key in studied.keys if not key.startswith("data.")]
    for name, _, file in (key.partition("=") for key in studied.keys if key.startswith("data.")):
        keys.append(f"{name}={shutil.copy(file, tmp_path)}")
    (lost := out / studied.trained[0].name / "results.json").unlink()
    monkeypatch.setattr(jobs, "train_arms", lambda *_: pytest.fail("An arm was trained again."))
    monkeypatch.setattr(design, "MAX_EXTENSIONS", 0)
    assert hchunk.study("auto", keys, hours=1, out=out).answer == studied.first.answer
    assert lost.exists()
    assert resolve(lost.with_name("config.yaml")).data.paths[0].startswith(str(tmp_path))


@pytest.mark.slow
def test_eval_of_a_study_gives_its_answer_on_one_screen(studied, cli):
    shown = cli("eval", studied.out).stdout
    assert " ".join(shown.split()).startswith(studied.first.answer)
    assert len(shown.splitlines()) <= 24


def test_a_study_ends_with_a_command_for_its_winners_at_four_times_the_budget(studied, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    program, command, file, flag, out = shlex.split(studied.shown.splitlines()[-1])
    assert (program, command, flag, out) == ("hchunk", "train", "--out", f"{studied.out}-2e8")
    config, plan = resolve(file), plan_of(file)
    assert (config.flops, config.compile, plan.corpus.hash) == (2e8, None, studied.first.corpus)
    for row in (row for row in studied.first.ranking if row.rank == 1):
        before = resolve(studied.out / row.models[0].partition("/")[0] / "config.yaml")
        old, new = before.arms[row.arm], config.arms[row.arm]
        assert (new.width, new.chunker) == (old.width, old.chunker)  # Both budgets have the same row of ROWS.
        assert (new.tokenizer and new.tokenizer.kind) == (old.tokenizer and old.tokenizer.kind)
        assert config.training_of(new).muon_lr == before.training_of(old).muon_lr


def test_the_winners_grow_with_the_budget_and_leave_out_a_study_inside_their_corpus(tmp_path):
    write_jsonl(tmp_path / "corpus.jsonl", [prose(seed, 30) for seed in range(200)])
    draft = open_sizes(Draft.read("auto"), [f"data.train={tmp_path}", f"sizes={ROWS}"])
    corpus, study = plan_of(draft).corpus, tmp_path / "study"
    study.mkdir()
    (study / "history.jsonl").write_text('{"text": "Held-out text."}\n')
    winners = {"tokens": Setting(-1, (TUNING[1].trials["rates=2"],)), "hnet": Setting(1)}
    search = SimpleNamespace(draft=draft, budget=2.5e8, byte_values=None, best=dict, settings_of=lambda _: winners)
    found = write_next_run(search, study, corpus.hash, compiles=None)
    assert (shlex.split(found.command)[4], found.enlarged) == (f"{tmp_path.parent}/study-1e9", ["tokens"])
    tokens, hnet = hchunk.plan(file := shlex.split(found.command)[2], timed=False).arms.values()
    assert (tokens.width[-1], tokens.muon_lr, hnet.width[-1], hnet.muon_lr) == (24, 0.04, 40, 0.02)  # 1e9 has 32.
    assert (plan_of(file).corpus.hash, tokens.parameters) == (corpus.hash, pytest.approx(hnet.parameters, rel=0.01))


def test_more_hours_plan_only_what_is_new(studied):
    assert [budget.flops for budget in studied.longer.budgets] == [5e7, 1e8]
    assert studied.longer.seconds_estimated == 30


def test_another_config_or_a_sweeps_folder_is_refused(studied, tmp_path):
    with pytest.raises(HchunkError, match=r"holds a study that differs in: seed \(was None, now 4\)"):
        hchunk.study("auto", [*studied.keys, "seed=4"], hours=1, out=studied.out)
    shutil.copy(studied.out / "sweep.json", tmp_path)
    with pytest.raises(HchunkError, match="holds no study to resume"):
        hchunk.study("auto", studied.keys, hours=1, out=tmp_path)


def test_a_study_accepts_its_own_stored_config(studied, tmp_path):
    stored = json.loads((studied.out / "study.json").read_text())
    (config := tmp_path / "stored.yaml").write_text(json.dumps(stored["config"]))
    again = hchunk.study(config, hours=stored["hours"], out=studied.out, plan=True)
    assert [budget.flops for budget in again.budgets] == [budget["flops"] for budget in stored["budgets"]]


def test_a_stored_study_opens():
    stored = StudyResult.parse(migrations.study(json.loads((STORED / "study-1/study.json").read_text())))
    config = config_at(Draft("stored", stored.config), stored.budgets[0].flops)
    assert [arm.width for arm in config.arms.values()] == [[24], [8, 24]]
    hnet = config.arms["hnet"]
    assert (hnet.ngram_table, hnet.chunker.guidance, hnet.chunker.bytes_per_chunk) == ("hashed", 0.03, 5)
    assert stored.report.scaling.points["hnet"][0].seeds == [0, 1, 2]


@pytest.mark.slow
def test_a_whole_study_in_real_processes_and_its_extension(tmp_path):
    corpus = write_jsonl(tmp_path / "corpus.jsonl", [prose(seed, 400) for seed in range(2000)])
    keys = [f"data.train={corpus}", "data.holdout_bytes=30000", "device=cpu"]
    first = hchunk.study("auto", [*keys, "flops=4e10"], hours=1, out=tmp_path / "out")
    models = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/*/*/model.safetensors")}
    longer = hchunk.study("auto", [*keys, "flops=8e10"], hours=2, out=tmp_path / "out")
    assert [budget.flops for budget in longer.budgets] == [2.5e9, 1e10, 4e10, 8e10]
    assert (first.report.split, longer.report.scaling.points["hnet"][-1].budget) == ("test", 8e10)
    assert {path: path.stat().st_mtime_ns for path in models} == models


def test_a_study_tries_kmers_on_dna_and_unigram_on_prose():
    config = resolve("auto")
    (trial,) = TUNING[0].trials.values()
    kinds = [trial(config.arms["bpe"], config, letters)["tokenizer"]["kind"] for letters in (b"ACGT", b"eta oin")]
    assert kinds == ["kmer", "unigram"]


def test_a_study_of_dna_sizes_whole_kmers_and_then_tries_bpe():
    template = open_sizes(Draft.read("auto"), [])
    assert for_alphabet(template.tree, b"eta oin") == template.tree
    config = config_at(template._replace(tree=for_alphabet(template.tree, b"ACGT")), 1e9)
    tokenizer, (trial,) = config.arms["tokens"].tokenizer, TUNING[0].trials.values()
    assert (tokenizer.kind, tokenizer.k, tokenizer.vocab_size) == ("kmer", 3, 256 + 16 + 64)
    assert trial(config.arms["tokens"], config, b"ACGT")["tokenizer"]["kind"] == "bpe"
    smallest = config_at(template, 1e9).arms["tokens"]
    assert trial(smallest, config, b"ACGT")["tokenizer"]["vocab_size"] == 336 > smallest.tokenizer.vocab_size
