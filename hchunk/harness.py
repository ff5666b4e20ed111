"""hchunk's models in EleutherAI's lm-evaluation-harness. Importing this module registers the model type "hchunk".

`HchunkLM` is one model as the harness sees it, and `compare` sets a run's arms side by side. Only they are public.
"""

import codecs
import json
import logging
import math
import os
import random
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

from hchunk.data.arguments import as_bytes
from hchunk.errors import HchunkError, require
from hchunk.evaluation.evaluate import evaluate
from hchunk.evaluation.pools import Pool, by_arm_and_budget
from hchunk.evaluation.task_verdicts import Metric, TaskVerdict, judge_tasks
from hchunk.generation.likelihood import likelihoods, totals
from hchunk.integrations.harness_tasks import Sample, item_text, task_metrics
from hchunk.loading import load
from hchunk.model.devices import pick_device
from hchunk.model.storage.folder import ModelFolder
from hchunk.report.display import view
from hchunk.report.tasks import tasks_view
from hchunk.runs.stored.contenders import find_contenders, trained_shares
from hchunk.runs.stored.models import Models
from hchunk.support.arguments import PRECISIONS, OneOrMore, listed, one_of, public
from hchunk.support.files import PathLike
from hchunk.support.warnings import collecting, warn

require("lm_eval.models", "harness")  # The harness registers its own model types only if this import is first.

from lm_eval import simple_evaluate  # noqa: E402
from lm_eval.api.model import LM  # noqa: E402
from lm_eval.api.registry import register_model  # noqa: E402
from lm_eval.config.evaluate_config import EvaluatorConfig  # noqa: E402
from lm_eval.models.utils import normalize_gen_kwargs  # noqa: E402

if TYPE_CHECKING:
    from lm_eval.api.instance import Instance

__all__ = ["HchunkLM", "compare"]

log = logging.getLogger("hchunk")

# A task limits an answer in tokens. Every arm gets the same number of bytes for them.
_BYTES_PER_TOKEN = 4
_KNOWN_SETTINGS = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"}
# An item is left out of a comparison if more than this share of its text was trained on.
_MOST_TRAINED = 0.1

_Answer = TypeVar("_Answer")


class HchunkLM(LM):  # type: ignore[misc]
    """An hchunk model, as lm-evaluation-harness's `LM`.

    Args:
        pretrained: A model folder or a name on the Hub, as for `hchunk.load`.
        device: As for `hchunk.load`.
        precision: As for `hchunk.load`.
        batch_size: How many prompts generate at once. "auto" stands for `max_batch_size`.
        max_batch_size: The batch size for "auto". The default is 32.

    Raises:
        HchunkError: The model cannot be loaded.
    """

    def __init__(
        self,
        pretrained: PathLike,
        *,
        device: str = "auto",
        precision: str = "float32",
        batch_size: int | str = 32,
        max_batch_size: int | None = None,
    ) -> None:
        super().__init__()
        self._model = load(pretrained, device=device, precision=precision)
        self._inner, self._precision, self._device = self._model._inner, precision, self._model._inner.device
        self._batch_size = max(1, (max_batch_size or 32) if str(batch_size).startswith("auto") else int(batch_size))

    def loglikelihood(self, requests: list["Instance"]) -> list[tuple[float, bool]]:
        """Score continuations.

        Args:
            requests: Each holds a context and its continuation.

        Returns:
            Each continuation's log probability after its context, and whether greedy decoding would give it.

        Raises:
            HchunkError: The model's predictions are not finite, or its tokenizer loses bytes of a text.
        """
        pairs = ((as_bytes(request.args[0]), as_bytes(request.args[1])) for request in requests)
        return self._in_order("loglikelihood", requests, enumerate(likelihoods(self._inner, pairs, self._precision)))

    def loglikelihood_rolling(self, requests: list["Instance"]) -> list[float]:
        """Score whole texts on the windows of `hchunk eval`, so that both give the same bits per byte.

        Args:
            requests: Each holds a text.

        Returns:
            Each text's log probability.

        Raises:
            HchunkError: The model's tokenizer loses bytes of a text.
        """
        log_p = totals(self._inner, (as_bytes(request.args[0]) for request in requests), self._precision)
        return self._in_order("loglikelihood_rolling", requests, enumerate(log_p))

    def generate_until(self, requests: list["Instance"]) -> list[str]:
        """Continue each prompt until a stop string, or for four bytes for each token that the task allows.

        Args:
            requests: Each holds a prompt and the task's settings for generating.

        Returns:
            Each prompt's new text.

        Raises:
            HchunkError: A setting is out of range, or the model's predictions are not finite.
        """
        by_settings = defaultdict(list)
        for number, request in enumerate(requests):
            by_settings[json.dumps(request.args[1], sort_keys=True)].append(number)

        def answers() -> Iterable[tuple[int, str]]:
            for numbers in by_settings.values():
                settings = _generation_arguments(requests[numbers[0]].args[1])
                for first in range(0, len(numbers), self._batch_size):
                    batch = numbers[first : first + self._batch_size]
                    prompts: list[str] = [requests[number].args[0] for number in batch]
                    seed = random.getrandbits(32)  # The harness seeds `random`.
                    texts = self._model.generate(prompts, seed=seed, batch_size=len(batch), **settings)
                    # A character that the limit cut in two is left out.
                    decoded = (codecs.getincrementaldecoder("utf-8")("replace").decode(text) for text in texts)
                    yield from zip(batch, decoded, strict=True)

        return self._in_order("generate_until", requests, answers())

    def _in_order(self, kind: str, requests: list["Instance"], answers: Iterable[tuple[int, _Answer]]) -> list[_Answer]:
        """Put the answers in the requests' order. Cache each as it comes, so that an interrupted run keeps it."""
        done = {}
        for number, answer in answers:
            done[number] = answer
            self.cache_hook.add_partial(kind, requests[number].args, answer)
            if len(done) % 64 == 0 or len(done) == len(requests):
                progress = {"task": kind, "done": len(done) / len(requests)}
                log.info("%d of %d requests", len(done), len(requests), extra=progress)
        return [done[number] for number in range(len(requests))]


