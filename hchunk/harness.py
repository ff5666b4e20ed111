"""hchunk's models in EleutherAI's lm-evaluation-harness. Importing this module registers the model type "hchunk".

The names in `__all__` are public.
"""

import codecs
import json
import logging
import random
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from hchunk.data.arguments import as_bytes
from hchunk.errors import require
from hchunk.generation.likelihood import likelihoods, totals
from hchunk.loading import load
from hchunk.support.files import PathLike

require("lm_eval.models", "harness")  # The harness registers its own model types only if this import is first.

from lm_eval.api.model import LM  # noqa: E402
from lm_eval.api.registry import register_model  # noqa: E402
from lm_eval.models.utils import normalize_gen_kwargs  # noqa: E402

if TYPE_CHECKING:
    from lm_eval.api.instance import Instance

__all__ = ["HchunkLM"]

log = logging.getLogger("hchunk")

# A task limits an answer in tokens. Every arm gets the same number of bytes for them.
_BYTES_PER_TOKEN = 4
_KNOWN_SETTINGS = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"}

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
