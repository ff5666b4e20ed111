"""Made-up runs and scores, for the tests of pools, intervals and scaling reports."""

import json
import shutil

import numpy as np
import torch
import yaml
from safetensors.torch import load_file, save_file

from hchunk.evaluation.intervals import Estimates
from hchunk.evaluation.pools import Pool
from hchunk.model.storage.folder import ModelFolder


def forged(run, out, seed, *, shake=0.02, flops=None, **top):
    """Copy a run and add noise to its weights, so that it passes for a run of another seed or setting.

    `shake` is the noise's size, for all arms or by arm. `top` replaces keys of the run's config.
    """
    shutil.copytree(run, out)
    config = yaml.safe_load((out / "config.yaml").read_text()) | top | {"seed": seed}
    config["flops"] = flops or config["flops"]
    (out / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    random = torch.Generator().manual_seed(seed)
    for arm in config["arms"]:
        own = json.loads((out / arm / "config.json").read_text())
        origin, factor = own["origin"], config["flops"] / own["origin"]["budget"]
        origin |= {"seed": seed, "budget": config["flops"], "data": config["data"]}
        origin |= {"flops": round(origin["flops"] * factor), "seconds": origin["seconds"] * factor}
        weights, size = load_file(out / arm / "model.safetensors"), shake[arm] if isinstance(shake, dict) else shake
        weights["head.weight"] = weights["head.weight"] + size * torch.randn(
            weights["head.weight"].shape, generator=random
        )
        save_file({name: weight.clone() for name, weight in weights.items()}, out / arm / "model.safetensors")
        (out / arm / "config.json").write_text(json.dumps(own | {"checksums": ModelFolder(out / arm).checksums(own)}))
    return out


def margin(bits, sizes, cluster):
    """Half the interval of a verdict in which the windows differ by `bits`."""
    found = Estimates({"a": bits + sizes, "b": sizes}, sizes, cluster, {}).difference("a", "b")
    return found["high"] and found["high"] - found["difference"]


def estimates(figures, size=100):
    """`figures` has, for each arm and seed, the bits per byte of each document."""
    pools = {arm: Pool(arm, {}, {seed: f"{seed}/{arm}" for seed in by_seed}) for arm, by_seed in figures.items()}
    bits = {f"{seed}/{arm}": size * scores for arm in figures for seed, scores in figures[arm].items()}
    count = len(next(iter(bits.values())))
    return Estimates(bits, np.full(count, size), np.arange(count), pools)
