"""The rules of a fair comparison that can be checked with no scores, so that a plan checks them as a verdict does.

Each function yields the causes for which there is no verdict. A cause is whole sentences, and names what mends it.

Counts the scored documents that are copies, and finds the repeats that the intervals do not allow for.

The strongest stock tokenizer for a corpus, which an H-Net has to meet before it is called ahead or level.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from hchunk.config import ArmConfig, DataConfig, TokenizerConfig
from hchunk.config.data import SCORED
from hchunk.config.tokenizer import KEYS
from hchunk.data.corpus.corpus import is_small
from hchunk.data.corpus.holdout import FEW_DOCUMENTS
from hchunk.data.corpus.overlap import PASSAGE, folded, hashes_everywhere
from hchunk.data.corpus.table import Ints
from hchunk.data.corpus.windows import Windows
from hchunk.evaluation.intervals import clusters
from hchunk.evaluation.results import Verdict
from hchunk.model.storage.private_paths import HIDDEN
from hchunk.support.text import invalid_bytes

# From this share of the bytes on, copies get a warning in place of a note.
MANY_COPIES = 0.01
# A text that holds everything twice has half the variance that it should. Boilerplate stays well under this.
MANY_REPEATS = 0.4
# More text than this is sampled, in evenly spaced stretches, which bounds the memory.
MAX_CHECKED, STRETCHES = 2**23, 128
SAMPLED_BITS = 3  # Repeats are counted on one passage in 2**3.
_ALL = slice(None)


def count_copies(windows: Windows, which: Ints | slice = _ALL) -> int:
    """How many of the documents of the windows `which` repeat an earlier one of them."""
    return len(np.unique(windows.owners[which][windows.in_copies(which)]))


def about_copies(windows: Windows) -> tuple[list[str], list[str]]:
    """The notes, and the warnings."""
    if not (copies := count_copies(windows)):
        return [], []
    total, share = len(np.unique(windows.owners)), windows.sizes[windows.in_copies(_ALL)].sum() / windows.total_bytes
    sentence = (
        f"{copies:,} of the {total:,} scored documents {'is a copy' if copies == 1 else 'are copies'} of another, "
        f"which leaves {total - copies:,} distinct. Copies count in the scores, but are resampled together for the "
        "intervals."
    )
    if share < MANY_COPIES:
        return [sentence], []
    return [], [f"{sentence} They are {share:.0%} of the bytes: remove them to weigh each text once."]


def about_repeats(windows: Windows) -> Iterator[str]:
    """Only whole copies are resampled together, and not near copies, nor the repeats inside one long document."""
    if (share := repeated_share(windows, clusters(windows))) >= MANY_REPEATS:
        yield (
            f"About {share:.0%} of the scored text repeats earlier passages, so the intervals may be too narrow. "
            "Remove near copies, or give them one data.group."
        )


def repeated_share(windows: Windows, parts: Ints) -> float:
    """About what share of a text repeats a passage from an earlier part of it. `parts` has each window's part."""
    places = (windows.sizes.cumsum() - windows.sizes) % -(-windows.total_bytes // STRETCHES)
    which = np.flatnonzero(places < MAX_CHECKED // STRETCHES)
    texts = list(map(folded, windows.take(which)))
    hashes = hashes_everywhere(b"".join(texts), PASSAGE)
    # Choosing by the hash takes all of a passage's occurrences or none.
    chosen = np.flatnonzero(hashes >> np.uint64(64 - SAMPLED_BITS) == 0)
    part = parts[which][np.cumsum(list(map(len, texts))).searchsorted(chosen, "right")]
    _, firsts, passages = np.unique(hashes[chosen], return_index=True, return_inverse=True)
    return float(np.mean(part != part[firsts][passages])) if len(chosen) else 0.0


MANY_EPOCHS = 4
FEW_STEPS = 50
FLOPS_TOLERANCE = 0.01
PARAMETER_TOLERANCE = 0.1
MOST_INVALID = 0.01


class Trials(NamedTuple):
    """The settings that a model was chosen from."""

    settings: int = 1
    most_parameters: float = 0  # infinite if a smaller and a larger model both did worse
    tokenizers: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Entrant:
    """How an arm was trained, or will be."""

    arm: ArmConfig
    parameters: int
    budget: float
    flops: float
    steps: int
    epochs: float
    context: int
    train_hash: str
    data: DataConfig
    trials: Trials = Trials()  # noqa: RUF009 (It is immutable.)


def unfair(entrants: Mapping[str, Entrant]) -> Iterator[str]:
    if entrants:
        for rule in (_enough_training, _same_text, _same_compute, _same_parameters, _same_aids):
            yield from rule(entrants)


def mixes_units(arms: Iterable[ArmConfig]) -> bool:
    """Whether some arms read tokens and others bytes."""
    return len({not arm.tokenizer for arm in arms}) > 1


def about_encoding(samples: Mapping[str, list[bytes]]) -> Iterator[str]:
    """`samples` are by split. A tokenizer cannot merge bytes that are not UTF-8, and a byte model loses nothing."""
    for split, sample in samples.items():
        invalid = sum(map(invalid_bytes, sample))
        if invalid > MOST_INVALID * (size := sum(map(len, sample))):
            key = "--encoding" if split == SCORED else "data.encoding"
            yield f"{invalid / size:.0%} of the {split} bytes are not UTF-8, which handicaps a tokenizer. Set {key}."
            return


def about_interval(split: str, windows: Windows) -> Iterator[str]:
    """Why the text gives no interval to rely on."""
    yield from about_repeats(windows)
    if (count := clusters(windows).max() + 1) < FEW_DOCUMENTS:
        yield (
            f"The {split} text is too short for a reliable interval: it has {count} of {FEW_DOCUMENTS} windows, "
            f"not counting copies. Give more as {'--data' if split == SCORED else f'data.{split}'}."
        )


def _enough_training(entrants: Mapping[str, Entrant]) -> Iterator[str]:
    name = max(entrants, key=lambda name: entrants[name].epochs)
    if (epochs := entrants[name].epochs) > MANY_EPOCHS:
        yield f"{name} trains for {epochs:,.1f} epochs, so overfitting may decide. Lower flops, or add text."
    name = min(entrants, key=lambda name: entrants[name].steps)
    if (steps := entrants[name].steps) < FEW_STEPS:
        yield f"{name} takes only {steps} steps, and needs {FEW_STEPS}. Raise flops, or lower training.batch_size."


def _same_text(entrants: Mapping[str, Entrant]) -> Iterator[str]:
    if len({entrant.train_hash for entrant in entrants.values()}) > 1:
        yield "These models were not trained on the same text. Give them the same data.train."
    elif len({tuple(round(share, 9) for share in entrant.data.shares or ()) for entrant in entrants.values()}) > 1:
        yield "These models mixed their training sources by different weights. Give them the same."
    if len({entrant.context for entrant in entrants.values()}) > 1:
        yield "These models trained on windows of different sizes. Give them the same context."


def _same_compute(entrants: Mapping[str, Entrant]) -> Iterator[str]:
    if len(budgets := sorted({entrant.budget for entrant in entrants.values()})) > 1:
        yield (
            f"These models did not have equal FLOPs, but from {budgets[0]:.3g} to {budgets[-1]:.3g}. "
            "Give them the same flops, or compare each budget with --report DIR."
        )
    name = max(entrants, key=lambda name: abs(entrants[name].flops / entrants[name].budget - 1))
    if abs((spent := entrants[name].flops / entrants[name].budget) - 1) > FLOPS_TOLERANCE:
        yield f"{name} spent {spent:.1%} of its FLOP budget, because its steps are large beside it. Raise flops."
    starts = {name: start.flops if (start := entrant.arm.start_from) else 0 for name, entrant in entrants.items()}
    models = {start and start.model for start in (entrant.arm.start_from for entrant in entrants.values())}
    known = [flops for flops in starts.values() if flops is not None]
    # Outside its run, a model does not say which one it started from.
    may_differ = len(models) > 1 or (HIDDEN in models and len(entrants) > 1)
    if may_differ and (len(known) < len(starts) or max(known) > (1 + 2 * FLOPS_TOLERANCE) * min(known)):
        name = max(starts, key=lambda name: float("inf") if starts[name] is None else starts[name] or 0)
        yield f"{name} has a head start, so the compute is not equal. Give all arms a like start_from, or none."


def are_matched(*parameters: float) -> bool:
    return max(parameters) <= (1 + PARAMETER_TOLERANCE) * min(parameters)


def _same_parameters(entrants: Mapping[str, Entrant]) -> Iterator[str]:
    """A table costs no FLOPs, so equal FLOPs alone favour the larger one. An arm that was tried larger is not short."""
    offered = {name: max(entrant.parameters, entrant.trials.most_parameters) for name, entrant in entrants.items()}
    large, small = max(entrants, key=lambda name: entrants[name].parameters), min(offered, key=offered.__getitem__)
    most, fewest = entrants[large].parameters, entrants[small].parameters
    if most > offered[small] and not are_matched(most, offered[small]):
        yield (
            f"{large} has {most / fewest:.2f} times {small}'s parameters, so the arms are not matched. "
            "Set ngram_rows=match, or change the widths."
        )


def _same_aids(entrants: Mapping[str, Entrant]) -> Iterator[str]:
    """Each of these gains an arm more than its units do. Between arms of one kind, it may be what is compared."""
    aids = {
        "copying": ("copy_orders", [name for name, entrant in entrants.items() if entrant.arm.copy_orders]),
        "selected n-grams": ("ngram_table", [name for name, entrant in entrants.items() if entrant.arm.selects_ngrams]),
    }
    for aid, (key, having) in aids.items() if mixes_units(entrant.arm for entrant in entrants.values()) else ():
        # Beside arms of both kinds that have it, one that lacks it is a control.
        if having and not mixes_units(entrants[name].arm for name in having):
            yield f"Only {', '.join(having)} has {aid}, which helps any arm. Set {key} for all arms, or for none."


# k is the least that gives this many k-mers. On DNA that is 3, a codon.
KMERS = 64


def rival_tokenizer(letters: bytes | None) -> TokenizerConfig:
    """For a text of this alphabet. The vocabulary of k-mers has room for the shorter ones that end a text."""
    if not (letters and is_small(letters)):
        return TokenizerConfig(kind="unigram")
    k = next(k for k in count(1) if len(letters) ** k >= KMERS)
    return TokenizerConfig(kind="kmer", k=k, vocab_size=256 + sum(len(letters) ** size for size in range(2, k + 1)))


def kind_of(tokenizer: TokenizerConfig) -> str:
    """k-mers of another length are another kind, since most lengths suit neither the text nor the vocabulary."""
    return "source" if tokenizer.source else f"{tokenizer.k}-mer" if tokenizer.kind == "kmer" else tokenizer.kind


def has_rival(kinds: Iterable[str], letters: bytes | None) -> bool:
    return kind_of(rival_tokenizer(letters)) in kinds


def rival_of(arm: ArmConfig, vocab_size: int, letters: bytes | None) -> ArmConfig:
    """A token arm whose tokenizer has `vocab_size` tokens, with the rival's tokenizer and about as many parameters."""
    assert arm.tokenizer
    rival = rival_tokenizer(letters)
    own = {key: value for key, value in arm.tokenizer.model_dump().items() if key in KEYS[rival.kind]}
    if own.get("pretokenizer") == "none":
        del own["pretokenizer"]
    # k-mers keep their whole vocabulary, even if it is the larger: with some missing, they are spelled in bytes.
    size = rival.vocab_size if rival.kind == "kmer" else vocab_size
    tokenizer = TokenizerConfig.model_validate(own | rival.model_dump(exclude_unset=True) | {"vocab_size": size})
    # A token has a row in the embedding and one in the head, which the table of n-grams takes over.
    rows = max(1, arm.ngram_rows + 2 * (vocab_size - size))
    return arm.model_copy(update={"tokenizer": tokenizer, "ngram_rows": rows})


def bytes_contend(verdict: Verdict, names: Iterable[str]) -> bool:
    """Whether some of these arms read tokens, and the best of those is not clearly ahead of all that read bytes."""
    ranked = sorted(names, key=lambda name: verdict.arms[name].bits_per_byte)
    best = next((name for name in ranked if verdict.arms[name].reads_tokens), None)
    others = (name for name in ranked if not verdict.arms[name].reads_tokens)
    return best is not None and not all(verdict.is_ahead(best, other) for other in others)
