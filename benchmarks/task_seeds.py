"""Measures how an accuracy varies over seeds, and how often two seeds of one arm would get a winner.

    python -m benchmarks.task_seeds held-out.jsonl runs/seed0 runs/seed1 ...

examples/tasks_from_text.py makes the three tasks from the text's sentences.
"""

import sys
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from examples.tasks_from_text import write_tasks
from hchunk import harness
from hchunk.config import Reading
from hchunk.data.corpus.documents import read_documents
from hchunk.evaluation.task_verdicts import judge_tasks


def main(text: str, *runs: str) -> None:
    texts = (document.text.decode() for document in read_documents([text], Reading()))
    with TemporaryDirectory() as folder, patch.object(harness, "judge_tasks", wraps=judge_tasks) as judge:
        print(harness.compare(runs, write_tasks(texts, Path(folder)), include_path=folder))
    metrics, _, pools, _ = judge.call_args.args
    for name, pool in pools.items():
        for metric in metrics:
            values = np.array([metric.items.values[model] for model in pool.members])
            total = values.mean(1).var(ddof=1)
            # Single items also flip from seed to seed. The interval over items covers that part already.
            flips = (values - values.mean(1, keepdims=True)).var(0, ddof=1).mean() / (metric.count - 1)
            print(f"{name}, {metric.task}: deviation {total**0.5:.4f}, beyond flips {max(0, total - flips) ** 0.5:.4f}")
        winners = []
        for pair in combinations(pool.members, 2):
            arms, alone = {one: [one] for one in pair}, {one: replace(pool, models={0: one}) for one in pair}
            winners += [judge_tasks(tasks, arms, alone, []).winner for tasks in (metrics, *([one] for one in metrics))]
        print(f"{name}, {pool.steps} steps: {sum(map(bool, winners))} winners in {len(winners)} comparisons")


if __name__ == "__main__":
    main(*sys.argv[1:])
