"""Convert, check and time a random checkpoint of a published H-Net shape, on a CPU. It needs Linux, and 16 GB.

python -m benchmarks.official TEXT_FILE [hnet_1stage_L]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from timeit import repeat

import numpy as np
import torch

import hchunk
from hchunk.integrations.official_config import CONTEXT, PUBLISHED
from hchunk.model.sequences import pack
from tests.integrations.official import Loop, config_of, write_checkpoint

RATES = {1: 4.8, 2: 7.0}  # The bytes a chunk that the paper's models reached, by their stages.
CONVERT = "import sys, hchunk; hchunk.convert(sys.argv[1], out=sys.argv[2]); print(open('/proc/self/status').read())"


def set_rate(model: hchunk.Model, text: bytes) -> None:
    """Random routers start a chunk at every other position. Keys nearer to the queries make that rarer."""
    stages, ids = list(model.module.stages()), pack([np.array(list(text))])
    for number, stage in enumerate(stages):
        key, query, low, high = stage.chunker.key.clone(), stage.chunker.query, 0.0, 2.0
        for _ in range(9):
            stage.chunker.key.copy_(key + (middle := (low + high) / 2) * query)
            chunks = model.module.route(ids)[number]
            too_many = len(chunks.p) / len(chunks.starts) < RATES[len(stages)] ** (1 / len(stages))
            low, high = (middle, high) if too_many else (low, middle)


@torch.no_grad()
def main(file: str, name: str = "hnet_1stage_L") -> None:
    text, sizes = Path(file).read_bytes()[:CONTEXT], PUBLISHED[name]
    heads, rotary, window = sizes.attn_cfg.model_dump().values()
    keys = {"mlp": sizes.d_intermediate, "heads": heads, "rotary": rotary, "window": window, "d_state": 128}
    config = config_of(sizes.arch_layout.nested(), sizes.d_model, **keys)
    with tempfile.TemporaryDirectory() as folder:
        loop = Loop(config, write_checkpoint(Path(folder), config))
        exact, selected = loop.bits(text[:200]), loop.selected
        rounded = Loop(config, loop.weights, torch.float32).bits(text[:200])
        del loop
        checkpoint, out, started = Path(folder, "model.pt"), Path(folder, "model"), time.perf_counter()
        status = subprocess.check_output([sys.executable, "-c", CONVERT, checkpoint, out], text=True)
        peak = int(status.partition("VmHWM:")[2].split()[0]) / 1024
        seconds = time.perf_counter() - started
        print(
            f"{checkpoint.stat().st_size / 2**20:.0f} MiB converted in {seconds:.0f} s, with a peak of {peak:.0f} MiB"
        )

        print(model := hchunk.load(out, device="cpu"))
        stages = model.module.route(pack([np.array(list(text[:200]))], read_last=True))
        error, same = abs(model.score(text[:200]).bits - exact).max(), [c.starts.tolist() for c in stages] == selected
        print(
            f"Off the loop in float64 by {error:.6f} bits, and the loop in float32 by {abs(rounded - exact).max():.6f}"
        )
        print("The boundaries are the same" if same else "The boundaries DIFFER")

        set_rate(model, text[:2048])
        print(f"{len(text) / len(model.boundaries(text)[-1]):.1f} bytes a chunk, {torch.get_num_threads()} threads")
        for task, size, call in [
            ("score", len(text), lambda: model.score(text)),
            ("boundaries", len(text), lambda: model.boundaries(text)),
            ("generate", 200, lambda: model.generate(text[:20], 200, seed=0)),
        ]:
            print(f"{task}: {size / median(repeat(call, number=1, repeat=3)):,.0f} bytes a second")


if __name__ == "__main__":
    main(*sys.argv[1:])
