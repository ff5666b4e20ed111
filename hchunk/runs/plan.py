"""`hchunk plan` and `hchunk prepare`: a run's sizes, with no training."""

import math
import os
from dataclasses import replace
from pathlib import Path

from hchunk.config import Config
from hchunk.config.resolve import ConfigSource, resolve
from hchunk.config.trees import dump_yaml
from hchunk.data.arguments import Data
from hchunk.data.corpus.corpus import CorpusSizes, MixedSource
from hchunk.data.corpus.overlap import Overlap
from hchunk.errors import HchunkError
from hchunk.evaluation.fairness import MANY_EPOCHS
from hchunk.evaluation.warnings import about_model
from hchunk.model.devices import describe, memory, pick_device
from hchunk.model.language_model import ModelSize
from hchunk.report.display import view
from hchunk.report.outputs import is_read, writable
from hchunk.report.views import plan_view, prepared_view
from hchunk.runs.arguments import Overrides, run_arguments
from hchunk.runs.cards import CARDS, Card, parse_cards
from hchunk.runs.continuing import Continuation, named_run
from hchunk.runs.cost import CARDS_PER_MACHINE, NETWORK, step_cost
from hchunk.runs.folder import RUN_CONFIG
from hchunk.runs.planning import Plan, make_plan
from hchunk.runs.speed import measure
from hchunk.support.arguments import public
from hchunk.support.files import PathLike, write_text
from hchunk.support.results import Result
from hchunk.support.text import counted, size
from hchunk.training.arm import ArmPlan
from hchunk.training.checkpoint import Progress
from hchunk.training.paths.setup import REPAYS_ON_GPU, setup_for, unavailable, unwanted
from hchunk.training.world import World

TOKENIZED_PER_CORE = 2e6  # bytes a second, roughly


class ArmSummary(ModelSize):
    """One arm's size, and the length and settings of its training."""

    width: list[int]  # of each level, outermost first
    batch_size: int
    muon_lr: float | None = None  # Absent if the arm has AdamW alone.
    adamw_lr: float
    bytes_per_unit: float
    flops_per_byte: float
    mismatch: float  # of the FLOPs per byte, against the first arm's
    steps: int
    bytes_trained: int
    epochs: float
    # From a few timed steps on this machine, or from a model of the cards. An arm that does not fit them has no time.
    seconds_estimated: float | None = None
    peak_memory: int | None = None  # in bytes, on one device
    # Only from the model of the cards.
    passes: int | None = None  # that each card takes in a step
    communication_share: float | None = None  # of a step's time, if there are several cards


class PlanSummary(Result):
    """What a run would train, on which text, and how long it would take."""

    withheld: list[str]  # why the run will give no verdict
    rival: str | None  # the arm that is added unless every byte model is clearly behind
    flops: float
    context: int
    bytes_needed: int  # the least training text that gives a verdict
    corpus: CorpusSizes
    mixture: list[MixedSource]
    overlap: dict[str, Overlap]
    arms: dict[str, ArmSummary]
    card: str | None = None  # The kind of card that the estimates are for. Absent if they are for this machine.
    cards: int | None = None  # how many
    seconds_estimated: float | None = None  # for the steps of every arm, and on this machine for starting and scoring
    peak_memory: int | None = None
    notes: list[str] | None = None  # on how far the sizes and the estimates can be trusted
    warnings: list[str]


class Prepared(PlanSummary):
    """An untimed plan, and where its corpus is cached."""

    hash: str  # of the corpus
    cache: str  # the folder


view.register(PlanSummary, plan_view)
view.register(Prepared, prepared_view)


