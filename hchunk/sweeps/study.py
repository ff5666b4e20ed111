"""`hchunk study`: compares the arms at several budgets, given only a corpus and a number of hours."""

import json
import logging
import time
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from hchunk import migrations
from hchunk.config import Config, DataConfig
from hchunk.config.base import validate
from hchunk.config.resolve import ConfigSource, Draft
from hchunk.data.arguments import Data
from hchunk.data.corpus.corpus import alphabet
from hchunk.errors import HchunkError
from hchunk.evaluation.evaluate import evaluate
from hchunk.evaluation.fairness import corpus_causes
from hchunk.evaluation.pools import STUDY
from hchunk.evaluation.result_files import Evaluation
from hchunk.evaluation.results import RankedSetting
from hchunk.model.devices import pick_device
from hchunk.model.plugins.parts import plugins_of
from hchunk.model.plugins.registry import Bundle
from hchunk.model.storage.folder import ModelFolder, arms_in
from hchunk.report.display import view
from hchunk.report.verdict import caveats, no_verdict
from hchunk.report.views import study_view
from hchunk.runs.arguments import Overrides, run_arguments
from hchunk.runs.folder import RunFolder
from hchunk.runs.identity import MAY_CHANGE, differences, reading_changes
from hchunk.runs.planning import make_plan
from hchunk.support import workers
from hchunk.support.arguments import listed, public
from hchunk.support.files import (
    RESULTS_VERSION,
    PathLike,
    check_output_folder,
    holds_results,
    is_ours,
    read_json,
    write_json,
)
from hchunk.support.progress import Advance, is_news
from hchunk.support.results import Result, Versioned
from hchunk.support.text import duration
from hchunk.support.warnings import warn
from hchunk.sweeps.cluster import Cluster
from hchunk.sweeps.design import AUTO, SEEDS, expected_rounds, for_alphabet, open_sizes, small_config
from hchunk.sweeps.dispatch import Launcher, run_all
from hchunk.sweeps.forecast import SECONDS_PER_STUDY
from hchunk.sweeps.ladder import Budget, Ladder, Planner
from hchunk.sweeps.next_run import NextRun, write_next_run
from hchunk.sweeps.pace import Pace
from hchunk.sweeps.rounds import Rounds
from hchunk.sweeps.sweep import PointOutcome, claimed_sweep, rank_folder

log = logging.getLogger("hchunk")

MAX_HOURS = 24 * 365


class PlannedRun(Result):
    """One model to train."""

    budget: float
    arm: str
    trial: str
    seconds_estimated: float


class StudyResult(Versioned):
    """What study.json holds. In a plan, `seconds`, `answer`, `points` and all that follows are None."""

    _main_table = "ranking"

    hours: float
    jobs: int
    budgets: list[Budget]
    runs: list[PlannedRun]  # More are trained if a best size is the smallest or the largest tried.
    seconds_estimated: float  # for what was left to do
    config: dict[str, Any]  # with the sizes left open
    corpus: str  # its hash
    notes: list[str]  # on why the ladder ends where it does
    warnings: list[str]
    seconds: float | None = None  # how long the last command took
    winner: str | None  # as in the report, and None in a plan
    withheld: list[str]  # In a plan, it has the causes that are known already.
    answer: str | None = None
    points: list[PointOutcome] | None = None
    ranking: list[RankedSetting] | None = None  # of every trial, on the validation split
    report: Evaluation | None = None  # of the winners, on the test split
    next_run: NextRun | None = None


view.register(StudyResult, study_view)


