"""Our one network, behind the interface of transformers' causal language models.

The network's embedding, with what transformers expects of `get_input_embeddings`.

From transformers' padded rows to our packed sequences, and the cache that carries such rows on.
"""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from hchunk.config import ArmConfig
from hchunk.errors import HchunkError
from hchunk.hf.loss import loss_of
from hchunk.integrations.transformers_folder import (
    MODEL_TYPE,
    check_saved,
    model_config,
)
from hchunk.kernels.attention import without_cudnn
from hchunk.model.decoding import DecodingState
from hchunk.model.embedding import Embedding
from hchunk.model.network import Network
from hchunk.model.sequences import START, Sequences
from hchunk.model.storage.private_paths import without_paths
from hchunk.support.files import FORMAT_VERSION, model_format


class InputEmbeddings(Embedding):
    """The network calls it with sequences. Called with ids, it gives their rows of `weight`, with no n-grams."""

    def __init__(self, vocab_size: int, arm: ArmConfig) -> None:
        super().__init__(vocab_size, arm)
        self.num_embeddings, self.embedding_dim = self.units.shape

    @property
    def weight(self) -> Tensor:
        """A copy, with a row for each id. The parameter, `units`, has the start token's row first."""
        return self.units.roll(-1, 0)

    def forward(self, given: Sequences | Tensor) -> Tensor:
        return F.embedding(given, self.weight) if isinstance(given, Tensor) else super().forward(given)


class Packed(NamedTuple):
    ids: Tensor  # [T]
    places: Tensor  # [rows, length]: each token's place in `ids`. Padding has that of the last real token before it.


def packed(ids: Tensor, real: Tensor) -> Packed:
    """ids, real: [rows, length]. Each row begins with one START, whether it had none or was padded with many."""
    begun = (real & (ids != START)).cumsum(1) > 0
    kept = F.pad(real & begun, (1, 0), value=True)
    return Packed(F.pad(ids, (1, 0), value=START)[kept], kept.flatten().cumsum(0).view_as(kept)[:, 1:] - 1)


@dataclass
class HchunkCache:
    """What a network has read of each row. It has those methods of transformers' caches that `generate` calls."""

    rows: DecodingState
    logits: Tensor  # [rows, vocabulary], for each row's next token
    length: int  # the columns that were read, padding included

    is_compileable: ClassVar[bool] = False

    @classmethod
    @torch.no_grad()
    def of(cls, network: Network, ids: Tensor, real: Tensor) -> "HchunkCache":
        starts = (real & (ids == START)).cumsum(1)
        latest = real & (starts == starts[:, -1:])  # Nothing before a row's last START matters any more.
        rows = DecodingState.empty(len(ids), ids.device)
        return cls(rows, network.prefill(packed(ids, latest).ids, rows), ids.shape[1])

    @torch.no_grad()
    def advance(self, network: Network, ids: Tensor, real: Tensor) -> Tensor:
        """Read one more column, [rows]. -> [rows, vocabulary]"""
        self.logits, self.length = self.logits.clone(), self.length + 1
        if len(going := (real & (ids != START)).nonzero()[:, 0]):
            self.logits[going] = network.advance(ids[going], self.rows.part(going))[0]
        if len(starting := (real & (ids == START)).nonzero()[:, 0]):
            self.logits[starting] = network.prefill(ids[starting], self.rows.part(starting))
        return self.logits

    def __deepcopy__(self, memo: dict[int, object]) -> "HchunkCache":
        """The tensors are copied. Their keys, which are the network's modules, must not be."""
        return replace(self, rows=self.rows.copy(list(range(self.rows.size))), logits=self.logits.clone())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(self.rows.size, device=self.logits.device).repeat_interleave(repeats))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.rows, self.logits = self.rows.copy(beam_idx.tolist()), self.logits[beam_idx]


# The start token's logit. Its probability is exactly zero, and a loss that sums over all logits stays finite.
NEVER = -1e4
# transformers renamed `past_key_values` within its version 5.
CACHE = "cache" if "cache" in (field.name for field in fields(CausalLMOutputWithPast)) else "past_key_values"


