"""Tokenizers of every kind, ours and those of other makers."""

from functools import cache

import pytest
import tokenizers
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from hchunk import HchunkError
from hchunk.config import TokenizerConfig
from hchunk.tokenizers import load_tokenizer, make_tokenizer
from hchunk.tokenizers.sources import locate
from tests.data.helpers import CHARACTERS
from tests.helpers import AWKWARD, prose

HINDI = "सभी मनुष्यों को स्वतन्त्रता"
TEXTS = [prose(0, 3000).encode(), HINDI.encode(), b"a" * 3000, b"in 1234567 or\n\n89 " * 30, *AWKWARD.values()]
PARTS = [*TEXTS[1:2], *AWKWARD.values(), b" ", b"\n", b"\n ", b"\r\n", "▁".encode(), b"<0x41>", prose(1, 5).encode()]
ANY_BYTES = st.lists(
    st.one_of(st.binary(max_size=4), st.text(CHARACTERS, max_size=6).map(str.encode), st.sampled_from(PARTS)),
    max_size=6,
).map(b"".join)

LOSSLESS = {
    "bpe": {},
    "gpt2": {"pretokenizer": "gpt2", "digits": "single"},
    "gpt4": {"pretokenizer": "gpt4", "digits": "right", "prefix_space": "start"},
    "unsplit": {"pretokenizer": "none"},
    "lines": {"prefix_space": "lines"},
    "superbpe": {"kind": "superbpe", "transition": 450, "prefix_space": "lines"},
    "unigram": {"kind": "unigram", "vocab_size": 400},
    "wordpiece": {"kind": "wordpiece", "prefix_space": "start"},
    "word": {"kind": "word"},
    "char": {"kind": "char"},
    "kmer": {"kind": "kmer", "k": 3},
    "cut": {"cut_to": 400},
    "trimmed": {"trim": 5},
    "no-residues": {"trim_residues": True},
}


@cache
def trained(**keys):
    return make_tokenizer(TokenizerConfig(**{"vocab_size": 600} | keys), TEXTS)


def from_hub(name):
    try:
        return locate(name)
    except HchunkError as error:
        pytest.skip(str(error))


@cache
def gpt2():
    return load_tokenizer(from_hub("openai-community/gpt2"))


def sentencepiece(model, *, metaspace):
    """As Llama 2 is saved, or with `metaspace`, as Mistral is."""
    names = ["<unk>", "<s>", *(f"<0x{value:02X}>" for value in range(256)), *"▁ab<s>0x41", "▁a", "▁ab", "<s"]
    if model == "BPE":
        ids, merges = (
            {name: number for number, name in enumerate(names)},
            [("▁", "a"), ("▁a", "b"), ("<", "s"), ("<s", ">")],
        )
        backend = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    else:
        backend = tokenizers.Tokenizer(models.Unigram([(name, -1.0) for name in names], 0, True))
    backend.add_special_tokens(["<unk>", "<s>"])
    if metaspace:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return backend


def gemma():
    """SentencePiece with no prefix space, whose merges make a token of two spaces."""
    names = ["<unk>", "<s>", *(f"<0x{value:02X}>" for value in range(256)), *"▁ab", "▁a", "▁▁"]
    ids = {name: number for number, name in enumerate(names)}
    backend = tokenizers.Tokenizer(models.BPE(ids, [("▁", "▁"), ("▁", "a")], unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens(["<unk>", "<s>"])
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return backend


def stock_bpe(*, all_bytes=True, add_prefix_space=False, normalizer=None):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer = normalizer
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet() if all_bytes else []
    trainer = trainers.BpeTrainer(
        vocab_size=300, initial_alphabet=alphabet, special_tokens=["<|endoftext|>"], show_progress=False
    )
    backend.train_from_iterator([prose(0)], trainer)
    return backend


def saved(backend, folder):
    backend.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"