def _generation_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """Translate the harness's settings into arguments of `Model.generate`."""
    keys = normalize_gen_kwargs({key: value for key, value in given.items() if value is not None})
    if unknown := keys.keys() - _KNOWN_SETTINGS:
        log.warning("These settings for generating have no effect: %s.", ", ".join(sorted(unknown)))
    return {
        "max_bytes": keys["max_gen_toks"] * _BYTES_PER_TOKEN,
        "stop": [stop for stop in keys["until"] if stop],
        "temperature": keys.get("temperature", 1) if keys["do_sample"] else 0,
        "top_k": max(0, keys.get("top_k", 0)) or None,
        "top_p": keys.get("top_p", 1),
    }


register_model("hchunk")(HchunkLM)
view.register(TaskVerdict, tasks_view)


@public
def compare(
    models: OneOrMore,
    tasks: OneOrMore,
    *,
    include_path: PathLike | None = None,
    limit: int | float | None = None,
    num_fewshot: int | None = None,
    confirm_run_unsafe_code: bool = False,
    device: str = "auto",
    precision: str = "float32",
) -> TaskVerdict:
    """Score every arm on the same items of some tasks, and compare the arms, as `hchunk harness RUN --json` does.

    Args:
        models: Run, model, sweep or study folders, or names on the Hub. Arms that differ only in seed are pooled.
        tasks: The harness's names of tasks or groups, or the tasks' YAML files.
        include_path: A folder of your own tasks.
        limit: Take only each task's first items: this many, or this share if it is under 1.
        num_fewshot: The number of examples before each question. The default is the task's own.
        confirm_run_unsafe_code: Allow tasks that run the code that a model writes.
        device, precision: As for `hchunk.load`.

    Returns:
        The `winner` or None, the causes that have `withheld` the verdict, the `mean` that decides it, the scores and
        intervals of each metric in `tasks`, and `warnings`.

    Raises:
        HchunkError: A model cannot be loaded, a task is unknown or needs a chat template, or an argument is invalid.
    """
    one_of(PRECISIONS, "precision", precision)
    if (limit is not None and not 0 < limit < math.inf) or (num_fewshot or 0) < 0:
        raise HchunkError("--limit must be above 0, and --num_fewshot must not be below 0.")
    contenders = find_contenders(names := listed(models), pick_device(device))
    found, arms = contenders.models, contenders.arms
    for folder in found.folders.values():  # Reading the tasks takes long, so a mistake in a model is found first.
        ModelFolder(folder).buildable_config()
    options = {"limit": limit, "num_fewshot": num_fewshot, "confirm_run_unsafe_code": confirm_run_unsafe_code}
    samples = {}
    try:
        config = EvaluatorConfig(tasks=listed(tasks), include_path=include_path and os.fspath(include_path))
        manager = config.process_tasks()
        loaded = manager.load(config.tasks)["tasks"]
        for model in chain.from_iterable(arms.values()):
            log.info("Scoring %s on the tasks", model)
            lm = HchunkLM(found.folders[model], device=device, precision=precision)
            done = simple_evaluate(lm, tasks=list(loaded.values()), task_manager=manager, bootstrap_iters=0, **options)
            samples[model] = done["samples"]
    except (ValueError, NotImplementedError) as error:  # An unknown task, or one that needs a chat template.
        raise HchunkError(f"lm-eval: {error}") from error
    causes = _unfairness(names, contenders.pools, device, precision) if len(arms) > 1 else []
    with collecting() as warnings:
        warn(*found.warnings)
        metrics, of_items = _unseen_metrics(found, loaded, samples)
    verdict = judge_tasks(metrics, arms, contenders.pools, causes + of_items)
    if verdict.winner and _lacks_rival(found, arms[verdict.winner][0]):
        cause = (
            f"{verdict.winner} is ahead, but met no Unigram or k-mer arm, which can beat BPE. Add one to the config, "
            "and repeat the train command, which then trains only that arm."
        )
        verdict = verdict.replace(winner=None, withheld=[cause], warnings=[cause])
    return verdict.replace(warnings=verdict.warnings + warnings)


