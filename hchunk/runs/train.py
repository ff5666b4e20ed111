"""A whole run: plan it, train each arm, compare them, and write the results."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hchunk.config.resolve import ConfigSource, resolve
from hchunk.data.arguments import Data
from hchunk.evaluation.result_files import RunResults
from hchunk.evaluation.scoring import Tally
from hchunk.report.display import view
from hchunk.report.verdict import caveats, no_verdict
from hchunk.report.views import results_view
from hchunk.runs.arguments import Overrides, run_arguments
from hchunk.runs.claim import begin, claimed
from hchunk.runs.commands import train_command
from hchunk.runs.continuing import Continuation, named_run
from hchunk.runs.folder import RUN_CONFIG, RunFolder
from hchunk.runs.plan import summarize
from hchunk.runs.planning import Plan, make_plan
from hchunk.runs.results import finished_results, needs_rival, write_results
from hchunk.support.arguments import public
from hchunk.support.files import PathLike
from hchunk.support.warnings import warn
from hchunk.support.workers import require_posix
from hchunk.training.arm import ArmPlan
from hchunk.training.checkpoint import vocabulary_hash
from hchunk.training.loop import train_arms
from hchunk.training.memory import check_fits
from hchunk.training.metrics import check_loggers
from hchunk.training.paths.choice import choose_setup
from hchunk.training.paths.setup import Setup
from hchunk.training.world import World, find_world, joined

log = logging.getLogger("hchunk")
view.register(RunResults, results_view)


@public
def train(config: ConfigSource, overrides: Overrides = (), *, out: PathLike, data: Data | None = None) -> RunResults:
    """Train every arm to the same FLOPs, and compare them. Progress goes to the logger "hchunk".

    Args:
        config: A preset's name, a YAML file, or a dict of what such a file would hold. Or a finished run's folder,
            whose arms then go on to the larger `flops` in `overrides`. That run is not changed.
        overrides: Strings such as "flops=1e15", or a dict such as {"flops": 1e15, "training": {"batch_size": 4}}.
        out: The run's folder. Arms that it holds already are kept or resumed, and lost results are rebuilt.
        data: The training text, in place of `data.train`: a list or an iterable of strings, bytes or records, or a
            `datasets.Dataset`. A dict or a `DatasetDict` can give "train", "validation" and "test".

    Returns:
        What the folder's results.json holds. Of several processes, all but the first return an empty dict.

    Raises:
        HchunkError: If the config, the corpus or a plug-in has a fault, `out` holds another run or a damaged
            model, a plug-in has changed since training, the run in `config` cannot be continued, or training diverges.
    """
    require_posix()
    earlier, run = named_run(config), RunFolder(Path(out))
    draft, changes = run_arguments(earlier.path / RUN_CONFIG if earlier else config, overrides, data)
    settings, further = resolve(draft, changes), None
    if earlier and earlier.path.resolve() != run.path.resolve():
        further = Continuation.of(earlier, settings, changes, run)
        settings = further.config(settings)
    world, cluster = find_world(settings)
    check_loggers(settings.loggers)
    run.require_usable()
    with _only_leader_speaks(world), ExitStack() as claim:
        with joined(world, cluster):
            with world.together():
                plan = make_plan(settings, run.path)
                if not plan.rival.keys().isdisjoint(run.arm_names()):
                    plan = plan.with_rival(run.path)
                check_fits(_untrained(plan, run), world)
            shared = plan.identity.to_json(), [vocabulary_hash(arm.model) for arm in plan.arms.values()]
            world.agree(shared, "The processes differ in their config, their corpus or a tokenizer.")
            with world.together():
                if world.leads:
                    command = train_command(config, changes, run.path)
                    request = {"command": command, "directory": os.getcwd(), "processes": world.size}
                    claim.enter_context((further.claimed if further else claimed)(run, plan, request))
            warn(*_plan_warnings(plan), *(run.about_records() if world.leads else ()))
            finished = run.is_finished
            found = [arm.name for arm in _untrained(plan, run)], finished
            world.agree(found, f"{out}: the processes see different files. They need one shared folder.")
            if not finished:
                setup, known = _train(plan, run, world), dict[str, Tally]()
                if plan.rival and not plan.withheld:
                    with world.together(), setup.applied():
                        known, is_needed = needs_rival(plan, run, world.device)
                    if world.gather([is_needed])[0, 0]:
                        plan = _add_rival(plan, run, world)
                        setup = _train(plan, run, world)
                claim.enter_context(setup.applied())
        if not world.leads:
            return RunResults.parse({})
        if finished:
            log.info("%s is finished already, so nothing was trained.", run.path)
            return finished_results(plan, run, world.device)
        return write_results(plan, run, world.device, setup, known)


def _plan_warnings(plan: Plan) -> list[str]:
    summary = summarize(plan)
    return [*no_verdict(summary.withheld), *caveats(summary)]


def _train(plan: Plan, run: RunFolder, world: World) -> Setup:
    setup = settle_setup(plan, run, world)
    with setup.applied():
        train_arms(_untrained(plan, run), run.path, world, setup, keep=True)
    return setup


def _add_rival(plan: Plan, run: RunFolder, world: World) -> Plan:
    log.info("No tokenizer is clearly ahead so far, so the run also trains %s.", *plan.rival)
    with world.together():
        plan = plan.with_rival(run.path)
    with world.together():
        if world.leads:
            begin(run, plan)
    return plan


def _untrained(plan: Plan, run: RunFolder) -> list[ArmPlan]:
    return [arm for name, arm in plan.arms.items() if not run.model(name).exists]


def settle_setup(plan: Plan, run: RunFolder, world: World, otherwise: Setup | None = None) -> Setup:
    """Choose how to take steps, and record that in a claimed folder. A run keeps its first setup, or `otherwise`."""
    with world.together():
        stored = run.setup()
    setup = choose_setup(list(plan.arms.values()), world, stored or otherwise)
    with world.together():
        # The first setup stays on record, so that later resumes try the faster path again.
        if world.leads and not (stored and stored.device_type == setup.device_type):
            run.mark_unfinished(plan.identity, setup)
    return setup


@contextmanager
def _only_leader_speaks(world: World) -> Iterator[None]:
    def leads(record: logging.LogRecord) -> bool:
        return world.leads

    log.addFilter(leads)
    try:
        yield
    finally:
        log.removeFilter(leads)
