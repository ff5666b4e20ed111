"""Trains one arm until it has spent its FLOPs."""

import gc
import logging
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError

from hchunk.boundaries.history import HistoryRecorder, excerpt_of
from hchunk.data.corpus.token_ids import Encoded
from hchunk.errors import HchunkError, naming
from hchunk.evaluation.scoring import tally
from hchunk.model.devices import explaining_failures
from hchunk.model.language_model import LanguageModel
from hchunk.model.plugins.checks import check_trained_plugins
from hchunk.model.plugins.parts import plugins_of
from hchunk.model.plugins.registry import hashes, raised_by_plugin
from hchunk.model.storage.folder import ModelFolder, Origin
from hchunk.support.commit import commit
from hchunk.training.arm import ArmPlan
from hchunk.training.checkpoint import DIVERGED, Checkpoints, Progress, before_decay, prune
from hchunk.training.metrics import MetricsWriter, StepRecord, recording
from hchunk.training.optimizer import schedule
from hchunk.training.paths.regions import watching_compiles
from hchunk.training.paths.setup import Setup
from hchunk.training.signals import Stop, deferring_signals
from hchunk.training.trainer import NotFinite, Trainer, Upcoming
from hchunk.training.world import World, whole

log = logging.getLogger("hchunk")

LESS_MEMORY = (
    "Lower training.micro_batch if strategy is fsdp (else it has been halved as far as it helps), or set "
    "training.activation_checkpointing=true: neither changes the result. Else lower context, ngram_rows or width."
)
REFERENCE_PATH = "compile=false, with HCHUNK_KERNELS=reference in the environment,"

Step = tuple[list[Encoded], Upcoming]  # a step's windows, and those that will probably follow them


def train_arms(arms: Sequence[ArmPlan], out: Path, world: World, setup: Setup, *, keep: bool = False) -> None:
    """Train each arm into its folder under `out`. With `keep`, each keeps its last checkpoint from before the decay.

    All the arms are warmed up first, so that one which cannot run fails before any time is spent on the others.
    """
    if setup.compiled:
        torch.compiler.reset()  # What an earlier run compiled was laid out for its own sizes.
    micro_batches = []
    for arm in arms:
        with _working_on(arm.name):
            micro_batches.append(_warm_up(arm, world, setup))
    for arm, micro_batch in zip(arms, micro_batches, strict=True):
        with _working_on(arm.name):
            _train_arm(arm, out / arm.name, world, setup, micro_batch, keep)


@contextmanager
def _working_on(name: str) -> Iterator[None]:
    """Explain any failure of the device or the compiler in the block, and free the arm's memory after it."""
    with explaining_failures(name, LESS_MEMORY, REFERENCE_PATH):
        yield
    gc.collect()  # An arm's graphs and weights refer to each other, and would stay on the device.


def _warm_up(arm: ArmPlan, world: World, setup: Setup) -> int:
    """Warm up a throwaway copy of the arm, and return the micro-batch that fits in memory.

    The warm-up always takes the run's first batch, so that a resumed run compiles the same code.
    """

    def show(share: float) -> None:
        log.info("compiling" if share < 1 else "compiled", extra={"task": f"warming up {arm.name}", "done": share})

    trainer = Trainer(arm.initial_model(), arm.settings, world, setup)
    asked = trainer.micro_batch
    windows = arm.first_batch()
    watching = watching_compiles(trainer.objective, show) if setup.compiled else nullcontext()
    with watching, _seeded_step(arm, world, 0):
        trainer.warm_up(windows)
    _warn_if_halved(arm.name, asked, trainer)
    return trainer.micro_batch


@contextmanager
def _seeded_step(arm: ArmPlan, world: World, step: int) -> Iterator[None]:
    """Seed a plug-in's random numbers from the run's seed and the step, so that resuming is exact."""
    with torch.random.fork_rng([world.device] if world.device.type == "cuda" else [], enabled=arm.has_plugins):
        if arm.has_plugins:
            torch.manual_seed(int(np.random.SeedSequence([arm.run.seed, step, world.rank]).generate_state(1)[0]))
        yield


def _warn_if_halved(name: str, before: int, trainer: Trainer) -> None:
    if trainer.micro_batch < before:
        message = "%s: training.micro_batch is %d, since %d does not fit in memory. That changes only rounding."
        log.warning(message, name, trainer.micro_batch, before)


