"""A router of one's own, trained against the paper's at equal FLOPs.

    python examples/own_router.py runs/gate [KEY=VALUE ...]

The same file serves the commands as a plug-in:

    hchunk boundaries runs/gate/gate notes.txt --format text --plugin examples/own_router.py
"""

import sys

import torch

import hchunk
from hchunk.plugins import Linear, Router


@hchunk.register("gate")
class Gate(Router):
    """Scores a chunk start from a position's hidden state and that of the position before."""

    def __init__(self, spec, *, temperature: float = 1.0):
        super().__init__(spec)
        self.score = Linear(2 * spec.width, 1)
        self.temperature = temperature

    def forward(self, h, sequences):
        """[positions, width] -> [positions], the probability that a chunk starts"""
        both = torch.cat([h, sequences.earlier(h)], dim=1)
        return torch.sigmoid(self.score(both)[:, 0].float() / self.temperature)

    def flops(self, lengths):
        return self.score.flops(lengths)


# The preset's H-Net, with the new router in place of the paper's.
ARM = "{layout: [C1, [C1T1], C1], width: [24, 48], mlp_ratio: 2, ngram_rows: match}"

if __name__ == "__main__":
    out, *overrides = sys.argv[1:] or ["runs/gate"]
    arms = ["arms.unigram=null", f"arms.gate={ARM}", "arms.gate.chunker.kind=gate"]
    results = hchunk.train("quickstart", [*arms, *overrides], out=out)
    for name, arm in results.arms.items():
        print(f"{name}: {arm.bits_per_byte:.4f} bits per byte, {arm.bytes_per_unit:.2f} bytes per unit")