@public
def study(
    config: ConfigSource = AUTO,
    overrides: Overrides = (),
    *,
    hours: float,
    out: PathLike,
    data: Data | None = None,
    plan: bool = False,
    jobs: int | None = None,
    cluster: str | None = None,
    submit: Iterable[str] = (),
) -> StudyResult:
    """Compare the arms over a ladder of budgets, each arm at its own best size, within a number of hours.

    Args:
        config: As for `train`. The study chooses its budgets, sizes and batch.
        overrides: As for `train`. `flops` caps the largest budget.
        hours: The time for the whole study. With more than it had before, a study gains larger budgets.
        out: The study's folder. What it holds already is kept or resumed.
        data: As for `train`.
        plan: Only time the machine and lay out the runs. Nothing is written to `out`.
        jobs: The most arms at once. By default one for each GPU, or for each core up to eight.
        cluster: As for `sweep`.
        submit: As for `sweep`.

    Returns:
        What the folder's study.json holds. It has the `winner`, and the `answer` in a few sentences.
        `next_run.command` trains the winners at the next budget.

    Raises:
        HchunkError: If the config or the corpus has a fault, the hours are too few, or `out` holds something else.
    """
    if not 0 < hours <= MAX_HOURS:
        raise HchunkError(f"--hours: should be over 0, and at most {MAX_HOURS:,} (it is {hours:g}).")
    started, out = time.monotonic(), Path(out)
    check_output_folder(out, "--out", reusable=holds_results(out / STUDY), holding=f"study to resume ({STUDY})")
    draft = open_sizes(*run_arguments(config, overrides, data))
    device, compiles = (given := small_config(draft)).device, given.compile
    if not cluster and pick_device(device).type == "cpu":
        jobs = jobs or workers.worker_count()  # Small models gain little from threads.
        # Most shapes are trained once, which does not repay a compile. One path also keeps the seconds comparable.
        draft = Draft(draft.name, {"compile": False} | draft.tree)
    launcher = Launcher.of(device, out, jobs, cluster, listed(submit))
    result, byte_values = _lay_out(draft, hours, out, launcher)
    if plan:
        return result
    warn(*no_verdict(result.withheld), *caveats(result))
    wait = f" Expect {duration(result.seconds_estimated)}." if result.seconds_estimated else ""
    log.info("Budgets: %s.%s", ", ".join(f"{budget.flops:g}" for budget in result.budgets), wait)
    draft = Draft(draft.name, result.config)
    with claimed_sweep(out), Pace(out, launcher.slots.most, result.seconds_estimated, SECONDS_PER_STUDY) as pace:
        write_json(out / STUDY, result, RESULTS_VERSION)
        rounds = Rounds(draft, result.budgets, byte_values, out, here=not cluster)
        run_all(rounds, launcher, pace)
        result = _with_report(result, rounds.outcomes(), out, small_config(draft), launcher)
        if result.report:
            try:
                result.next_run = write_next_run(rounds.top, out, result.corpus, compiles=compiles)
            except HchunkError as error:
                result.warnings += [f"No config was written for the next budget. {error}"]
        result.seconds = time.monotonic() - started
        write_json(out / STUDY, result, RESULTS_VERSION)
    return result


def _lay_out(draft: Draft, hours: float, out: Path, launcher: Launcher) -> tuple[StudyResult, bytes | None]:
    """Return the study's plan and the corpus's alphabet. A stored study keeps its budgets, and may gain more."""
    stored, tree = None, draft.tree
    if is_ours(out / STUDY) and "config" in (content := read_json(out / STUDY)):
        stored = StudyResult.parse(migrations.study(content))
        tree = {"context": stored.config["context"]} | tree
    # The winners are chosen on the validation split, so the answer needs other text.
    holdout_test = stored.config["data"]["holdout_test"] if stored else True
    draft = Draft(draft.name, tree | {"data": {"holdout_test": holdout_test} | tree["data"]})
    # Planning once in this process reports mistakes early, and reads the corpus with every core.
    small = small_config(draft)
    plan = make_plan(small.model_copy(update={"flops": 1e30}), out)
    corpus, data = plan.corpus, plan.config.data
    byte_values = alphabet(corpus.sample)
    if stored and stored.config["arms"] == draft.tree["arms"] != for_alphabet(draft.tree, byte_values)["arms"]:
        byte_values = None  # A study that began without k-mers goes on with the trials that it had.
    draft = Draft(draft.name, for_alphabet(draft.tree, byte_values))
    tree = json.loads(json.dumps(draft.tree | {"data": data.model_dump()}, default=str))
    if stored:
        _require_same(out, stored, tree, corpus.hash)
    budgets = stored.budgets if stored else []
    ladder = Ladder([], small.context, stored.notes if stored else [], [])
    if not stored or hours > stored.hours or tree.get("flops") != stored.config.get("flops"):
        seconds = max(1, 3600 * hours - sum(budget.seconds_estimated for budget in budgets))
        above = budgets[-1].flops if budgets else None
        plugins = Bundle.of(plugins_of(*small.arms.values()))
        slots = launcher.slots.most
        # On a cluster, each job has cores of its own.
        neighbours = 1 if isinstance(launcher.slots, Cluster) else slots
        log.info("Timing the machine")
        ladder = launcher.run(partial(Planner, draft, out, seconds, slots, neighbours, above, plugins), _relay_progress)
    budgets = [*budgets, *ladder.budgets]
    runs = [
        PlannedRun(budget=budget.flops, arm=arm, trial=label, seconds_estimated=seconds)
        for budget in budgets
        for labels in expected_rounds(budget.seeds or SEEDS)
        for label in labels
        for arm, seconds in budget.seconds_a_run.items()
    ]
    planned = Counter(run.budget for run in runs)
    trained = Counter(
        ModelFolder(model).origin().budget for run in RunFolder.all_in(out) for model in arms_in(run.path)
    )
    withheld = corpus_causes(corpus, small.arms.values())
    if not corpus.test:
        withheld.append("The study has no test split. Score other text: hchunk eval FOLDER --data TEXT.")
    result = StudyResult(
        winner=None,
        withheld=withheld,
        hours=max(hours, stored.hours) if stored else hours,
        jobs=launcher.slots.most,
        budgets=budgets,
        runs=runs,
        seconds_estimated=sum(
            budget.seconds_estimated * max(0, 1 - trained[budget.flops] / planned[budget.flops]) for budget in budgets
        ),
        config={"context": ladder.context} | tree,
        corpus=corpus.hash,
        notes=ladder.notes,
        warnings=list(dict.fromkeys([*withheld, *(ladder.warnings or corpus.warnings)])),
    )
    return result, byte_values


