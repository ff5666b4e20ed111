"""How far seeds differ, and how often two models that differ only in their seed get a winner.

Run `python benchmarks/seeds.py FOLDER...`. Each folder holds the runs of one corpus and one budget, as
`hchunk sweep auto data.train=corpus/ flops=1e11 seed=0,1,2,3,4,5 --out FOLDER` leaves them.
"""

import sys
from pathlib import Path

import hchunk
from hchunk.evaluation.intervals import seed_spread
from hchunk.runs.folder import RunFolder

if __name__ == "__main__":
    winners = pairs = 0
    for folder in map(Path, sys.argv[1:]):
        results = hchunk.evaluate(folder, split="validation")
        for name, pool in results.pools.items():
            config = RunFolder.all_in(folder)[0].model(name).config()
            allowed = seed_spread(config.origin.steps, reads_tokens=pool.reads_tokens)
            own = [pair for pair in results.comparisons if {pair.a, pair.b} <= set(pool.models)]
            # Count leaders and not winners, or a withheld verdict would hide an interval that is too narrow.
            named = sum(pair.leader is not None for pair in own)
            winners, pairs = winners + named, pairs + len(own)
            spread = f"spread {pool.seed_deviation / pool.bits_per_byte:.2%}, allowed {allowed:.2%}"
            print(
                f"{folder.name}, {name}: {config.origin.steps} steps, {spread}, {named} of {len(own)} pairs", flush=True
            )
    print(f"{winners} of {pairs} pairs get a winner.")
