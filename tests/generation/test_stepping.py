"""The C++ decoding step against the reference's full forward pass."""

import numpy as np
import pytest
import torch

from hchunk import Model
from hchunk.kernels.cpu import library
from hchunk.model import stepping
from hchunk.model.decoding import DecodingState
from hchunk.model.network import Network
from hchunk.model.sequences import pack
from hchunk.model.stepping import FusedStepper, fastest_stepper
from hchunk.tokenizers import Characters
from tests.generation.cases import both_ways
from tests.helpers import CONTROLLED, HANZI, OUTPUTS, arm_keys, prose, random_model
from tests.kernels.cases import needs_cpp

pytestmark = needs_cpp

MIXED = {
    "layout": ["C1t1", ["W1", ["T1C1"], "w1"], "T1"],
    "width": [16, 24, 32],
    "chunker": {"bytes_per_chunk": 4, "pooling": "mean"},
    "recipe": "lookup",
}
ARMS = {
    "output table and groups": arm_keys("C", 1, **OUTPUTS),
    "tokens in groups": arm_keys("T", 0, tokenizer={}, **OUTPUTS),
    "output table alone": arm_keys("C", 0, output_rows=40, output_orders=[1]),
    **{f"{block}-{stages}": arm_keys(block, stages) for block, stages in (("T", 0), ("W", 1), ("C", 3))},
    **{f"{kind}-{how}": arm_keys("C", 2, kind, how) for kind, how in (("learned", "max"), ("space", "mean"))},
    "a fractional stride": arm_keys("C", 2) | {"chunker": {"kind": "stride", "bytes_per_chunk": 5.3}},
    "capped words": arm_keys("C", 1) | {"chunker": {"kind": "space", "max_length": 3, "pooling": "max"}},
    "controlled": CONTROLLED,
    "mixed": MIXED,
    "paper": arm_keys("T", 2, recipe="paper"),
    "plain": arm_keys("C", 1, recipe="plain"),
    "default": arm_keys("C", 1, recipe="lean-lookup"),
    "sizes by level": arm_keys("w", 1, attention_window=[3, 9], rotary_share=[0, 0.5], heads=[2, 3]),
    "tokens": arm_keys("T", 0, tokenizer={}, recipe="lean-lookup", heads=[2]),
    "odd slices, and one order to copy": arm_keys("C", 0, ngrams=[2, 5], ngram_slices=3, copy_orders=[1]),
    "a window wider than the state's first slots": arm_keys("W", 0, attention_window=70),
}
TEXT = np.frombuffer(prose(0).encode(), np.uint8).astype(np.int64)


def fused(network):
    stepper = fastest_stepper(network)
    assert isinstance(stepper, FusedStepper)
    return stepper


def without_reference(patch):
    patch.delattr(Network, "prefill")
    patch.delattr(Network, "advance")


def assert_predicts(logits, network, rows):
    expected = torch.stack([network(pack([row], read_last=True)).logits[-1] for row in rows])
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("arm", ARMS)
def test_the_logits_and_chunks_of_the_kernels_steps_equal_the_full_forward_pass(arm, monkeypatch):
    without_reference(monkeypatch)
    model = random_model(**ARMS[arm])
    stepped, whole = both_ways(model, stepper_of=fused)
    torch.testing.assert_close(stepped, whole, rtol=1e-4, atol=2e-4)
    assert stepped[1].unique().tolist() == list(range(model.arm.layout.stages + 1))


@torch.no_grad()
def test_the_kernels_space_rule_starts_a_chunk_at_a_character_as_at_its_first_byte():
    model = random_model(alphabet=Characters(HANZI), **arm_keys("C", 1, "space"))
    stepper, state = fused(model.network), DecodingState.empty(1, model.device)
    (ids,) = model.tokenizer.encode([f"a{HANZI[:2]}  b {HANZI[150]}c".encode()])
    stepper.prefill(pack([ids[:1]], read_last=True), state)
    starts = [int(stepper.advance(torch.tensor([unit]), state)[1]) for unit in ids[1:].tolist()]
    assert starts == [1, 1, 1, 0, 0, 1, 0, 0]


