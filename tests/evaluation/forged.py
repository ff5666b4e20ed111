"""Runs of other seeds and settings, without training: a copy of a run, with its weights shaken."""

import json
import shutil

import torch
import yaml
from safetensors.torch import load_file, save_file

from hchunk.model.storage.folder import ModelFolder


def forged(run, out, seed, *, shake=0.02, flops=None, **top):
    """`shake` is the noise's size, for all arms or by arm. `top` replaces keys of the run's config."""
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
