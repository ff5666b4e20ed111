import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hchunk
from hchunk import Model
from hchunk.data.corpus.windows import pieces
from hchunk.evaluation.scoring import tally
from hchunk.generation.likelihood import likelihoods, totals
from hchunk.model.sequences import START
from tests.helpers import AWKWARD, STORED_RUN, arm_keys, prose, random_model

TEXT = prose(3, 60).encode()
BYTES = random_model(48, **arm_keys("C", 1))
TOKENS = random_model(48, **arm_keys("T", 0, tokenizer={"vocab_size": 320}))
# This one's tokens cross spaces, and it adds a space to each line.
SUPERBPE = hchunk.load(STORED_RUN / "bpe", device="cpu")._inner


def ask(model, context, continuation):
    (answer,) = likelihoods(model, [(context, continuation)], "float32")
    return answer


def nats(model, text, after=0):
    score = Model(model, "float32").score(text)
    return -score.bits[score.ends > after].sum() * math.log(2)


@torch.no_grad()
def following(model, ids):
    return model.network(torch.tensor([START, *ids])).logits[-1].double().softmax(0)


def chance(model, ids):
    return math.prod(float(following(model, ids[:at])[token]) for at, token in enumerate(ids))


def spans(model, context, continuation):
    return len(context) not in Model(model, "float32").score(context + continuation).ends


@settings(max_examples=15)
@given(st.sampled_from([TEXT, *AWKWARD.values()]), st.integers(0, 48), st.integers(0, 48))
def test_a_byte_model_is_charged_for_the_continuation_s_bytes(text, one, other):
    join, end = sorted((one, other))
    found, _ = ask(BYTES, text[:join], text[join:end])
    assert found == pytest.approx(nats(BYTES, text[:end], join), abs=1e-3)


def test_after_a_whole_word_a_token_model_is_charged_for_the_continuation_s_tokens():
    for join in [0, *(at for at in range(40) if TEXT[at] == 32)]:
        assert ask(TOKENS, TEXT[:join], TEXT[join:44])[0] == pytest.approx(nats(TOKENS, TEXT[:44], join), abs=1e-3)


def test_a_token_across_the_join_is_weighed_against_every_way_to_end_the_context():
    text, pieces, checked = TEXT[:14], TOKENS.tokenizer.pieces, 0
    for join in (join for join in range(1, len(text)) if text[join] != 32):
        context, whole = (ids.tolist() for ids in TOKENS.tokenizer.encode([text[:join], text]))
        ways = set()
        for stem in {tuple(ids[:count]) for ids in (context, whole) for count in range(len(ids) + 1)}:
            if len(read := b"".join(pieces[token] for token in stem)) < join:
                ways |= {(*stem, token) for token, piece in enumerate(pieces) if (read + piece).startswith(text[:join])}
        # A token that ends at the join counts only where one of the two tokenizations has it.
        known = {tuple(context), *(tuple(whole[:count]) for count in range(len(whole)))}
        ways = [way for way in ways if way in known or sum(len(pieces[token]) for token in way) > join]
        stems = {stem: (chance(TOKENS, stem), following(TOKENS, stem)) for stem in {way[:-1] for way in ways}}
        divisor = sum(stems[way[:-1]][0] * float(stems[way[:-1]][1][way[-1]]) for way in ways)
        found, _ = ask(TOKENS, text[:join], text[join:])
        assert found == pytest.approx(nats(TOKENS, text) - math.log(divisor), abs=1e-3)
        checked += spans(TOKENS, text[:join], text[join:])
    assert checked >= 3


@pytest.mark.parametrize("model", [TOKENS, SUPERBPE])
def test_choices_rank_as_their_whole_texts_do_whichever_of_them_spans_the_join(model):
    longest = max(model.tokenizer.pieces, key=len).lstrip()
    context, choices = b"x " + longest[:-1], [longest[-1:] + b"!", b"Q!"]
    assert [spans(model, context, choice) for choice in choices] == [True, False]
    a, b = (ask(model, context, choice)[0] for choice in choices)
    assert a - b == pytest.approx(nats(model, context + choices[0]) - nats(model, context + choices[1]), abs=1e-3)


@pytest.mark.parametrize("model", [TOKENS, SUPERBPE])
def test_a_probability_is_never_above_one_and_is_the_same_in_any_batch(model):
    text = TEXT[:20] + "\n\n学 a\nb".encode()
    pairs = [(text[:join], text[join : join + size]) for join in range(len(text)) for size in (0, 1, 5)]
    together = [log_p for log_p, _ in likelihoods(model, pairs, "float32")]
    assert all(log_p <= 1e-9 if pair[1] else log_p == 0 for pair, log_p in zip(pairs, together, strict=True))
    assert together[::7] == pytest.approx([ask(model, *pair)[0] for pair in pairs[::7]], abs=1e-3)


def test_greedy_means_the_first_choice_of_every_unit():
    text = b"ab"
    for _ in range(4):
        text += bytes([int(following(BYTES, list(text)).argmax())])
    wrong = bytes([text[-1] ^ 1])
    assert [ask(BYTES, b"ab", choice)[1] for choice in (text[2:], text[2:-1] + wrong, wrong + text[3:])] == [1, 0, 0]

    pieces = TOKENS.tokenizer.pieces
    spaced = [token for token, piece in enumerate(pieces) if piece.startswith(b" ") and len(piece) > 1]
    best = max(spaced, key=following(TOKENS, TOKENS.tokenizer.encode([b"x"])[0].tolist()).__getitem__)
    found = likelihoods(TOKENS, [(b"x ", pieces[token][1:]) for token in spaced], "float32")
    assert [token for token, (_, greedy) in zip(spaced, found, strict=True) if greedy] == [best]


@pytest.mark.parametrize("model", [BYTES, TOKENS])
def test_a_long_context_loses_its_start(model):
    join = TEXT.index(b" ", 100)
    found, _ = ask(model, TEXT[:join], TEXT[join : join + 10])
    assert found == pytest.approx(nats(model, TEXT[join - 38 : join + 10], 38), abs=1e-3)
    chinese = AWKWARD["chinese"]
    assert ask(model, chinese, b" a")[0] == pytest.approx(nats(model, chinese[-45:] + b" a", 45), abs=1e-3)


def test_a_long_continuation_is_scored_whole():
    text = bytes(np.random.default_rng(0).integers(97, 123, 10 + 4 * 24).tolist())
    expected = [nats(BYTES, text[max(0, end - 48) : end], min(end, 48) - 24) for end in range(34, len(text) + 1, 24)]
    assert ask(BYTES, text[:10], text[10:])[0] == pytest.approx(sum(expected), abs=1e-2)


@pytest.mark.parametrize("model", [BYTES, TOKENS, SUPERBPE])
def test_a_whole_text_costs_what_eval_charges_for_its_windows(model):
    texts = [TEXT, b"", *AWKWARD.values()]
    windows = [pieces(text, model.network.context) for text in texts]
    alone = [-math.log(2) * sum(tally(model, [window]).bits[0] for window in own) for own in windows]
    assert list(totals(model, texts, "float32")) == pytest.approx(alone, rel=1e-5)