def _train_arm(arm: ArmPlan, folder: Path, world: World, setup: Setup, micro_batch: int, keep: bool) -> None:
    """Train into a model folder, carrying on from the folder's last good checkpoint, if there is one."""
    trainer = Trainer(arm.initial_model(), arm.settings, world, setup)
    saved = Checkpoints(folder, trainer)
    with world.together():
        progress = saved.load() or Progress(arm.flops_per_byte)
    world.agree(progress.steps, f"{folder}: the processes see different checkpoints. They need one shared folder.")
    if progress.micro_batch and progress.setups[-1:] == [trainer.description]:
        micro_batch = min(micro_batch, progress.micro_batch)
    trainer.micro_batch = int(world.gather([micro_batch]).min())
    progress.setups = list(dict.fromkeys([*progress.setups, trainer.description]))
    progress.plugins = hashes(plugins_of(arm.model.arm))
    if progress.steps:
        log.info("Resuming %s after step %d", arm.name, progress.steps)
    try:
        _Loop(arm, trainer, progress, saved, keep).train()
    except NotFinite as error:
        saved.save(progress, DIVERGED)
        overflow = " In float16, a value may also have overflowed, which precision=float32 rules out."
        raise HchunkError(
            f"{arm.name}: the {error} is not finite at step {progress.steps + 1}, which was not taken. "
            f"{saved.fallback} The usual cause is too high a learning rate: "
            f"lower muon_lr and adamw_lr, under training or arms.{arm.name}.training."
            + (overflow if setup.precision == "float16" else "")
        ) from None
    except (OSError, SafetensorError) as error:
        if raised_by_plugin(error):
            raise
        raise HchunkError(f"{arm.name}: cannot go on ({error}). {saved.fallback}") from error


