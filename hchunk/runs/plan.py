"""`hchunk plan` and `hchunk prepare`: a run's sizes, with no training."""

from hchunk.config.resolve import ConfigSource, resolve
from hchunk.data.arguments import Data
from hchunk.data.corpus.corpus import CorpusSizes, MixedSource
from hchunk.data.corpus.overlap import Overlap
from hchunk.errors import HchunkError
from hchunk.evaluation.warnings import about_model
from hchunk.model.devices import describe, memory, pick_device
from hchunk.model.language_model import ModelSize
from hchunk.report.display import view
from hchunk.report.views import plan_view, prepared_view
from hchunk.runs.arguments import Overrides, run_arguments
from hchunk.runs.planning import Plan, make_plan
from hchunk.runs.speed import measure
from hchunk.support.arguments import public
from hchunk.support.results import Result
from hchunk.support.text import size
from hchunk.training.paths.setup import setup_for, unavailable, unwanted
from hchunk.training.world import World


class ArmSummary(ModelSize):
    """One arm's size, and the length of its training."""

    bytes_per_unit: float
    flops_per_byte: float
    mismatch: float  # of the FLOPs per byte, against the first arm's
    steps: int
    bytes_trained: int
    epochs: float
    # On this machine, from a few timed steps. Absent if nothing was timed.
    seconds_estimated: float | None = None
    peak_memory: int | None = None  # in bytes


class PlanSummary(Result):
    """What a run would train, on which text, and how long it would take."""

    withheld: list[str]  # why the run will give no verdict
    rival: str | None  # the arm that is added unless every byte model is clearly behind
    flops: float
    corpus: CorpusSizes
    mixture: list[MixedSource]
    overlap: dict[str, Overlap]
    arms: dict[str, ArmSummary]
    seconds_estimated: float | None = None  # for starting, training and scoring every arm
    peak_memory: int | None = None
    notes: list[str] | None = None  # on how the estimates were made
    warnings: list[str]


class Prepared(PlanSummary):
    """An untimed plan, and where its corpus is cached."""

    hash: str  # of the corpus
    cache: str  # the folder


view.register(PlanSummary, plan_view)
view.register(Prepared, prepared_view)


@public
def plan(
    config: ConfigSource, overrides: Overrides = (), *, data: Data | None = None, timed: bool = True
) -> PlanSummary:
    """Size each arm, as `hchunk plan` does. Only tokenizers are trained.

    Args:
        config, overrides, data: As for `train`.
        timed: Whether to time a few steps of each arm, for the expected seconds and peak memory on this machine.

    Returns:
        What `hchunk plan --json` prints.

    Raises:
        HchunkError: If the config, the corpus or a plug-in has a fault.
    """
    planned = make_plan(resolve(*run_arguments(config, overrides, data)))
    return _with_estimates(summarize(planned), planned) if timed else summarize(planned)


@public
def prepare(config: ConfigSource, overrides: Overrides = (), *, data: Data | None = None) -> Prepared:
    """Fill the cache with all that `train` needs before its first step. It needs no GPU.

    Args:
        config, overrides, data: As for `train`.

    Returns:
        An untimed plan, with the corpus's `hash` and the `cache` folder.

    Raises:
        HchunkError: If the config, the corpus or a plug-in has a fault.
    """
    planned = make_plan(resolve(*run_arguments(config, overrides, data)))
    for arm in planned.arms.values():
        arm.prepare()
    return Prepared(**summarize(planned), hash=planned.corpus.hash, cache=str(planned.corpus.cache.root))


def summarize(plan: Plan) -> PlanSummary:
    """Return a plan's sizes and warnings, without timing anything."""
    first, corpus = next(iter(plan.arms.values())), plan.corpus
    arms, warnings = {}, [*plan.withheld, *plan.warnings]
    for name, arm in plan.arms.items():
        steps, epochs = arm.length
        arms[name] = ArmSummary(
            **arm.model.sizes(),
            bytes_per_unit=arm.bytes_per_unit,
            flops_per_byte=arm.flops_per_byte,
            mismatch=arm.flops_per_byte / first.flops_per_byte - 1,
            steps=steps,
            bytes_trained=round(arm.bytes_expected),
            epochs=epochs,
        )
        warnings += [f"{name}: {warning}" for warning in about_model(arm.model)]
    return PlanSummary(
        withheld=plan.withheld if len(arms) > 1 else [],
        rival=None if plan.withheld else next(iter(plan.rival), None),
        flops=plan.config.flops,
        corpus=corpus.sizes(),
        mixture=corpus.mixture(plan.config.data, {name: arm.bytes_expected for name, arm in plan.arms.items()}),
        overlap=corpus.overlaps,
        arms=arms,
        warnings=warnings,
    )


def _with_estimates(summary: PlanSummary, plan: Plan) -> PlanSummary:
    """Add the expected time and memory. The steps are timed without compiling, which would take a minute or more."""
    try:
        device = pick_device(plan.config.device)
    except HchunkError as error:  # A run may be planned on one machine for another.
        return summary.replace(notes=[f"No time was estimated. {error}"])
    eager = setup_for("kernels", plan.config, device)
    setup = setup_for("reference", plan.config, device) if unavailable(eager, device) else eager
    notes = [f"The time and memory are estimates for one {describe(device).device}, from a few timed steps."]
    if not unwanted("compiled", list(plan.arms.values()), device):
        notes.append("Those were not compiled. The run will compile, which takes a while and makes its steps faster.")
    total, peak = 0.0, 0
    for name, arm in plan.arms.items():
        try:
            speed = measure(arm, World(device), setup)
        except HchunkError as error:
            return summary.replace(notes=[f"No time was estimated. {error}"])
        seconds = speed.training_seconds(arm)
        summary.arms[name] = summary.arms[name].replace(seconds_estimated=seconds, peak_memory=speed.peak_memory)
        total += speed.run_seconds(arm, plan.corpus.held_out.total_bytes)
        peak = max(peak, speed.peak_memory)
        if speed.scaled_down:
            notes.append(
                f"{name} is too large to time quickly here, so its figures are scaled up from a smaller model."
            )
    if peak > memory(device):
        summary.warnings.append(
            f"The run may need {size(peak)} of memory, and the device has {size(int(memory(device)))}. "
            "training.micro_batch halves by itself, but the weights must fit."
        )
    return summary.replace(seconds_estimated=total, peak_memory=peak, notes=notes)
