"""The rules that divide a corpus into splits, by `data.rules`: today's, and those that stored runs began with."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hchunk.config.data import HELD_OUT, PYTHON, DataConfig
from hchunk.data.cache import Cache, Metadata
from hchunk.data.corpus.overlap import PASSAGE, hashes_everywhere
from hchunk.data.corpus.table import DOCUMENT, ColumnSlab, Documents, Keys, slabs, write_columns
from hchunk.data.file import File
from hchunk.data.sources import folders
from hchunk.data.sources.data_sets import Choose, files_by_name, of_one_split
from hchunk.data.sources.listing import Listing
from hchunk.data.sources.splits import split_of


class Rules(NamedTuple):
    choose: Choose
    kept_out: tuple[str, ...]  # the splits whose files are left out of the training sources
    # From the two parts of a text that validation was split off from, to the training text.
    trained: Callable[[Documents, Documents, DataConfig, Cache], Documents]


def _named_files_only(files: list[File], listing: Listing, is_folder: bool) -> list[File]:
    """Archives were read whole, and a folder with splits gave no file that was named for none."""
    if not (is_folder and (splits := folders.by_split(files, may_be_code=listing.source.format == "text"))):
        return files
    unnamed = (file for file in files if not (split_of(file.relative) or folders.is_about_data(file)))
    listing.stats.add_each("no split", (file.path for file in unnamed))
    return of_one_split(splits, listing)


def _with_python_cut(train: Documents, validation: Documents, data: DataConfig, cache: Cache) -> Documents:
    """Each passage of the validation text was cut out of the standard library's training text."""
    cut = [number for number, source in enumerate(data.sources("train")) if source.path == PYTHON]

    def build(folder: Path) -> Metadata:
        held = np.concatenate([hashes_everywhere(text, PASSAGE) for text in validation])
        for number in range(len(data.train)):
            own = train.of_source(number)
            rows = (_pieces(own[which], held) if number in cut else own.rows(which) for which in slabs(len(own)))
            write_columns(folder, DOCUMENT, rows)
        return {}

    if not cut:
        return train
    return Documents.open(train.store, cache.get("split", [cache.name_of(train.folder), cut], build).folder)


def _pieces(documents: Documents, held: Keys) -> ColumnSlab:
    ends, first = documents.starts + documents.sizes, int(documents.starts[0])
    cuts = first + np.flatnonzero(np.isin(hashes_everywhere(documents.text[first : ends[-1]], PASSAGE), held))
    cuts = cuts[cuts + PASSAGE <= ends[documents.starts.searchsorted(cuts, "right") - 1]]
    # A piece runs from a document's start or a cut's end to the next of either. Between cuts that overlap it is empty.
    starts, stops = np.sort(np.append(documents.starts, cuts + PASSAGE)), np.sort(np.append(ends, cuts))
    starts, stops = starts[starts < stops], stops[starts < stops]
    rows = documents.rows(documents.starts.searchsorted(starts, "right") - 1)
    rows["starts"], rows["sizes"] = starts, stops - starts
    return rows


RULES = {
    1: Rules(_named_files_only, (), _with_python_cut),
    2: Rules(files_by_name, HELD_OUT, lambda train, *_: train),
}