@public
def plan(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    data: Data | None = None,
    timed: bool = True,
    on: str | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> PlanSummary:
    """Size each arm, as `hchunk plan` does. Only tokenizers are trained.

    Args:
        config, overrides, data: As for `train`. For a run that goes on, the times are those of the remaining steps.
        timed: Whether to time a few steps of each arm, for the expected seconds and peak memory on this machine.
        on: GPUs to estimate the time and memory for, such as "T4" or "8xH100". Nothing is timed then.
        out: A YAML file to write the config to, with every key filled in. `train` takes it.
        overwrite: Replace `out` if it exists. An input, or a file of a run or a model, is never replaced.

    Returns:
        What `hchunk plan --json` prints.

    Raises:
        HchunkError: If the config, the corpus or a plug-in has a fault, `on` names no known card, or `out` cannot be
            written.
    """
    cards = None if on is None else parse_cards(on)
    if earlier := named_run(config):
        config = earlier.path / RUN_CONFIG
    draft, changes = run_arguments(config, overrides, data)
    draft = draft.changed(changes)
    settings, further = resolve(draft), None
    if earlier and settings.flops > earlier.identity().config.flops:
        further = Continuation.of(earlier, settings, changes)
        settings = further.config(settings)
    if cards and cards[0] > 1 and settings.strategy == "single":
        raise HchunkError(f"strategy: single trains on one card, and --on names {cards[0]:,}. Use auto, ddp or fsdp.")
    path = _config_file(out, config, settings, overwrite=overwrite)
    planned = make_plan(settings)
    summary, starts = summarize(planned), further.starts(planned, planned.arms) if further else {}
    if cards:
        summary = _on_cards(summary, planned, *cards)
    elif timed:
        summary = _with_estimates(summary, planned)
    if further:
        _leave_out_spent(summary, starts)
        about_arms = [further.about(name, starts.get(name), summary.flops) for name in summary.arms]
        summary.notes = [*about_arms, *(summary.notes or ())]
    if "sizes" in draft.tree and (unmeasured := draft.size_table().unmeasured):
        summary.notes = [*(summary.notes or ()), unmeasured]
    if path:
        _write_config(path, planned.config)
    return summary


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
            width=arm.model.arm.width,
            batch_size=arm.settings.batch_size,
            muon_lr=arm.settings.muon_lr if arm.settings.optimizer == "muon" else None,
            adamw_lr=arm.settings.adamw_lr,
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
        context=plan.config.context,
        bytes_needed=math.ceil(max(arm.bytes_expected for arm in plan.arms.values()) / MANY_EPOCHS),
        corpus=corpus.sizes(),
        mixture=corpus.mixture(plan.config.data, {name: arm.bytes_expected for name, arm in plan.arms.items()}),
        overlap=corpus.overlaps,
        arms=arms,
        warnings=warnings,
    )


def _leave_out_spent(summary: PlanSummary, starts: dict[str, Progress]) -> None:
    """Take from the estimates the time of the steps that a continued run does not repeat."""
    for name, start in starts.items():
        arm = summary.arms[name]
        if arm.seconds_estimated and summary.seconds_estimated:
            spent = arm.seconds_estimated * start.flops / summary.flops
            arm.seconds_estimated -= spent
            summary.seconds_estimated -= spent


def _config_file(out: PathLike | None, config: ConfigSource, settings: Config, *, overwrite: bool) -> Path | None:
    """Check `out` before the work starts."""
    if out is None:
        if overwrite:
            raise HchunkError("--overwrite needs --out.")
        return None
    # A file under the name of a run's folder would be in the way of `train`.
    if Path(out).suffix not in (".yaml", ".yml") and not os.path.exists(out):
        raise HchunkError(f"{out}: plan writes a config, and no run. Give --out a name that ends in .yaml.")
    inputs = [os.fspath(config)] if isinstance(config, str | os.PathLike) and os.path.isfile(config) else []
    return writable(out, inputs, settings.data, settings.data.all_sources, overwrite=overwrite)


def _write_config(path: Path, config: Config) -> None:
    is_new = not path.exists()
    write_text(path, dump_yaml(config.model_dump()))
    if is_new and is_read(path, config.data.all_sources):
        path.resolve().unlink()
        raise HchunkError(f"{path}: would become part of the corpus. Choose another --out, or add it to data.exclude.")


