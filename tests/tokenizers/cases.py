"""Tokenizers of every kind, ours and those of other makers."""

import base64
import io
import re
from functools import cache

import pytest
import tokenizers
from hypothesis import strategies as st
from sentencepiece import SentencePieceTrainer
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
    """A real tokenizer's file. The test is skipped if there is no network, and fails for any other cause."""
    try:
        return locate(name)
    except HchunkError as error:
        link = error
        while link := link.__cause__:
            # After a failed connection, huggingface_hub 1.26 tries again with a client that it has closed.
            if re.search("^(OfflineModeIsEnabled|ConnectError|ConnectTimeout)|client has been closed", repr(link)):
                pytest.skip(f"needs the network: {error}")
        raise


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


def alphabet():
    """As a model of DNA has it: a token for each base, and none for any other byte."""
    ids = {name: number for number, name in enumerate(["<s>", "[UNK]", *"ACGT"])}
    backend = tokenizers.Tokenizer(models.WordLevel(ids, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    backend.add_special_tokens(["<s>", "[UNK]"])
    return backend


def prefix_by_normalizer():
    """Metaspace adds no prefix to a text that starts with a space, so a normalizer doubles that space."""
    backend = sentencepiece("Unigram", metaspace=True)
    doubled = normalizers.Replace(tokenizers.Regex("\\A▁"), "▁▁")
    backend.normalizer = normalizers.Sequence([normalizers.Replace(" ", "▁"), doubled])
    return backend


def late_metaspace(scheme="first"):
    """Its token for a first digit is one that the text with a space in front would not get."""
    names = ["<unk>", *(f"<0x{value:02X}>" for value in range(256)), *"▁ab47", "▁a", "▁7"]
    ids = {name: number for number, name in enumerate(names)}
    backend = tokenizers.Tokenizer(models.BPE(ids, [("▁", "a"), ("▁", "7")], unk_token="<unk>", byte_fallback=True))
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return backend


VERBATIM = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
LINES = [*(prose(seed, 40) for seed in range(30)), *["    def f(x):  return x + 1000", HINDI, "學而時習之"] * 9]


def sentencepiece_model(folder, **keys):
    content, keys = io.BytesIO(), {"vocab_size": 380, "hard_vocab_limit": False, "minloglevel": 2} | keys
    SentencePieceTrainer.train(sentence_iterator=iter(LINES), model_writer=content, num_threads=1, **keys)
    (folder / "tokenizer.model").write_bytes(content.getvalue())
    return folder / "tokenizer.model"


def ranks():
    """Those of a BPE that merges across words, so that its ids depend on the pattern."""
    return {piece: rank for rank, piece in enumerate(trained(pretokenizer="none").pieces)}


def tiktoken_file(path, tokens=None, end=b"\n"):
    lines = (b"%s %d" % (base64.b64encode(token), rank) for token, rank in (tokens or ranks()).items())
    path.write_bytes(end.join(lines) + end)
    return path


def saved(backend, folder):
    backend.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"
