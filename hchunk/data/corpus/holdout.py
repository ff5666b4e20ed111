"""Splits held-out text off the training text. Hashes choose it, so it is the same for every seed."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from hchunk.config.data import DataConfig
from hchunk.data.cache import Cache, Metadata
from hchunk.data.corpus.table import DOCUMENT, ColumnSlab, Documents, Ints, Keys, Mask, key_of, slabs, write_columns
from hchunk.data.corpus.windows import divide
from hchunk.data.languages import count_languages
from hchunk.errors import HchunkError
from hchunk.support.hashing import Hasher
from hchunk.support.progress import Meter
from hchunk.support.warnings import warn

HOLDOUT_SHARE = 0.05
HOLDOUT_BLOCKS = 20
# The share of the split that may come from other sources than the mixture says, with no warning.
MAX_MISPLACED = 0.1
# The largest groups each give their share of the split, and all others give theirs together.
MAX_STRATA = 256
SIDES = ("train", "held")
# An interval over fewer documents or groups than this is too rough.
FEW_DOCUMENTS = 10
# Whole documents or groups may come to this many times the text that is wanted.
SLACK = 3
# There is a warning if groups that are too large to be drawn hold more than this share of the text.
MAX_SKIPPED_SHARE = 0.25
MAX_NAMED = 5
# Many words of three letters are some language's code, but not this share of a corpus's groups.
MOSTLY_LANGUAGES = 0.8
MAX_LANGUAGES = 2000


def hold_out(documents: Documents, split: str, data: DataConfig, cache: Cache) -> tuple[Documents, Documents]:
    """Return the training text and `split`, divided by groups, by documents, or by long blocks if documents are few.

    With weights or groups, each source gives its share, so that the verdict is about the mixture.
    """
    sources = data.sources("train")
    apart = bool(data.shares) or any(source.group for source in sources)
    pools = [documents.of_source(number) for number in range(len(sources))] if apart else [documents]
    sizes = [pool.total_bytes for pool in pools]
    shares = data.shares or [size / sum(sizes) for size in sizes]
    # The source that is smallest for its share sets the size, since none gives more than HOLDOUT_SHARE of itself.
    room, smallest = min((sizes[at] / shares[at], at) for at in range(len(pools)) if sizes[at])
    wanted = min(data.holdout_bytes, int((room if data.shares else sum(sizes)) * HOLDOUT_SHARE))
    targets = [int(wanted * share) for share in shares]
    # Sources that are grouped alike and have no weights draw their groups together.
    labels = [
        source.group and (f"data.group, in {source.path}" if data.shares else f"data.group={source.group}")
        for source in sources[: len(pools)]
    ]
    inputs = [cache.name_of(documents.folder), split, data.holdout_bytes, data.holdout_groups, data.shares, labels]
    entry = cache.get("split", inputs, partial(_build, pools, targets, labels, split, data))
    warn(*entry.facts["notices"])
    train, held = (Documents.open(documents.store, entry.folder / name) for name in SIDES)
    if SLACK * wanted < min(data.holdout_bytes, int(sum(sizes) * HOLDOUT_SHARE)):
        warn(
            f"data.train: {split} is only {held.total_bytes:,} bytes, since it follows the weights and takes "
            f"about {HOLDOUT_SHARE:.0%} of {sources[smallest].path} at most. For more, give data.{split}."
        )
    if len(pools) > 1:
        warn(*_share_warnings(held, split, [source.path for source in sources], shares))
    return train, held


def _share_warnings(held: Documents, split: str, names: Sequence[str], shares: Sequence[float]) -> Iterator[str]:
    given = np.array([held.of_source(at).total_bytes for at in range(len(names))]) / held.total_bytes
    missing = (np.array(shares) - given).clip(min=0)
    if missing.sum() > MAX_MISPLACED:
        at = int(missing.argmax())
        yield (
            f"data.train: {names[at]} is {shares[at]:.0%} of the mixture but {given[at]:.0%} of {split}, which "
            f"takes whole documents or groups. Read each source's own verdict, or give data.{split}."
        )


def _build(
    pools: list[Documents], targets: list[int], labels: list[str | None], split: str, data: DataConfig, folder: Path
) -> Metadata:
    """Choose the held-out text and write both sides. A pool is one source, or all, that gives `targets` bytes.

    A text or a group that is drawn from one pool is held out of the others too.
    """
    filled, sources = [at for at, pool in enumerate(pools) if len(pool)], data.sources("train")
    groupings, whole = [], set[int]()  # the pools that give whole groups
    for label in dict.fromkeys(filter(None, (labels[at] for at in filled))):
        members = [at for at in filled if labels[at] == label]
        grouping = Groups(label, [pools[at] for at in members], sum(targets[at] for at in members))
        field = sources[members[0]].group or ""
        if grouping.are_interchangeable(field) if data.holdout_groups is None else data.holdout_groups:
            groupings.append(grouping)
            whole.update(members)
    groups = texts = np.zeros(0, np.uint64)
    for grouping in groupings:
        groups = grouping.draw(groups)
    parts = list(pools)
    for at in (at for at in filled if at not in whole):
        parts[at], keys = (_by_group if labels[at] else _by_text)(pools[at], targets[at], folder / f"blocks-{at}")
        texts = np.union1d(texts, keys)

    def is_held(at: int, rows: ColumnSlab) -> Mask:
        if at in whole:
            return np.isin(rows["groups"], groups)
        own = pools[at].keys[pools[at].starts.searchsorted(rows["starts"], "right") - 1]
        return np.isin(rows["keys"], texts) | np.isin(own, texts)

    for at in filled:
        _write_splits(parts[at], pools[at].starts, partial(is_held, at), folder)
        shutil.rmtree(folder / f"blocks-{at}", ignore_errors=True)
    if not all((folder / name / "sizes").stat().st_size for name in SIDES):
        raise HchunkError(
            f"data.train: its {sum(pool.total_bytes for pool in pools):,} bytes hold too little distinct text to "
            f"split off a {split} set. Add text, or set data.{split}."
        )
    return {"notices": [warning for grouping in groupings for warning in grouping.warnings(groups, split)]}


def _by_group(documents: Documents, target: int, scratch: Path) -> tuple[Documents, Keys]:
    """Apply `_by_text` within each group, so that every group is both trained on and scored."""
    groups, strata, drawn = Groups("", [documents], target), [], []
    largest = groups.keys[np.argsort(-groups.sizes, kind="stable")[:MAX_STRATA]]
    scratch.mkdir()
    for number, keys in enumerate(np.split(largest, range(1, len(largest) + 1))):
        for which in slabs(len(documents)):
            rows = documents.rows(which)
            own = np.isin(rows["groups"], keys) if len(keys) else ~np.isin(rows["groups"], largest)
            write_columns(scratch / f"group-{number}", DOCUMENT, [rows[own]])
        if len(stratum := Documents.open(documents.store, scratch / f"group-{number}")):
            share = target * stratum.total_bytes // documents.total_bytes
            parts, held = _by_text(stratum, share, scratch / f"blocks-{number}")
            strata.append(parts)
            drawn.append(held)
    for which in slabs(len(documents)):
        span = [documents.starts[which.start], documents.starts[which.stop - 1] + documents.sizes[which.stop - 1]]
        rows = np.concatenate([parts.rows(slice(*parts.starts.searchsorted(span))) for parts in strata])
        write_columns(scratch, DOCUMENT, [rows[rows["starts"].argsort()]])
    return Documents.open(documents.store, scratch), np.concatenate(drawn)


def _by_text(documents: Documents, target: int, scratch: Path) -> tuple[Documents, Keys]:
    """Return the documents, or their blocks if they are few or long, and the keys to hold out.

    Copies of a text have the same key, so they stay on one side.
    """
    parts = documents
    keys, sizes = _lowest_keys(parts, target, FEW_DOCUMENTS)
    if len(keys) < FEW_DOCUMENTS or sizes.sum() > SLACK * target:
        write_columns(scratch, DOCUMENT, _blocks(documents, max(target // HOLDOUT_BLOCKS, 64)))
        parts = Documents.open(documents.store, scratch)
        keys, sizes = _lowest_keys(parts, target, 1)
    return parts, keys if sizes.sum() < documents.total_bytes else keys[:0]


def _blocks(documents: Documents, limit: int) -> Iterator[ColumnSlab]:
    text, meter = memoryview(documents.text), Meter("splitting", documents.total_bytes)
    for owners, offsets, sizes in divide(documents, limit):
        rows = documents.rows(owners)
        for at in np.flatnonzero(sizes != rows["sizes"]).tolist():
            rows["keys"][at] = key_of(Hasher(text[offsets[at] : offsets[at] + sizes[at]]).digest())
            meter.advance(int(sizes[at]))
        rows["starts"], rows["sizes"] = offsets, sizes
        yield rows
    meter.finish()


def _lowest_keys(parts: Documents, min_bytes: int, min_count: int) -> tuple[Keys, Ints]:
    """Return the fewest lowest keys that give `min_bytes` and `min_count` texts, and the bytes of each."""
    keys, sizes = np.zeros(0, np.uint64), np.zeros(0, np.int64)
    for rows in slabs(len(parts)):
        keys, sizes = _sum_by_key([keys, parts.keys[rows]], [sizes, parts.sizes[rows]])
        count = max(min_count, int(sizes.cumsum().searchsorted(min_bytes)) + 1)
        keys, sizes = keys[:count], sizes[:count]
    return keys, sizes


def _write_splits(parts: Documents, document_starts: Ints, is_held: Callable[[ColumnSlab], Mask], folder: Path) -> None:
    """Write each part to its side. Neighbouring parts of a document on the same side become one document."""
    train, held_out = (partial(write_columns, folder / name, DOCUMENT) for name in SIDES)
    last, last_held = np.zeros(0, DOCUMENT), np.zeros(0, bool)  # The next slab may carry it on.
    for which in slabs(len(parts)):
        fresh = parts.rows(which)
        rows, held = np.concatenate([last, fresh]), np.concatenate([last_held, is_held(fresh)])
        owners = document_starts.searchsorted(rows["starts"], "right")
        firsts = np.flatnonzero(np.append(True, (owners[1:] != owners[:-1]) | (held[1:] != held[:-1])))
        joined, held = rows[firsts], held[firsts]
        joined["sizes"] = np.add.reduceat(rows["sizes"], firsts)
        train([joined[:-1][~held[:-1]]])
        held_out([joined[:-1][held[:-1]]])
        last, last_held = joined[-1:], held[-1:]
    train([last[~last_held]])
    held_out([last[last_held]])


def _sum_by_key(keys: Iterable[Keys], sizes: Iterable[Ints]) -> tuple[Keys, Ints]:
    """Return the distinct keys in order, and the sum of the sizes of each."""
    distinct, which = np.unique(np.concatenate(list(keys)), return_inverse=True)
    return distinct, np.bincount(which, np.concatenate(list(sizes))).astype(np.int64)


class Groups:
    """The groups of some sources, from which `target` bytes are to be held out. `name` is for messages."""

    def __init__(self, name: str, sources: Sequence[Documents], target: int) -> None:
        self.name, self.documents, self.target = name, sources[0], target
        self.keys, self.sizes = map(np.concatenate, zip(*_group_totals(sources), strict=True))

    def draw(self, held: Keys) -> Keys:
        """Add groups to `held` in the order of their keys, skipping those too large. If all are, add the smallest."""
        keys, sizes, target = self.keys, self.sizes, self.target
        if len(keys) < 2:
            (name,) = self.documents.group_names(keys.tolist()).values()
            raise HchunkError(
                f'{self.name}: there is only one group, "{name}", so none can be held out. '
                "Group by another field, or set data.validation."
            )
        taken = np.isin(keys, held)
        chosen, size = list(map(int, np.flatnonzero(taken))), sizes[taken].sum()
        for at in map(int, np.flatnonzero(~taken & (sizes <= SLACK * target))):
            if size >= target and len(chosen) >= FEW_DOCUMENTS:
                break
            if size + sizes[at] <= SLACK * target and len(chosen) + 1 < len(keys):
                chosen.append(at)
                size += sizes[at]
        if size < target / SLACK or not chosen:
            others = np.delete(np.arange(len(keys)), chosen)
            chosen += [int(others[sizes[others].argmin()])] if len(others) > 1 else []
        return np.union1d(held, keys[chosen])

    def are_interchangeable(self, field: str) -> bool:
        """True if some whole groups can stand for the rest, as some books can for others, but no language can."""
        if len(self.keys) < 2 or "lang" in field.lower() or any(self.warnings(self.draw(self.keys[:0]))):
            return False
        names = self.documents.group_names(self.keys.tolist()).values() if len(self.keys) <= MAX_LANGUAGES else ()
        return count_languages(names) <= MOSTLY_LANGUAGES * len(self.keys)

    def warnings(self, held: Keys, split: str = "validation") -> Iterator[str]:
        """Warn if the `held` groups are too few, too large, or lack the largest groups."""
        taken, total, most = np.isin(self.keys, held), self.sizes.sum(), SLACK * self.target
        chosen, large = np.flatnonzero(taken), np.flatnonzero(~taken & (self.sizes > most))
        size, lopsided = self.sizes[chosen].sum(), self.sizes[large].sum() > MAX_SKIPPED_SHARE * total
        if len(chosen) < FEW_DOCUMENTS or size > most or lopsided:
            yield (
                f"{self.name}: {split} is {len(chosen):,} of {len(self.keys):,} groups ({self._largest(chosen)}), "
                f"{size / total:.1%} of the text, and the models train on none of them. "
                + (f"It has none of the largest ({self._largest(large)}). " if lopsided else "")
                + "To score every group, set data.holdout_groups=false."
            )

    def _largest(self, which: Ints) -> str:
        """List the largest groups' shares of the text. Their names are left out, since they can be private."""
        named = which[np.argsort(-self.sizes[which], kind="stable")[:MAX_NAMED]]
        listed = ", ".join(f"{size / self.sizes.sum():.1%}" for size in self.sizes[named])
        return listed + f", and {len(which) - len(named):,} more" * (len(which) > len(named))


def _group_totals(sources: Sequence[Documents]) -> Iterator[tuple[Keys, Ints]]:
    """Sum the groups' sizes for one range of keys at a time, so that even a group a document takes little memory."""
    passes = min(-(-sum(map(len, sources)) // 2**22), 256)
    for number in range(passes):
        found = []
        for documents in sources:
            for rows in slabs(len(documents)):
                keys = documents.groups[rows]
                mine = (keys >> np.uint64(56)) * np.uint64(passes) // np.uint64(256) == number
                found.append(_sum_by_key([keys[mine]], [documents.sizes[rows][mine]]))
        yield _sum_by_key(*zip(*found, strict=True))
