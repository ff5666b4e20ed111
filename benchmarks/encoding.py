"""Times hchunk's encoding against stock `tokenizers` with the same file, and BPE-dropout beside them.

    RAYON_NUM_THREADS=1 python benchmarks/encoding.py TEXT TOKENIZER ...

Both encode the text's windows of 4,096 bytes in batches of 16. The stock side is its fastest call, on text that is
decoded already. A batch's time is the least process time of five turns, taken alternately. Dropout starts from
canonical ids, as it does in training.
"""

import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import tokenizers

from hchunk.config import Reading
from hchunk.data.corpus.documents import read_documents
from hchunk.data.corpus.windows import pieces
from hchunk.tokenizers import Subwords
from hchunk.tokenizers.dropout import Sampler, mark_words
from hchunk.tokenizers.sources import load_tokenizer, locate


def seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def both(ours: Subwords, stock: tokenizers.Tokenizer, batch: list[bytes]) -> list[float]:
    decoded = [window.decode(errors="replace") for window in batch]
    works: list[Callable[[], object]] = [
        lambda: ours.encode(batch),
        lambda: [encoding.ids for encoding in stock.encode_batch_fast(decoded, add_special_tokens=False)],
    ]
    return np.min([[seconds(work) for work in works] for _ in range(5)], axis=0).tolist()


def measure(name: str, batches: list[list[bytes]]) -> None:
    ours, stock = load_tokenizer(locate(name)), tokenizers.Tokenizer.from_file(str(locate(name)))
    mine, theirs = np.sum([both(ours, stock, batch) for batch in batches], axis=0)
    megabytes = sum(len(window) for batch in batches for window in batch) / 1e6
    line = f"{name}: {megabytes / mine:.2f} MB/s, {mine / theirs:.2f} times stock's time"
    if len(ours.merges):
        sampler, marked = Sampler(ours, 0.1), [mark_words(ours, batch) for batch in batches]
        jobs = [(np.concatenate(ids), np.cumsum(list(map(len, ids)))) for ids in marked]
        spent = sum(min(seconds(partial(sampler.sample, *job, 0, 0)) for _ in range(5)) for job in jobs)
        line += f"; dropout of those ids {megabytes / spent:.2f} MB/s"
    print(line, flush=True)


if __name__ == "__main__":
    windows = [piece for document in read_documents(sys.argv[1:2], Reading()) for piece in pieces(document.text, 4096)]
    for name in sys.argv[2:]:
        measure(name, [windows[at : at + 16] for at in range(0, len(windows), 16)])
