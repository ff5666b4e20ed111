"""Continues a finished run with a larger budget, in a new folder.

Until the learning rate decays, an arm takes the same steps under any budget, provided that `first_flops` stays. So each
arm of the new run begins with the checkpoint that the earlier run kept from there, and resumes as any other does.
"""

import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hchunk.boundaries.history import history_file
from hchunk.config import Config
from hchunk.config.resolve import ConfigSource, presets
from hchunk.config.trees import Override
from hchunk.errors import HchunkError
from hchunk.evaluation.pools import written
from hchunk.runs.claim import claimed, require_own
from hchunk.runs.commands import train_command
from hchunk.runs.folder import RUN_CONFIG, RunFolder
from hchunk.runs.identity import Identity
from hchunk.runs.planning import Plan
from hchunk.support.files import replacing
from hchunk.training.checkpoint import Progress, before_decay, checkpoint_file, progress_in
from hchunk.training.metrics import FILE as METRICS
from hchunk.training.metrics import recording

log = logging.getLogger("hchunk")


def named_run(config: ConfigSource) -> RunFolder | None:
    """Return the run whose folder was given as the config, if any. A preset goes before a folder of its name."""
    if not isinstance(config, str | os.PathLike) or os.fspath(config) in presets() or not os.path.isdir(config):
        return None
    if not ((run := RunFolder(Path(config))).path / RUN_CONFIG).is_file():
        raise HchunkError(
            f"{run.path}: is a folder with no {RUN_CONFIG}. Name a run's folder, a YAML file or a preset."
        )
    return run


@dataclass(frozen=True)
class Continuation:
    """An earlier run that a larger budget goes on from. It is only read."""

    earlier: RunFolder
    stored: Identity

    @classmethod
    def of(
        cls, earlier: RunFolder, settings: Config, overrides: list[Override], run: RunFolder | None = None
    ) -> "Continuation":
        """Make the checks that need no corpus, and raise `HchunkError` if one fails. A plan has no `run` yet."""
        if run and run.path.resolve().is_relative_to(earlier.path.resolve()):
            raise HchunkError(f"{run.path}: is inside {earlier.path}, which is never changed. Choose another --out.")
        if not (earlier.is_finished and earlier.results()):
            command = train_command(earlier.path, (), earlier.path)
            raise HchunkError(f"{earlier.path}: only a finished run can be continued. Finish it with: {command}")
        for model in earlier.models():
            model.buildable_config()  # A plug-in that is missing or has changed is refused here.
        stored = earlier.identity()
        if settings.flops <= stored.config.flops:
            fault = f"to continue it, give flops above its {written(stored.config.flops)}"
        elif not (earlier.can_continue or (run and run.has_begun)):
            fault = (
                "has no checkpoint from before the decay (ARM.before-decay.safetensors). "
                "Sweeps, studies and earlier releases keep none"
            )
        else:
            return cls(earlier, stored)
        command = train_command(earlier.path / RUN_CONFIG, overrides, run.path if run else Path("NEW"))
        raise HchunkError(f"{earlier.path}: {fault}. To train its arms from the start, run: {command}")

    def config(self, settings: Config) -> Config:
        """Return the new run's config, whose warm-up and n-grams stay those of the first budget."""
        if settings.first_flops != self.stored.config.first_flops:
            return settings  # The override is then refused, as any other changed key is.
        return settings.model_copy(update={"first_flops": self.stored.config.first_budget})

    @contextmanager
    def claimed(self, run: RunFolder, plan: Plan, request: Mapping[str, Any]) -> Iterator[None]:
        """Claim the new run's folder, record where its arms come from, and put their checkpoints in it."""
        waiting = [name for name in plan.arms if not run.has_work(name)]
        starts = self.starts(plan, waiting)
        arms = {name: {"steps": start.steps, "flops": start.flops} for name, start in starts.items()}
        source = {"run": str(self.earlier.path.resolve()), "flops": self.stored.config.flops, "arms": arms}
        with claimed(run, plan, {**request, "continues": source} if starts else request):
            for name in waiting:
                log.info("%s", self.about(name, starts.get(name), plan.config.flops))
                if name in starts:
                    _copy_arm(self.earlier.path / name, run.path / name, starts[name].steps)
            yield

    def about(self, name: str, start: Progress | None, flops: float) -> str:
        """Say how much of its budget an arm has yet to spend."""
        if not start:
            return f"{name} is trained from the start, since {self.earlier.path} has no checkpoint of it."
        return (
            f"{name} goes on from step {start.steps:,} of {self.earlier.path}, and has "
            f"{1 - start.flops / flops:.0%} of its {written(flops)} FLOPs left to spend."
        )

    def starts(self, plan: Plan, arms: Iterable[str]) -> dict[str, Progress]:
        """Return where each of these arms goes on from, if it can. Raise `HchunkError` if more than `flops` differs."""
        self._require_same(plan)
        starts = {}
        for name in arms:
            model = self.earlier.model(name)
            if name in self.stored.config.arms and model.exists and (path := before_decay(model.path)).exists():
                require_own(model, replace(plan, config=self.stored.config))
                starts[name] = progress_in(path, plan.arms[name].model)
        return starts

    def _require_same(self, plan: Plan) -> None:
        shared = [name for name in plan.arms if name in self.stored.config.arms]
        # The earlier run may lie among the corpus's files, so `exclude` may change. The hash still covers the text.
        data = self.stored.config.data.model_copy(update={"exclude": plan.config.data.exclude})
        raised = self.config(self.stored.config).model_copy(update={"flops": plan.config.flops, "data": data})
        if changed := replace(self.stored, config=raised).changes(plan.identity, shared):
            advice = f"To train from the start with them, give {self.earlier.path / RUN_CONFIG}"
            if changed == ["corpus"]:
                advice = "Restore the text. If the run lies in the corpus's folder, name it in data.exclude"
            raise HchunkError(
                f"{self.earlier.path}: is continued with its own settings and text, but these differ: "
                f"{', '.join(changed)}. {advice}."
            )


def _copy_arm(source: Path, target: Path, steps: int) -> None:
    """Give an arm its metrics and boundaries up to the kept checkpoint, and last of all that checkpoint."""
    target.mkdir(exist_ok=True)
    for file, new in ((source / METRICS, target / METRICS), (history_file(source), history_file(target))):
        if file.exists():
            shutil.copyfile(file, new)
    with recording(target, steps, ()):  # Opening the metrics drops the rows of the decay.
        pass
    # The new run keeps the checkpoint too, since a budget that is barely larger gives it no later one.
    for new in (before_decay(target), checkpoint_file(target, steps)):
        new.unlink(missing_ok=True)
        try:
            os.link(before_decay(source).resolve(), new)  # No checkpoint is ever changed in place.
        except OSError:
            with replacing(new) as scratch:
                shutil.copyfile(before_decay(source), scratch)
