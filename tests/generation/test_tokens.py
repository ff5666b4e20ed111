"""A token model answers in bytes: next-byte probabilities, and prompts that end inside a token."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hchunk import Model
from hchunk.config import ArmConfig
from hchunk.generation import batch, prediction
from hchunk.model.language_model import LanguageModel
from hchunk.model.sequences import START, pack
from hchunk.tokenizers import load_tokenizer
from tests.helpers import TINY_BPE, arm_keys, prose, random_model
from tests.tokenizers.cases import HINDI, LOSSLESS, saved, sentencepiece, trained

A, B, C = [word.encode() for word, _ in Counter(prose(0, 3000).split()).most_common(40) if len(word) > 3][:3]
TEXTS = {
    b"%b %b %b." % (A, B, C): 5,
    b"%b %b %b." % (A, B[:-1], C): 1,
    b"%b %bq %b." % (A, B, C): 2,
    b"%b   %b\n\n%b." % (A, B, C): 2,
    b"%b  1234567 ab\r\n <s>." % A: 1,
    b"%b  12345\n%b." % (A, B): 3,
    f"{HINDI[:6]} 學而 🙂.".encode(): 2,
    f"{HINDI[:4]}學時▁.".encode(): 1,
    b"\ncaf\xe9 \xe4\xb8 <0x41>.": 1,
}


class Oracle:
    """In place of a network: one that has learned TEXTS perfectly, each in its one tokenization."""

    context = 100
    head = SimpleNamespace(weight=torch.zeros(0))

    def __init__(self, tokenizer):
        self.paths, counts = [None], {}  # Path 0 is any that no text takes.
        for ids, weight in zip(tokenizer.encode(list(TEXTS)), TEXTS.values(), strict=True):
            for at, token in enumerate(ids):
                counts.setdefault(tuple(ids[:at].tolist()), torch.zeros(tokenizer.vocab_size))[token] += weight
        self.paths += counts
        self.logits = torch.stack([torch.ones(tokenizer.vocab_size), *counts.values()]).log().clamp(min=-1e3)

    def _at(self, paths, cache):
        cache[self] = found = torch.tensor([self.paths.index(path) if path in self.paths else 0 for path in paths])
        return self.logits[found]

    def prefill(self, ids, cache):
        rows = np.split(ids.numpy(), np.flatnonzero(ids.numpy() == START)[1:])
        return self._at([tuple(row[1:].tolist()) for row in rows], cache)

    def advance(self, ids, cache):
        steps = zip(cache[self].tolist(), ids.tolist(), strict=True)
        return self._at([(*self.paths[at], token) if at else None for at, token in steps], cache), torch.zeros_like(ids)


@pytest.fixture(params=[*LOSSLESS, "sentencepiece BPE", "sentencepiece Unigram"])
def oracle(request, tmp_path, monkeypatch):
    monkeypatch.setattr(batch, "fastest_stepper", lambda network: network)
    if request.param in LOSSLESS:
        tokenizer = trained(**LOSSLESS[request.param])
    else:
        tokenizer = load_tokenizer(saved(sentencepiece(request.param.split()[1], metaspace=False), tmp_path))
    arm = ArmConfig.model_validate(arm_keys("T", 0, tokenizer={}))
    return Model(LanguageModel(arm, Oracle(tokenizer), tokenizer), "float32")


PROMPTS = sorted({text[:at] for text in TEXTS for at in range(len(text))})


def test_a_model_that_knows_its_texts_gives_their_true_next_byte_probabilities(oracle):
    for prompt in PROMPTS:
        counts = np.zeros(256)
        for text, weight in TEXTS.items():
            if text.startswith(prompt):
                counts[text[len(prompt)]] += weight
        found = oracle.next_byte_probabilities(prompt)
        np.testing.assert_allclose(found, counts / counts.sum(), atol=1e-5, err_msg=repr(prompt))


def test_such_a_model_finishes_a_text_from_inside_a_token(oracle):
    for prompt, new in zip(PROMPTS[::7], oracle.generate(PROMPTS[::7], 50, seed=0, stop="."), strict=True):
        assert prompt + new + b"." in TEXTS


@pytest.mark.parametrize("oracle", ["lines"], indirect=True)
def test_healing_draws_each_text_as_often_as_the_model_believes_it(oracle):
    prompt = b"%b %b" % (A, B[:-1])
    news = oracle.generate([prompt] * 400, 50, seed=0, stop=".", batch_size=400)
    drawn = Counter(prompt + new + b"." for new in news)
    shares = {text: weight / 8 for text, weight in TEXTS.items() if text.startswith(prompt)}
    assert {text: count / 400 for text, count in drawn.items()} == pytest.approx(shares, abs=0.06)


@pytest.mark.parametrize("oracle", ["bpe"], indirect=True)
def test_greedy_healing_keeps_a_word_that_is_likelier_complete(oracle, monkeypatch):
    """The longer token is likelier than any one token after the word, but less likely than all of them."""
    prompt, inner = b"%b %b" % (A, B[:-1]), oracle._inner
    texts = {prompt + b"!": 3, prompt + b"?": 2, prompt + b",": 2, prompt + B[-1:] + b".": 4}
    monkeypatch.setattr(f"{__name__}.TEXTS", texts)
    model = Model(LanguageModel(inner.arm, Oracle(inner.tokenizer), inner.tokenizer), "float32")
    assert model.generate(prompt, 1, temperature=0) == b"!"


@pytest.mark.parametrize("oracle", ["bpe", "lines"], indirect=True)
def test_a_stream_marks_the_tokens_that_start_after_the_prompt(oracle):
    text = b"%b   %b\n\n%b" % (A, B, C)
    (starts,) = oracle.boundaries(text)
    for at in range(len(A) + 3, len(text)):
        expected = "".join("¦" * (place in starts) + chr(text[place]) for place in range(at, len(text)))
        assert "".join(oracle.stream(text[:at], stop=".", marks=True)) == expected


def spellings(text, pieces):
    """Every sequence of tokens whose last is the first to reach past the text's end."""
    for token, piece in enumerate(pieces):
        if len(piece) > len(text) and piece.startswith(text):
            yield [token]
        elif text.startswith(piece):
            yield from ([token, *rest] for rest in spellings(text[len(piece) :], pieces))


