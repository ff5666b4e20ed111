import re
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from hchunk import HchunkError
from hchunk.nn import Chunker, Chunks, entropy_rise
from tests.helpers import ROOT

PAGE = ROOT / "docs/layers.md"
# Full, padded on the right, empty, padded on the left, and one position.
MASK = torch.tensor([[1] * 9, [1] * 5 + [0] * 4, [0] * 9, [0] * 2 + [1] * 7, [1] + [0] * 8])
REAL = MASK.bool()


@pytest.fixture
def h():
    torch.manual_seed(0)
    return torch.randn(5, 9, 6).masked_fill(~REAL[..., None], torch.nan).requires_grad_()


def plain(chunker, rows, mode):
    """One sequence, by the paper's equations. -> p, and what comes back from an inner layer tanh"""
    query, key = chunker.router.query, chunker.router.key
    p = [torch.tensor(1.0), *((1 - F.cosine_similarity(query @ a, key @ b, 0)) / 2 for a, b in pairwise(rows))]
    out, smooth, after = [], 0, 0
    for at, own in enumerate(p):
        if own > 0.5:
            part, weight = rows[after : at + 1], own.clamp(1e-4, 1 - 1e-4)
            z = {"select": part[-1], "mean": part.mean(0), "max": part.amax(0)}[mode].tanh()
            smooth, after = weight * z + (1 - weight) * smooth, at + 1
        confidence = torch.maximum(own, 1 - own)
        out.append(smooth * (1 + confidence - confidence.detach()))
    return torch.stack(p), torch.stack(out)


def test_the_page_s_examples_run_and_its_model_learns_words_at_its_rate():
    names = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        exec(example, names)
    model, ids = names["model"], names["text"][: 16 * 64].view(16, 64)
    logits, chunks = model(ids)
    assert F.cross_entropy(logits[:, :-1].mT, ids[:, 1:]) < 0.6  # A word is ln(9) nats, so 0.47 a byte is the floor.
    assert 1 / chunks.starts.float().mean() == pytest.approx(4, rel=0.15)
    assert chunks.starts[ids == 32].float().mean() > 0.9
    changed = torch.cat([ids[:, :40], ids[:, 40:].flip(0)], dim=1)
    torch.testing.assert_close(model(changed)[0][:, :40], logits[:, :40])


@pytest.mark.parametrize(("mode", "kernels"), [("select", "reference"), ("max", "reference"), ("mean", "triton")])
@pytest.mark.parametrize("packed", [False, True])
def test_values_and_gradients_are_those_of_a_plain_loop(h, mode, kernels, packed, monkeypatch):
    monkeypatch.setenv("HCHUNK_KERNELS", kernels if not torch.cuda.is_available() else "reference")
    chunker = Chunker(6, 2)
    if packed:
        chunks = chunker(h[REAL], offsets=F.pad(MASK.sum(1).cumsum(0), (1, 0)))
        p, x = chunks.p, chunks.spread(chunks.pool(h[REAL], mode).tanh())
    else:
        chunks = chunker(h, MASK)
        x = chunks.spread(chunks.pool(h, mode).tanh())
        assert not x[~REAL].any()
        assert chunks.mask.sum(1).tolist() == chunks.starts.sum(1).tolist()
        p, x = chunks.p[REAL], x[REAL]
    each = [plain(chunker, rows[real], mode) for rows, real in zip(h, REAL, strict=True) if real.any()]
    expected = [torch.cat(parts) for parts in zip(*each, strict=True)]
    torch.testing.assert_close([p, x], expected)
    counts = [int((own > 0.5).sum()) for own, _ in each]
    assert chunks.offsets.diff().tolist() == [*counts[:2], 0, *counts[2:]]
    gradients = (torch.autograd.grad(out.sin().sum(), [h, *chunker.parameters()]) for out in (x, expected[1]))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_the_ratio_loss_is_the_paper_s_with_the_share_of_the_call_before(h):
    chunker = Chunker(6, 3, ratio_weight=0.03, guidance=0)
    chunks = chunker(h, MASK)
    f, g = chunks.starts.sum() / MASK.sum(), chunks.p.sum() / MASK.sum()
    assert chunker.eval().loss(chunks).item() == chunker.train().loss(chunks).item() == pytest.approx(0.03)
    torch.testing.assert_close(chunker.loss(chunks), 0.03 * 3 / 2 * (2 * f * g + (1 - f) * (1 - g)))


def test_the_guide_is_the_rise_in_entropy_even_where_a_logit_is_ruled_out():
    logits = torch.tensor([[0, -torch.inf, -torch.inf], [1, 1, -torch.inf], [2, 2, 2]])
    torch.testing.assert_close(entropy_rise(logits[None]), torch.tensor([[1, 2, 1.5]]).log())


def test_a_state_dict_of_the_first_release_loads():
    """Users' checkpoints hold these names, whatever becomes of the router inside."""
    saved = {"query": torch.eye(2), "key": -torch.eye(2), "share": torch.tensor(0.5), "threshold": torch.tensor(0.0)}
    chunker = Chunker(2, 2)
    chunker.load_state_dict({f"router.{name}": tensor for name, tensor in saved.items()})
    assert chunker(torch.tensor([[[1.0, 0], [1, 0], [-1, 0]]])).starts.tolist() == [[True, True, False]]


def test_no_chunk_outgrows_the_cap():
    assert Chunker(4, 8, max_length=3)(torch.ones(1, 8, 4)).starts.nonzero()[:, 1].tolist() == [0, 3, 6]


def test_it_trains_under_autocast_and_an_activation_checkpoint(h):
    chunker, linear, found = Chunker(6, 2), torch.nn.Linear(6, 6), []

    def layer(x):
        found.append(chunks := chunker(x, MASK))
        return chunks.spread(chunks.pool(x))

    with torch.autocast("cpu", torch.bfloat16):
        x = checkpoint(layer, linear(h.nan_to_num()), use_reentrant=False)
        loss = x.sum() + chunker.loss(found[0], entropy_rise(x))
    loss.backward()
    assert (x.dtype, found[0].p.dtype) == (torch.bfloat16, torch.float32)
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in (linear.weight, *chunker.parameters()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda h: Chunker(6, 1), "rate: 1"),
        (lambda h: Chunker(6, 2, max_length=0), "max_length"),
        (lambda h: Chunker(8, 2)(h), "width 6"),
        (lambda h: Chunker(6, 2)(h[0]), "with offsets"),
        (lambda h: Chunker(6, 2)(h, MASK.T), r"mask: must have shape \[5, 9\]"),
        (lambda h: Chunker(6, 2)(h, MASK.float().log()), "0 for padding"),
        (lambda h: Chunker(6, 2)(h, MASK * 0), "no positions"),
        (lambda h: Chunker(6, 2)(h[0], offsets=torch.tensor([0, 4])), "offsets: must rise"),
        (lambda h: Chunker(6, 2).loss(Chunks(REAL)), "guide: give one"),
        (lambda h: Chunker(6, 2).loss(Chunks(REAL), h), "one number a position"),
        (lambda h: Chunks(MASK * 2), "between 0 and 1"),
        (lambda h: Chunks(REAL).pool(h, "sum"), "not one of"),
        (lambda h: Chunks(REAL).spread(h[:, :3]), r"z: .* must begin with \[5, 9\]"),
    ],
)
def test_a_mistake_is_named(h, call, message):
    with pytest.raises(HchunkError, match=message):
        call(h)