def test_threads_change_no_bit():
    model, found = random_model(**arm_keys("T", 0, width=[192])), []
    try:
        with torch.no_grad():
            state, step = DecodingState.empty(1, model.device), fused(model.network).advance
            model.network.prefill(pack([TEXT[:70]], read_last=True), state)
            for threads in (1, 3):
                torch.set_num_threads(threads)
                found.append(step(torch.arange(7), state.copy([0] * 7))[0])
    finally:
        torch.set_num_threads(1)
    assert torch.equal(*found)


@pytest.mark.parametrize("arm", ["mixed", "controlled", "capped words", "a window wider than the state's first slots"])
@pytest.mark.parametrize("first", [0, 1])
@torch.no_grad()
def test_the_kernel_and_the_reference_can_take_turns_also_past_the_context(arm, first):
    network, state = random_model(72, **ARMS[arm]).network, DecodingState.empty(1, torch.device("cpu"))
    both = fused(network), network
    both[first].prefill(pack([TEXT[:58]], read_last=True), state)
    found = [both[at % 3 == 0].advance(unit[None], state)[0] for at, unit in enumerate(torch.tensor(TEXT[58:76]))]
    expected = network(pack([TEXT[:76]], read_last=True)).logits[59:]
    torch.testing.assert_close(torch.cat(found), expected, rtol=1e-4, atol=2e-4)


@torch.no_grad()
def test_rows_can_be_stepped_started_anew_and_copied_without_touching_the_others():
    network, state = random_model(**MIXED).network, DecodingState.empty(2, torch.device("cpu"))
    stepper, second = fused(network), state.part(torch.tensor([1]))
    stepper.prefill(pack([TEXT[:80], TEXT[5:34]], read_last=True), state)
    stepper.advance(torch.tensor(TEXT[34:35]), second)
    stepper.prefill(pack([TEXT[40:41]], read_last=True), state.part(torch.tensor([0])))
    copied = state.copy([1, 0, 1])
    assert_predicts(stepper.advance(torch.tensor([1]), second)[0], network, [np.append(TEXT[5:35], 1)])
    rows = [np.append(TEXT[5:35], 97), np.append(TEXT[40:41], 98), np.append(TEXT[5:35], 99)]
    assert_predicts(stepper.advance(torch.tensor([97, 98, 99]), copied)[0], network, rows)


@pytest.mark.parametrize("arm", ["default", "tokens"])
def test_a_seed_gives_the_references_text_and_no_step_leaves_the_kernel(arm, monkeypatch):
    model, prompts = Model(random_model(32, **ARMS[arm]), "float32"), ["", "one tw"]
    with monkeypatch.context() as patch:
        patch.setenv("HCHUNK_KERNELS", "reference")
        expected = model.generate(prompts, 36, seed=0)
    without_reference(monkeypatch)
    assert model.generate(prompts, 36, seed=0) == expected


@torch.no_grad()
def test_many_rows_and_long_prompts_take_the_reference(monkeypatch):
    network, state = random_model(**ARMS["default"]).network, DecodingState.empty(1, torch.device("cpu"))
    stepper, calls = fused(network), []
    monkeypatch.setattr(stepping, "MOST_WORK", 5 * 24**2)
    for name in ("prefill", "advance"):
        monkeypatch.setattr(Network, name, lambda _, ids, __, name=name: calls.append((name, len(ids))))
    for size in (5, 6):
        stepper.prefill(pack([TEXT[:size]]), state)
        stepper.advance(torch.arange(size), state.copy([0] * size))
    assert calls == [("prefill", 6), ("advance", 6)]


@pytest.mark.parametrize("error", [0.1, np.nan])
@torch.no_grad()
def test_a_kernel_that_errs_is_reported_once_and_not_used(error, monkeypatch, caplog):
    network, call = random_model(**ARMS["default"]).network, library.call

    def wrong(name, *arguments):
        call(name, *arguments)
        if name == "step":
            arguments[4][-1, 7] += error

    monkeypatch.setattr(library, "call", wrong)
    assert fastest_stepper(network) == fastest_stepper(network) == network
    assert caplog.text.count("kernel for generation errs") == 1
