"""A tokenizer in the form that transformers reads, where the model's start symbol is one more token, the last."""

from typing import Any

from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, processors

from hchunk.tokenizers import spec as specs
from hchunk.tokenizers.base import Tokenizer
from hchunk.tokenizers.subwords import Subwords

START_TOKEN = "<|hchunk_start|>"


def with_start_token(tokenizer: Tokenizer) -> str:
    """The content of a tokenizer.json with the same ids, which puts the start token in front of each text."""
    spec = tokenizer.spec if isinstance(tokenizer, Subwords) else _byte_spec()
    # A Unigram's list has no gaps, so the library numbers the token as we do. Inside the list, text could spell it.
    backend = specs.backend_of(specs.extended(spec, [START_TOKEN] * (spec["model"]["type"] != "Unigram")))
    backend.add_special_tokens([START_TOKEN])
    backend.post_processor = processors.TemplateProcessing(
        single=f"{START_TOKEN} $A", pair=f"{START_TOKEN} $A $B", special_tokens=[(START_TOKEN, tokenizer.vocab_size)]
    )
    return backend.to_str()


def without_start_token(tokenizer: Subwords) -> Subwords:
    spec = tokenizer.spec
    if isinstance(vocabulary := spec["model"]["vocab"], dict):
        vocabulary.pop(START_TOKEN, None)
    added = [token for token in spec["added_tokens"] if token["content"] != START_TOKEN]
    return Subwords(spec | {"added_tokens": added})


def transformers_settings(context: int) -> dict[str, Any]:
    """The content of tokenizer_config.json. As in GPT-2, one token also ends and pads."""
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **dict.fromkeys(("bos_token", "eos_token", "pad_token"), START_TOKEN),
        "split_special_tokens": True,  # Text that spells a special token stays text.
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": context + 1,
        "padding_side": "left",
    }


def _byte_spec() -> specs.Spec:
    """Each byte is a token, and its id is its value."""
    backend = Backend(models.BPE({specs.to_name(bytes([value])): value for value in range(256)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return specs.spec_of(backend)