def _lacks_rival(models: Models, winner: str) -> bool:
    """Return True if a byte model beat no strong token arm. A run that it lost in bits per byte trained no rival."""
    kinds = {config.arm.tokenizer.kind for config in models.configs.values() if config.arm.tokenizer}
    return bool(kinds) and kinds.isdisjoint({"unigram", "kmer"}) and not models.configs[winner].arm.tokenizer


def _unfairness(names: list[str], pools: dict[str, Pool], device: str, precision: str) -> list[str]:
    """Return the causes for which `hchunk eval` gives these models no verdict. Some show only on held-out text."""
    if several := [arm for (arm, _), settings in by_arm_and_budget(pools).items() if len(settings) > 1]:
        return [f"{several[0]} has several settings, which the tasks must not choose among. Name each arm's best."]
    try:
        return evaluate(names, device=device, precision=precision).withheld
    except HchunkError as error:
        return [f"`hchunk eval` cannot check that these models were trained alike. It says: {error}"]


def _unseen_metrics(
    models: Models, tasks: dict[str, Any], samples: dict[str, dict[str, list[Sample]]]
) -> tuple[list[Metric], list[str]]:
    """Return each task's metrics on the items that were not trained on, and the causes that lie in the items.

    `samples` is by model, and then by task.
    """
    first = next(iter(samples.values()))
    texts = {name: [item_text(task, sample) for sample in first[name]] for name, task in tasks.items()}
    numbers = {text: number for number, text in enumerate(dict.fromkeys(chain.from_iterable(texts.values())))}
    shares, lost = trained_shares(models, list(numbers))
    causes = [f"{model}'s data.train cannot be searched for the items. {why}" for model, why in lost.items()][:1]
    metrics: list[Metric] = []
    for name, task in tasks.items():
        prompts = [[sample["arguments"] for sample in own[name]] for own in samples.values()]
        if prompts.count(prompts[0]) < len(prompts):
            causes.append(f"{name} gave the models different prompts. Make the task's prompts repeatable.")
        labels = [numbers[text] for text in texts[name]]
        kept = [row for row, label in enumerate(labels) if shares[label] <= _MOST_TRAINED]
        if not kept:
            causes.append(f"The items of {name} are in the training text. Leave that task out.")
            kept = list(range(len(labels)))
        elif len(kept) < len(labels):
            warn(f"{1 - len(kept) / len(labels):.1%} of {name}'s items are in the training text, and were left out.")
        own = {model: [logged[name][row] for row in kept] for model, logged in samples.items()}
        metrics += task_metrics(name, task, own, [labels[row] for row in kept])
    return metrics, causes
