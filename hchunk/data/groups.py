"""Chooses the groups that are held out, and warns if they do not represent the whole text."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from hchunk.data.arrays import Ints, Keys, slabs
from hchunk.data.languages import count_languages
from hchunk.data.table import Documents
from hchunk.errors import HchunkError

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


def totals(keys: Iterable[Keys], sizes: Iterable[Ints]) -> tuple[Keys, Ints]:
    """Each distinct key, in order, and the sum of its sizes."""
    distinct, which = np.unique(np.concatenate(list(keys)), return_inverse=True)
    return distinct, np.bincount(which, np.concatenate(list(sizes))).astype(np.int64)


class Groups:
    """The groups of some sources, which together are to give `target` held-out bytes. `name` is for messages."""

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

    def are_alike(self, field: str) -> bool:
        """Whether some whole groups can stand for the rest, as some books can for others, and no language can."""
        if len(self.keys) < 2 or "lang" in field.lower() or any(self.warnings(self.draw(self.keys[:0]))):
            return False
        names = self.documents.group_names(self.keys.tolist()).values() if len(self.keys) <= MAX_LANGUAGES else ()
        return count_languages(names) <= MOSTLY_LANGUAGES * len(self.keys)

    def warnings(self, held: Keys, split: str = "validation") -> Iterator[str]:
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
        """Their shares of the text. A warning reaches pages, and the name of a group can be private."""
        named = which[np.argsort(-self.sizes[which], kind="stable")[:MAX_NAMED]]
        listed = ", ".join(f"{size / self.sizes.sum():.1%}" for size in self.sizes[named])
        return listed + f", and {len(which) - len(named):,} more" * (len(which) > len(named))


def _group_totals(sources: Sequence[Documents]) -> Iterator[tuple[Keys, Ints]]:
    """`totals` for one range of keys at a time, so that sorting takes little memory even with a group a document."""
    passes = min(-(-sum(map(len, sources)) // 2**22), 256)
    for number in range(passes):
        found = []
        for documents in sources:
            for rows in slabs(len(documents)):
                keys = documents.groups[rows]
                mine = (keys >> np.uint64(56)) * np.uint64(passes) // np.uint64(256) == number
                found.append(totals([keys[mine]], [documents.sizes[rows][mine]]))
        yield totals(*zip(*found, strict=True))
