"""Writes the config that trains a study's winners at the next budget."""

import glob
import logging
import re
from pathlib import Path

from hchunk.config import ArmConfig, Config, DataConfig
from hchunk.config.arm import MATCH
from hchunk.config.resolve import resolve
from hchunk.config.trees import dump_yaml
from hchunk.errors import HchunkError
from hchunk.evaluation.fairness import PARAMETER_TOLERANCE
from hchunk.evaluation.pools import written
from hchunk.report.display import view
from hchunk.report.progress import next_run_view
from hchunk.runs.commands import train_command
from hchunk.runs.planning import Plan, make_plan
from hchunk.support.files import write_text
from hchunk.support.progress import only_news
from hchunk.support.results import Result
from hchunk.sweeps.design import Search, Setting, size_table_at
from hchunk.sweeps.ladder import STEPS_APART, flops_at, step_of

log = logging.getLogger("hchunk")


class NextRun(Result):
    """The run that takes a study's winners one budget further."""

    flops: float
    parameters: int  # of the largest arm, which the others match
    enlarged: list[str]  # the arms whose n-gram table had to grow for that
    command: str
    warnings: list[str]


view.register(NextRun, next_run_view)


def write_next_run(search: Search, study: Path, corpus: str, *, compiles: bool | None) -> NextRun:
    """Write the config into the study's folder. `search` is the largest budget's, and `corpus` the corpus's hash.

    Raises `HchunkError` if an arm has no winner, or if the run cannot be planned on the study's text.
    """
    if not (settings := search.settings_of(search.best())):
        raise HchunkError(f"An arm failed in every trial at {search.budget:g} FLOPs.")
    flops, study = flops_at(step_of(search.budget) + STEPS_APART), study.resolve()
    log.info("Planning the winners at %g FLOPs", flops)
    with only_news():
        config = _winners_at(flops, search, settings, study)
        data, beside = config.data, study
        # A command leaves only its own folder out of the corpus, and the study and the run must not read each other's.
        if folders := _folders_around(study, data):
            exclude = [*(data.exclude or ()), glob.escape(str(study))]
            data, beside = data.model_copy(update={"exclude": exclude}), min(folders)
        out, file = beside.parent / f"{study.name}-{written(flops)}", study / f"next-{written(flops)}.yaml"
        config = config.model_copy(update={"data": data, "compile": compiles})
        unequal = make_plan(config, out)
        plan = _with_equal_parameters(unequal, out)
    if plan.corpus.hash != corpus:
        raise HchunkError(f"It would read other text than the study did. Move {study} out of the corpus.")
    arms = {name: plan.config.arms[name] for name in settings}
    write_text(file, dump_yaml(plan.config.model_copy(update={"arms": arms}).model_dump()))
    before, after = _parameters(unequal), _parameters(plan)
    return NextRun(
        flops=flops,
        parameters=max(after.values()),
        enlarged=[name for name in arms if after[name] > (1 + PARAMETER_TOLERANCE) * before[name]],
        command=train_command(file, (), out),
        warnings=[f"The next run will have no verdict. {cause}" for cause in plan.withheld],
    )


def _winners_at(flops: float, search: Search, settings: dict[str, Setting], study: Path) -> Config:
    """Size each arm as many rows from the budget's own as its winner was, and make the changes that won."""
    steps, arms = size_table_at(search.draft, flops).steps, dict[str, ArmConfig]()
    for name, (size, changes) in settings.items():
        overrides = [f"flops={flops}", f"size={min(max(size, steps[0]), steps[-1])}"]
        config = make_plan(resolve(search.draft, overrides), study).config
        arms[name] = config.arms[name]
        for change in changes:
            arms[name] = ArmConfig.model_validate(change(arms[name], config, search.byte_values))
    return config.model_copy(update={"arms": arms})


def _parameters(plan: Plan) -> dict[str, int]:
    return {name: arm.model.sizes().parameters for name, arm in plan.arms.items()}


def _with_equal_parameters(plan: Plan, out: Path) -> Plan:
    """Enlarge the smaller arms' tables, which cost no FLOPs. One run has no verdict if its arms' parameters differ."""
    arms, counts = plan.config.arms, _parameters(plan)
    largest = max(counts, key=lambda name: counts[name])  # It goes first, since tables are matched to the first arm.
    matched = {name: arm.model_copy(update={"ngram_rows": MATCH}) for name, arm in arms.items() if name != largest}
    return make_plan(plan.config.model_copy(update={"arms": {largest: arms[largest]} | matched}), out)


def _folders_around(study: Path, data: DataConfig) -> list[Path]:
    """Return those of the corpus's folders that hold the study. A glob counts as the folder before its wildcards."""
    folders = (Path(re.split(r"[^/]*[*?[]", path)[0]).resolve() for path in data.paths)
    return [folder for folder in folders if study.is_relative_to(folder)]