@pytest.mark.parametrize("prefixes_at_once", [2, 16])
@pytest.mark.parametrize("text", [b"", b" ", b" " + A[:3], A + b" " + B[:2], b"#" + B])
def test_next_byte_probabilities_equal_an_enumeration_of_token_sequences(text, prefixes_at_once, monkeypatch):
    monkeypatch.setattr(prediction, "PREFIXES_AT_ONCE", prefixes_at_once)
    model, expected = random_model(**arm_keys("T", 0, tokenizer={}, ngrams=[2])), np.zeros(256)
    # All but the last token must be how the tokenizer itself spells those bytes.
    canonical = [
        ids
        for ids in spellings(text, TINY_BPE.pieces)
        if TINY_BPE.encode([TINY_BPE.decode(ids[:-1])])[0].tolist() == ids[:-1]
    ]
    with torch.no_grad():
        log_p = model.network(pack(list(map(np.array, canonical)))).logits.log_softmax(1)
    own = log_p[range(len(log_p)), np.concatenate(canonical)].double().split(list(map(len, canonical)))
    for ids, path in zip(canonical, own, strict=True):
        expected[TINY_BPE.decode(ids)[len(text)]] += path.sum().exp()
    found = Model(model, "float32").next_byte_probabilities(text)
    np.testing.assert_allclose(found, expected / expected.sum(), rtol=1e-3)


def test_a_special_token_is_never_written(tmp_path):
    tokenizer = load_tokenizer(saved(sentencepiece("BPE", metaspace=False), tmp_path))
    loaded = LanguageModel.build(
        ArmConfig.model_validate(arm_keys("T", 0, tokenizer={}, ngrams=[], frequent_units=None)), tokenizer, 32, "cpu"
    )
    with torch.no_grad():
        loaded.network.embedding.units.fill_(1)
        loaded.network.head.weight[sorted(tokenizer.special)] = 2
        loaded.network.head.weight[tokenizer.ids[b"b"]] = 1
    model = Model(loaded, "float32")
    assert model.generate("a", 40, temperature=0) == b"b" * 40
    assert model.next_byte_probabilities("a").argmax() == ord("b")