def _on_cards(summary: PlanSummary, plan: Plan, count: int, name: str) -> PlanSummary:
    """Add the time and memory that the model of a step gives for `count` cards of this name."""
    card, run, seconds, peak = CARDS[name], plan.config, [], 0
    basis = "one H100" if name == "H100" else f"an H100, as no {name} has been timed"
    notes = [f"This estimate is fitted to steps on {basis}. Allow more for reading the corpus, compiling and scoring."]
    if count > CARDS_PER_MACHINE:
        notes.append(f"It assumes machines of {CARDS_PER_MACHINE} cards, joined at {8 * NETWORK} Gb/s.")
    if run.device in ("cpu", "mps") or (count > 1 and ":" in run.device):
        summary.warnings.append(f'device: "{run.device}" would not use these cards. Set device=auto.')
    for arm in _on_one_path(plan, card):
        step, own = step_cost(arm, card, count), summary.arms[arm.name]
        own.peak_memory = round(step.peak_bytes)
        peak = max(peak, own.peak_memory)
        if not step.fits:
            summary.warnings.append(
                f"{arm.name} does not fit: it needs {size(step.peak_bytes)} for one window, and the {name} has "
                f"{card.gigabytes:g} GB. {_how_to_fit(arm, card, count)}"
            )
            continue
        own.seconds_estimated = step.seconds * arm.bytes_expected / arm.batch_bytes
        own.passes = step.passes
        own.communication_share = step.communication_seconds / step.seconds if count > 1 else None
        seconds.append(own.seconds_estimated)
        if arm.model.arm.tokenizer and (rate := arm.batch_bytes / step.seconds) > TOKENIZED_PER_CORE:
            cores = counted(math.ceil(rate / TOKENIZED_PER_CORE), "core")
            notes.append(f"{arm.name} reads {size(rate)} of text a second. Tokenizing that takes about {cores}.")
    if (batch_size := min(arm.batch_size for arm in summary.arms.values())) < count:
        summary.warnings.append(f"A step has only {counted(batch_size, 'full window')}, so some cards would be idle.")
    total = sum(seconds) if len(seconds) == len(plan.arms) else None
    return summary.replace(card=name, cards=count, seconds_estimated=total, peak_memory=peak, notes=notes)


def _on_one_path(plan: Plan, card: Card) -> list[ArmPlan]:
    """Return the arms as the run would train them: if one has enough steps to repay a compile, all of them compile."""
    arms = list(plan.arms.values())
    if plan.config.compile is not None or not card.bfloat16 or not REPAYS_ON_GPU.is_reached(arms):
        return arms
    return [replace(arm, run=arm.run.model_copy(update={"compile": True})) for arm in arms]


def _how_to_fit(arm: ArmPlan, card: Card, count: int) -> str:
    """Name the fewest settings with which the arm would fit."""
    sharded = {"strategy": "fsdp"}
    recomputed = {"training": arm.settings.model_copy(update={"activation_checkpointing": True})}
    for settings, keys in (
        ("strategy=fsdp", sharded),
        ("training.activation_checkpointing=true", recomputed),
        ("strategy=fsdp and training.activation_checkpointing=true", sharded | recomputed),
    ):
        if step_cost(replace(arm, run=arm.run.model_copy(update=keys)), card, count).fits:
            return f"With {settings}, it would fit."
    if 4 * arm.model.sizes().parameters > 1e9 * card.gigabytes:
        return "No number of these cards can hold it, since scoring needs its float32 weights on one."
    return "No setting makes it fit. Take larger cards, more cards with strategy=fsdp, or a shorter context."


def _with_estimates(summary: PlanSummary, plan: Plan) -> PlanSummary:
    """Add the expected time and memory. The steps are timed without compiling, which would take a minute or more."""
    try:
        device = pick_device(plan.config.device)
    except HchunkError as error:  # A run may be planned on one machine for another.
        return summary.replace(notes=[f"No time was estimated. {error}"])
    eager = setup_for("kernels", plan.config, device)
    setup = (
        setup_for("reference", plan.config, device)
        if unavailable(eager, list(plan.arms.values()), World(device))
        else eager
    )
    notes = [f"The time and memory are estimates for one {describe(device).device}, from a few timed steps."]
    if not unwanted("compiled", list(plan.arms.values()), World(device)):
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