class _Loop:
    """One arm's steps, with the metrics, validation and checkpoints between them."""

    def __init__(self, arm: ArmPlan, trainer: Trainer, progress: Progress, saved: Checkpoints, keep: bool) -> None:
        self.arm, self.trainer, self.progress, self.saved, self.keep = arm, trainer, progress, saved, keep
        self.config, self.world = arm.run, trainer.world
        self.history: HistoryRecorder | None = None
        self.waited = 0.0  # the seconds spent waiting for token ids

    def train(self) -> None:
        """Take the remaining steps, and save the finished model unless a signal stopped the run."""
        progress, folder, metrics = self.progress, self.saved.folder, None
        with closing(self._batches()) as batches, ExitStack() as stack:
            with self.world.together():
                if self.world.leads:
                    folder.mkdir(exist_ok=True)
                    if not progress.steps:  # It would be of an earlier attempt, perhaps with other settings.
                        before_decay(folder).unlink(missing_ok=True)
                    metrics = stack.enter_context(recording(folder, progress.steps, self.config.loggers))
                    if self.trainer.model.arm.chunker:
                        self.history = HistoryRecorder.resuming(folder, excerpt_of(self.arm.curve), progress.steps)
            first = next(batches, None)
            with deferring_signals() as stop:
                if not self._steps(first, batches, metrics, stop):
                    return
                model = self._whole_model("cpu")
                with self.world.together():
                    if metrics:
                        if self.arm.has_plugins:
                            with naming(self.arm.name):
                                check_trained_plugins(model.network, model.tokenizer.encode(self.arm.curve))
                        metrics.sync()
                        ModelFolder(folder).save(model, self._origin(), in_run=True)
                        prune(folder)

    def _steps(
        self,
        step: Step | None,
        batches: Iterator[Step],
        metrics: MetricsWriter | None,
        stop: Stop,
    ) -> bool:
        """Take steps, and return whether the budget was spent. Only the steps themselves add seconds."""
        config, progress, points = self.config, self.progress, self.config.curve.points
        clock = self._clock()
        while step:
            windows, upcoming = step
            size, before = sum(window.size for window in windows), progress.flops
            scale = schedule((before + size * progress.flops_per_byte / 2) / config.flops, self.trainer.settings)
            micro_batch, was_before_decay = self.trainer.micro_batch, self._is_before_decay()
            with _seeded_step(self.arm, self.world, progress.steps):
                outcome = self.trainer.step(windows, scale, stop, upcoming)
            _warn_if_halved(self.arm.name, micro_batch, self.trainer)
            progress.add(len(windows), size, outcome.flops)
            step = next(batches, None)

            point = before * points // config.flops < min(progress.flops * points // config.flops, points - 1)
            validates, saves = point or not step, progress.steps % config.checkpoint_every == 0 or outcome.stop
            keeps = self.keep and was_before_decay and not self._is_before_decay()
            if pauses := validates or saves or keeps:
                self.trainer.wait()
            now = self._clock()
            progress.seconds, clock = progress.seconds + now - clock, now
            if pauses:
                self.trainer.make_room()
            figures = scale, outcome.bits / size, size / outcome.positions[-1], self._validate() if validates else None
            if metrics:
                row = StepRecord(progress.steps, progress.flops, progress.bytes, progress.seconds, *figures)
                self._record(metrics, row, outcome.auxiliary)
                if saves or keeps:
                    metrics.sync()
            if keeps:
                self.saved.write(progress, before_decay(self.saved.folder))
            if saves and step:
                self.saved.save(progress)
                if outcome.stop:
                    stop.signal = outcome.stop
                    log.info("Stopped. %s Repeat the command to resume.", self.saved.fallback)
                    return False
            if pauses:
                clock = self._clock()
        # A signal that reached only some processes during the last step must end them all.
        stop.signal = int(self.world.gather([stop.signal]).max())
        return True

    def _is_before_decay(self) -> bool:
        """Whether a whole step would end before the decay begins. A larger budget would then take the same step."""
        progress, decay = self.progress, self.trainer.settings.decay
        return progress.flops + self.arm.batch_bytes * progress.flops_per_byte <= (1 - decay) * self.config.flops

    def _clock(self) -> float:
        return time.perf_counter() - self.waited

    @contextmanager
    def _waiting_for_ids(self) -> Iterator[None]:
        """Stop the clock for the block. The device first finishes its work, so that none of it goes uncounted."""
        self.trainer.wait()
        started = time.perf_counter()
        yield
        self.waited += time.perf_counter() - started

    def _origin(self) -> Origin:
        progress, corpus = self.progress, self.arm.corpus
        return Origin(
            data=self.config.data,
            train_hash=corpus.train.hash,
            held_out_hash=corpus.held_out.hash,
            budget=self.config.flops,
            flops=progress.flops,
            steps=progress.steps,
            bytes_trained=progress.bytes,
            epochs=max(corpus.train.epochs(progress.bytes)),
            seconds=progress.seconds,
            seed=self.config.seed,
            setups=tuple(progress.setups),
            commit=commit(),
            plugins=progress.plugins,
            validation_rise=progress.curve[-1] / min(progress.curve) - 1 if min(progress.curve, default=0) > 0 else 0,
        )

    def _record(self, metrics: MetricsWriter, row: StepRecord, auxiliary: dict[str, float]) -> None:
        metrics.record(row, auxiliary)
        task = {"task": f"training {self.arm.name}", "done": row.flops / self.config.flops}
        log.info(str(metrics.recent), extra=task)

    def _validate(self) -> float:
        """Return the bits per byte on the curve's windows, which the processes share out. Record the boundaries too."""
        model, share = self._whole_model(self.world.device), self.arm.curve[self.world.rank :: self.world.size]
        model.network.eval()
        with torch.compiler.set_stance("force_eager"), self.world.together():
            bits = tally(model, share).bits.sum() if share else 0
            if self.history:
                self.history.record(model, self.progress.steps, self.progress.flops)
        model.network.train()
        self.progress.curve.append(float(self.world.gather([bits]).sum()) / sum(map(len, self.arm.curve)))
        return self.progress.curve[-1]

    def _whole_model(self, device: torch.device | str) -> LanguageModel:
        """Return the model with all of its weights. A sharded model is gathered into a copy on `device`."""
        model = self.trainer.model
        if not self.world.sharded:
            return model
        copy = model.rebuilt("meta")
        weights = {name: whole(tensor).to(device) for name, tensor in model.network.state_dict().items()}
        copy.network.load_state_dict(weights, assign=True)
        copy.network.to(device)  # A plug-in may have buffers that are not saved.
        return copy

    def _batches(self) -> Generator[Step, None, None]:
        """Yield whole batches while the budget allows, and then as many windows as end nearest to it."""
        progress, ahead = self.progress, self.world.spare_cores
        while True:
            with closing(self.arm.batches(progress.windows, ahead=ahead, pause=self._waiting_for_ids)) as batches:
                upcoming = cache(partial(next, batches))
                while True:
                    windows, upcoming = upcoming(), cache(partial(next, batches))
                    sizes = np.array([window.size for window in windows])
                    middles = (sizes.cumsum() - sizes / 2) * progress.flops_per_byte
                    affordable = np.searchsorted(middles, self.config.flops - progress.flops)
                    if not affordable:
                        return
                    if affordable < len(windows):
                        yield windows[:affordable], upcoming
                        break  # Should the budget allow more after all, no window may be skipped.
                    yield windows, upcoming
