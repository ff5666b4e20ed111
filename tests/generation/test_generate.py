"""`Model.generate`, `Model.stream` and `hchunk generate`."""

import os
import re
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hchunk
from hchunk import HchunkError, Model
from hchunk.generation import batch, prediction
from hchunk.generation.prediction import Settings
from hchunk.model.sequences import pack
from hchunk.support.text import printable
from tests.helpers import AWKWARD, STORED, arm_keys, prose, random_model

ARMS = {
    "bytes": arm_keys("T", 0),
    "hnet": arm_keys("W", 2, recipe="lean-lookup"),
    "tokens": arm_keys("T", 0, tokenizer={}, recipe="lean-lookup"),
}
PROMPTS = [b"", b"a", prose(2).encode()[:27], AWKWARD["chinese"][:100], AWKWARD["invalid"]]


def model_of(arm, context=32):
    return Model(random_model(context, **ARMS[arm]), "float32")


def first_choices(model, rows):
    """The likeliest unit after each row of ids, from a full pass."""
    with torch.no_grad():
        whole = model.module(pack([np.array(list(ids), dtype=np.int64) for ids in rows], read_last=True))
    return whole.logits[whole.sequences.offsets[1:] - 1].argmax(1).tolist()


@pytest.mark.parametrize("arm", ["bytes", "hnet"])
def test_greedy_bytes_are_those_of_a_full_pass_for_each_byte_also_past_the_context(arm, monkeypatch):
    monkeypatch.setattr(prediction, "batch_bytes", lambda _: 70)
    model = model_of(arm)
    for prompt, new in zip(PROMPTS[::2], model.generate(PROMPTS, 40, temperature=0)[::2], strict=True):
        assert len(new) == 40
        assert list(new) == first_choices(model, [prediction.window(prompt + new[:at], 32) for at in range(40)])


def test_greedy_tokens_are_those_of_a_full_pass_for_each_token():
    model, ids = model_of("tokens", 400), []
    for _ in range(20):
        ids += first_choices(model, [ids])
    expected = model._inner.tokenizer.decode(ids)
    assert len(expected) > len(ids)
    assert model.generate("", len(expected), temperature=0) == expected