class HchunkConfig(PreTrainedConfig):  # type: ignore[misc]
    """A model's `arm` and `context`, as in its own config.json. `vocab_size` counts the start token, which is last."""

    model_type = MODEL_TYPE
    keys_to_ignore_at_inference: ClassVar[list[str]] = [CACHE]

    def __init__(
        self,
        arm: dict[str, Any] | None = None,
        context: int | None = None,
        vocab_size: int = 257,
        hchunk_format: int = FORMAT_VERSION,
        **keys: Any,
    ) -> None:
        self.arm = without_paths({"arm": arm})["arm"]
        self.context, self.vocab_size, self.hchunk_format = context, vocab_size, hchunk_format
        # They are those of the folder that it came from, and `save_pretrained` would write them beside other weights.
        super().__init__(**{key: value for key, value in keys.items() if key not in ("checksums", "accepted")})

    def to_diff_dict(self) -> dict[str, Any]:
        """What is saved. It states its format, though that is the default."""
        return {**super().to_diff_dict(), "hchunk_format": self.hchunk_format, "vocab_size": self.vocab_size}


class HchunkForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    """An H-Net or a token model. `network` is what `hchunk.Model.module` would be."""

    config_class = HchunkConfig
    _keep_in_fp32_modules_strict: ClassVar[list[str]] = ["network"]
    accepts_loss_kwargs = True  # Trainer then passes `num_items_in_batch`.
    _is_stateful = True  # Its cache cannot be wound back, which rules out assisted generation.

    def __init__(self, config: HchunkConfig) -> None:
        super().__init__(config)
        ours = model_config(config.to_dict(), Path(config.name_or_path, "config.json"))
        self.start_token = config.vocab_size - 1
        self.network = Network(ours.arm, self.start_token, ours.context, ours.context + 1)
        self.network.embedding = InputEmbeddings(self.start_token, ours.arm)
        self.post_init()

    @classmethod
    def from_pretrained(cls, *arguments: Any, output_loading_info: bool = False, **keys: Any) -> Any:
        """As in transformers, but a missing weight is an error, and so is a changed file in a local folder."""
        model, report = super().from_pretrained(*arguments, output_loading_info=True, **keys)
        if model_format(folder := Path(model.name_or_path, keys.get("subfolder") or "")) == "transformers":
            check_saved(folder)
        if missing := sorted(report["missing_keys"]):
            raise HchunkError(f"{model.name_or_path}: {len(missing)} of its weights are missing, as {missing[0]} is.")
        return (model, report) if output_loading_info else model

    def _init_weights(self, module: nn.Module) -> None:
        """Our layers draw their own."""

    def get_input_embeddings(self) -> nn.Module:
        return self.network.embedding

    def set_input_embeddings(self, value: Any) -> None:
        """Copy the weight of an embedding of the same shape."""
        own = self.network.embedding.units
        if value.weight.shape != own.shape:
            raise HchunkError(f"The embedding must keep its shape, {list(own.shape)}: the start token is its last row.")
        own.detach().copy_(value.weight.detach().roll(1, 0))

    def get_output_embeddings(self) -> nn.Module:
        """The head. It has no row for the start token."""
        return self.network.head

    def set_output_embeddings(self, new_embeddings: Any) -> None:
        self.network.head = new_embeddings

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> nn.Module:
        """Training scripts call this with the tokenizer's length. Any other size is refused."""
        if new_num_tokens not in (None, size := self.config.vocab_size) or size % (pad_to_multiple_of or 1):
            raise HchunkError(f"The vocabulary must keep its {size} tokens, of which the start token is the last.")
        return self.get_input_embeddings()

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        cache: HchunkCache | None = None,
        past_key_values: HchunkCache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        num_items_in_batch: Tensor | int | None = None,
        **others: Any,
    ) -> CausalLMOutputWithPast:
        """The arguments are those of transformers' own models. Padding may lie anywhere.

        The loss is the mean cross-entropy. In training mode, its gradient also has that of the auxiliary losses.
        With `num_items_in_batch`, the losses and gradients of an optimiser's step add up to those of one batch.
        """
        cache, body = cache or past_key_values, None
        self._check(input_ids, attention_mask, cache, others)
        ids = torch.where(input_ids == self.start_token, START, input_ids)
        mask = torch.ones_like(ids) if attention_mask is None else attention_mask
        real = mask[:, mask.shape[1] - ids.shape[1] :].bool()
        _check_packing(ids, real, others.get("position_ids"))
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        with without_cudnn():
            if cache:
                columns = [cache.advance(self.network, *column) for column in zip(ids.T, real.T, strict=True)]
                logits = torch.stack(columns or [cache.logits], 1)
            else:
                cache = HchunkCache.of(self.network, ids, real) if use_cache and not self.training else None
                if cache and labels is None and isinstance(logits_to_keep, int) and logits_to_keep == 1:
                    logits = cache.logits[:, None]
                else:
                    rows = packed(ids, real)
                    body = self.network.body(rows.ids)
                    logits = self.network.logits(body.x, body.match).float()[rows.places]
        loss = None if labels is None else loss_of(self.network, logits, labels, real, body, num_items_in_batch)
        logits = F.pad(logits[:, kept], (0, 1), value=NEVER)
        # A start token behind another costs nothing. lm-evaluation-harness adds its own, and scores the tokenizer's.
        starts = real & (ids == START)
        logits[..., -1].masked_fill_(F.pad(starts[:, :-1] & starts[:, 1:], (0, 1))[:, kept], -NEVER)
        output = CausalLMOutputWithPast(loss=loss, logits=logits, **{CACHE: cache})
        return output.to_tuple() if others.get("return_dict") is False else output

    def _check(self, ids: Tensor, mask: Tensor | None, cache: object, others: dict[str, Any]) -> None:
        if self.dtype != torch.float32:
            raise HchunkError("The weights must stay in float32. For bfloat16, use torch.autocast, or bf16 in Trainer.")
        if ids.ndim != 2 or not (ids.numel() or cache) or ((ids < 0) | (ids > self.start_token)).any():
            raise HchunkError(f"input_ids: should be [batch, length], with ids from 0 to {self.start_token}.")
        if mask is not None and (mask.ndim != 2 or len(mask) != len(ids) or mask.shape[1] < ids.shape[1]):
            raise HchunkError("attention_mask: should be [batch, length], with 1 for a token and 0 for padding.")
        if not isinstance(cache, HchunkCache | None):
            raise HchunkError(f"{CACHE}: should be one that this model returned, not a {type(cache).__name__}.")
        if cache and (size := cache.rows.size) != len(ids):
            raise HchunkError(f"{CACHE}: has {size} rows, for a batch of {len(ids)}. Use its batch_repeat_interleave.")
        for name in ("inputs_embeds", "shift_labels", "output_attentions", "output_hidden_states"):
            if others.get(name) is not None and others[name] is not False:
                raise HchunkError(f"{name}: is not supported.")

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, use_cache: bool | None = True, **kwargs: Any
    ) -> dict[str, Any]:
        """Only the tokens that the cache has not read."""
        cache = kwargs.get(CACHE)
        length = input_ids.shape[1] if attention_mask is None else attention_mask.shape[1]
        new = input_ids[:, input_ids.shape[1] - length + cache.get_seq_length() :] if cache else input_ids
        return {
            "input_ids": new,
            "attention_mask": attention_mask,
            CACHE: cache,
            "use_cache": use_cache,
            "logits_to_keep": 1,
        }


def _check_packing(ids: Tensor, real: Tensor, position_ids: Tensor | None) -> None:
    """Only a start token begins a new text in a row, so positions that begin one elsewhere would be ignored."""
    if position_ids is not None and ((position_ids.diff() < 0) & real[:, :-1] & (real & (ids != START))[:, 1:]).any():
        raise HchunkError("position_ids: a text that is packed behind another must begin with the start token.")
