import numpy as np
import pytest
import torch

from hchunk import HchunkError
from hchunk.config import TrainingConfig
from hchunk.model.sequences import pack
from hchunk.plugins import Linear
from hchunk.training.objective import Objective
from hchunk.training.optimizer import Muon, build_optimizers, orthogonalise, schedule
from tests.helpers import REFERENCE, arm_keys, random_model
from tests.training.trainers import batches, trainer


@pytest.mark.parametrize("shape", [(2, 16, 48), (1, 48, 16)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    values = u.mT @ orthogonalise(matrices) @ vh.mT
    torch.testing.assert_close(values, torch.eye(16).expand_as(values), rtol=0.35, atol=1e-3)


@pytest.mark.parametrize("bfloat16_from", [8, 9])
def test_muon_agrees_with_torchs(bfloat16_from):
    torch.manual_seed(0)
    ours = [torch.randn(shape) for shape in ((24, 8), (24, 8), (8, 24))]
    theirs = [weight.clone() for weight in ours]
    optimizers = (
        Muon([{"params": ours, "lr": 0.1, "weight_decay": 0.2}], bfloat16_from),
        torch.optim.Muon(theirs, lr=0.1, weight_decay=0.2),
    )
    for _ in range(4):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0.01)


def test_every_weight_has_one_optimiser_and_its_levels_rate():
    network = random_model(**arm_keys("M", 2)).network
    found = [
        (weight, type(optimizer).__name__, group["peak"])
        for optimizer in build_optimizers(network, TrainingConfig(muon_lr=1, adamw_lr=0.01), [3, 2, 0.5], REFERENCE)
        for group in optimizer.param_groups
        for weight in group["params"]
    ]
    rates = {weight: (kind, pytest.approx(rate)) for weight, kind, rate in found}
    assert len(found) == len(rates) == len(list(network.parameters()))
    stage = network.stage
    assert rates[network.embedding.ngrams] == ("AdamW", 0.01 * 3 * 20)
    assert rates[network.head.weight] == ("AdamW", 0.01 * 3)
    assert rates[stage.inner.chunker.key] == ("AdamW", 0.01 * 2 * 0.2)
    assert rates[stage.decoder.blocks[0].layers[0].convolution.taps] == ("AdamW", 0.01 * 3)
    assert rates[stage.decoder.blocks[0].layers[1].up.weight] == ("Muon", 3)
    assert rates[stage.inner.inner.stack.blocks[0].layers[0].out.weight] == ("Muon", 0.5)


def test_only_the_tables_take_their_own_second_moment():
    network = random_model(**arm_keys("C", 1, "entropy")).network
    _, adamw = build_optimizers(network, TrainingConfig(embedding_beta2=0.5, embedding_multiplier=1), None, REFERENCE)
    betas = {weight: group["betas"] for group in adamw.param_groups for weight in group["params"]}
    small = network.stage.chunker
    assert betas[network.head.weight] == betas[small.head.weight] == (0.9, 0.95)
    assert betas[network.embedding.ngrams] == betas[small.embedding.units] == (0.9, 0.5)


def test_the_schedule_warms_up_holds_and_decays():
    settings = TrainingConfig(warmup=0.1, decay=0.5)
    assert [schedule(share, settings) for share in (0.05, 0.1, 0.5, 0.75, 1, 1.1)] == pytest.approx(
        [0.5, 1, 1, 0.5, 0, 0]
    )
    assert schedule(0.001, TrainingConfig(warmup=0, decay=0)) == 1


def test_with_adamw_a_step_is_that_of_torchs_adamw_on_the_clipped_mean_gradient():
    arm, keys = arm_keys("T", 1), {"embedding_multiplier": 1, "router_multiplier": 1, "weight_decay": 0.1}
    ours, plain = trainer(arm, training={"optimizer": "adamw", **keys}), Objective(random_model(**arm).network)
    hidden = {module.weight for module in plain.modules() if isinstance(module, torch.nn.Linear)}
    hidden.remove(plain.network.head.weight)
    rest = [weight for weight in plain.parameters() if weight not in hidden]
    groups = [{"params": list(hidden), "weight_decay": 0.1}, {"params": rest, "weight_decay": 0}]
    windows = next(batches(ours.model))
    ours.step(windows, 1)
    ids = [window.ids for window in windows]
    (plain(pack(ids), torch.from_numpy(np.concatenate(ids)))[0] / sum(map(len, ids))).backward()
    torch.nn.utils.clip_grad_norm_(plain.parameters(), 1)
    torch.optim.AdamW(groups, 0.006, (0.9, 0.95), 1e-10).step()
    torch.testing.assert_close(list(ours.objective.parameters()), list(plain.parameters()), rtol=0, atol=1e-4)


def test_the_outermost_module_that_declares_a_group_decides_whatever_the_names():
    nn = torch.nn
    router = nn.Sequential(Linear(2, 2))
    router.optimizer_group = "router"
    network = nn.ModuleDict({"head": nn.Linear(2, 2), "inner": nn.Embedding(2, 2), "plain": router})
    muon, adamw = build_optimizers(network, TrainingConfig(adamw_lr=1), None, REFERENCE)
    assert muon.param_groups[0]["params"] == [network["head"].weight]
    rates = {weight: group["peak"] for group in adamw.param_groups for weight in group["params"]}
    assert rates == {network["head"].bias: 1, network["inner"].weight: 20, router[0].weight: 0.2}
    router.optimizer_group = "routers"
    with pytest.raises(HchunkError, match=r'Sequential\.optimizer_group: "routers" is not one of hidden'):
        build_optimizers(network, TrainingConfig(), None, REFERENCE)