def _relay_progress(record: logging.LogRecord) -> None:
    """Pass on only a worker's progress and warnings, since the planner logs every reading of the corpus."""
    if is_news(record):
        log.handle(record)


def _require_same(out: Path, stored: StudyResult, tree: dict[str, Any], corpus_hash: str) -> None:
    """Raise `HchunkError` unless the stored study has this config. `flops` only caps the ladder, so it may differ."""
    before, after = (validate(DataConfig, keys["data"], str(out / STUDY)) for keys in (stored.config, tree))
    old, new = (
        keys | dict.fromkeys((*MAY_CHANGE, "flops")) | {"data": data.beyond_hash(), "corpus": corpus}
        for keys, data, corpus in ((stored.config, before, stored.corpus), (tree, after, corpus_hash))
    )
    # A config file gives its numbers as text, so that a copy of the stored config would otherwise differ from it.
    old, new = json.loads(json.dumps([old, new]), parse_int=str, parse_float=str)
    if changed := [*differences(old, new), *(reading_changes(before, after) if stored.corpus != corpus_hash else ())]:
        raise HchunkError(
            f"{out}: holds a study that differs in: {', '.join(changed)}. Repeat its command, or choose another --out. "
            f'If a preset has changed since, save the "config" of {out / STUDY} as a file, and give that.'
        )


def _with_report(
    result: StudyResult, points: list[PointOutcome], out: Path, config: Config, launcher: Launcher
) -> StudyResult:
    """Complete the result. The test split is scored only here, and only with the best settings."""
    failed = [f"{point.folder} failed. {point.error}" for point in points if point.error is not None]
    if not (ranking := rank_folder(out)):
        raise HchunkError(f"{out}: no model was trained. {failed[0]}")
    report = _score_winners(config, out, launcher)
    warnings = [*failed, *caveats(result), *report.warnings]
    return result.replace(
        winner=report.winner,
        withheld=report.withheld,
        answer=report.answer,
        points=points,
        ranking=ranking,
        report=report,
        warnings=list(dict.fromkeys(warnings)),
    )


def _score_winners(config: Config, out: Path, launcher: Launcher) -> Evaluation:
    """Score the best settings. On a cluster this is a job too, to keep the work off the login node."""
    if not isinstance(launcher.slots, Cluster):
        return _evaluate(out, config, Bundle(), lambda _: None)
    plugins = Bundle.of(plugins_of(*config.arms.values()))
    return launcher.run(lambda _: partial(_evaluate, out, config, plugins), _relay_progress)


def _evaluate(out: Path, config: Config, plugins: Bundle, _: Advance) -> Evaluation:
    plugins.install()
    return evaluate(out, report=out / "report", overwrite=True, quote=config.quote, device=config.device)