@given(st.lists(st.sampled_from([b"a", b" ", "🙂".encode(), b"\x80"]), max_size=99).map(b"".join), st.integers(8, 70))
def test_a_window_is_the_texts_end_with_room_for_a_byte_and_loses_at_most_a_quarter(text, context):
    read = prediction.window(text, context)
    assert text.endswith(read)
    assert min(len(text), context - max(4, context // 4)) <= len(read) < context


def test_a_byte_models_probabilities_are_what_score_charges():
    model, text = model_of("hnet"), b"one two \xff"
    found = [model.next_byte_probabilities(text[:at])[text[at]] for at in range(len(text))]
    np.testing.assert_allclose(-np.log2(found), model.score(text).bits, atol=1e-4)


@pytest.mark.parametrize("arm", ["hnet", "tokens"])
def test_a_seed_gives_the_same_bytes_at_any_batch_size_while_rows_end_at_different_times(arm):
    model, keys = model_of(arm), {"seed": 1, "top_p": 0.95, "stop": [bytes([value]) for value in range(12)]}
    together = model.generate(PROMPTS, 36, **keys)
    assert len(set(map(len, together))) > 2
    assert model.generate(PROMPTS, 36, batch_size=2, **keys) == together
    assert model.generate(PROMPTS[0], 36, **keys) == together[0]


def test_repeats_of_a_prompt_differ_and_so_do_calls_with_no_seed_and_torchs_own_seed_is_left_alone():
    model = model_of("bytes")
    before = torch.get_rng_state()
    assert len({*model.generate(["a", "a"], 12, seed=0), model.generate("a", 12), model.generate("a", 12)}) == 4
    assert torch.equal(torch.get_rng_state(), before)
    assert (model.generate("a", 0), model.generate([]), list(model.stream("a", 0))) == (b"", [], [])


def test_a_stream_finds_the_chunks_that_boundaries_finds_and_leaves_the_callers_gradients_on():
    model, prompt, new = model_of("hnet", 96), b"one two", []
    for step in batch.stream(model._inner, prompt, Settings(max_bytes=50, seed=0), "float32"):
        assert torch.is_grad_enabled()
        new.append(step)
    for stage, starts in enumerate(model.boundaries(prompt + bytes(value for value, _ in new), shift=0)):
        found = [at for at, (_, stages) in enumerate(new, len(prompt)) if stages > stage]
        assert found == [at for at in starts if at >= len(prompt)] != []


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("arm", ["bpe", "hnet"])
def test_a_trained_model_writes_its_corpuss_words_at_either_precision(run, arm, device):
    words = set(prose(0, 5000).encode().replace(b".", b"").split())
    for precision in ("float32", "bfloat16"):
        model = hchunk.load(run / arm, device=device, precision=precision)
        new = b" ".join(
            text.rpartition(b" ")[0] for text in model.generate(["", prose(1, 4)[:-2] + " "], 80, top_k=2, seed=0)
        )
        assert np.mean([word in words for word in new.split()]) > 0.7


@pytest.mark.parametrize(
    "keys",
    [
        {"max_bytes": -1},
        {"temperature": -1},
        {"temperature": np.nan},
        {"top_k": 0},
        {"top_p": 0},
        {"top_p": 1.5},
        {"seed": -1},
        {"stop": ["a", ""]},
        {"batch_size": 0},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(keys):
    with pytest.raises(HchunkError, match=f"generate: {next(iter(keys))}"):
        model_of("bytes").generate("a", **keys)


@pytest.mark.parametrize("arm", ["hnet", "tokens"])
def test_damaged_weights_give_an_error_and_no_text(arm):
    model = model_of(arm)
    model.module.head.weight.data[:] = torch.nan
    for call in (model.generate, model.next_byte_probabilities):
        with pytest.raises(HchunkError, match="not finite"):
            call("a")


@pytest.mark.parametrize("arm", ["bpe", "hnet"])
def test_the_command_prints_what_python_gives(run, arm, cli):
    model, flags = hchunk.load(run / arm), ["--max-bytes", 40, "--seed", 3, "--top-k", 3, "--top-p", 0.9]
    new = model.generate("an e", 40, seed=3, top_k=3, top_p=0.9).decode()
    assert cli("generate", run / arm, "an e", *flags).stdout == new + "\n"
    marked = cli("generate", run / arm, "-", *flags, "--marks", input="an e").stdout
    assert marked.replace("¦", "") == new + "\n"
    assert marked.count("¦") > 3
    stopped = cli("generate", run / arm, "an e", *flags, "--stop", "#", "--stop", new[20:25]).stdout
    assert stopped == new.partition(new[20:25])[0] + "\n"


@pytest.mark.parametrize("folder", ["format-1/bpe", "format-2/hnet"])
def test_a_stored_models_noise_is_escaped_unless_it_is_asked_for_raw(folder, cli):
    arguments = STORED / folder, os.fsdecode(b"caf\xe9"), "--temperature", 99, "--seed", 0, "--max-bytes", 40
    raw = cli("generate", *arguments, "--raw").stdout_bytes
    assert raw == hchunk.load(STORED / folder).generate(b"caf\xe9", 40, temperature=99, seed=0)
    control = "[\x00-\x08\x0b-\x1f\x7f]"
    assert re.search(control.encode(), raw)
    assert not re.search(control, cli("generate", *arguments).stdout_bytes.decode())


@pytest.mark.parametrize(("flags", "message"), [(["--top-p", 2], "top_p"), (["--raw", "--marks"], "--raw")])
def test_a_mistake_gets_one_message_and_no_text(flags, message, cli):
    done = cli("generate", STORED / "format-2/hnet", "a", *flags)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr


@pytest.mark.parametrize("prompt", ["", "one ", "one two"])
def test_the_marks_of_a_stream_are_the_default_boundaries(prompt):
    model = Model(random_model(**arm_keys("C", 1) | {"chunker": {"kind": "stride", "bytes_per_chunk": 1.1}}), "float32")
    model.module.head.weight.data[128:] = 0  # ASCII then has the likeliest bytes, so no character is left unfinished.
    shown = "".join(model.stream(prompt, 40, temperature=0, marks=True))
    new = model.generate(prompt, 40, temperature=0)
    starts = [at - len(prompt) for at in model.boundaries(prompt.encode() + new)[0] if at >= max(1, len(prompt))]
    pieces = (new[a:b].decode("utf-8", "surrogateescape") for a, b in pairwise([0, *starts, None]))
    assert len(starts) > 1
    assert shown == "¦".join(map(printable, pieces))
