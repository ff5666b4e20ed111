"""FASTA and FASTQ: a record's letters are a document. Its header, line ends and qualities are not text."""

import io
import re
import string
from collections.abc import Iterable, Iterator
from itertools import groupby

from hchunk.data.formats.base import MISSING, DocumentPart, OpenFile
from hchunk.data.streams import BLOCK
from hchunk.errors import HchunkError
from hchunk.support.text import encoded

# Letters, and the signs for a gap and a stop.
_SEQUENCE = string.ascii_letters.encode() + b"-.*"
# HH-suite's records of secondary structure and its confidence, which stand among an alignment's sequences.
_ANNOTATIONS = ("ss_dssp", "sa_dssp", "ss_pred", "ss_conf")
_LINE_MARKS = ">;#"  # The first starts a header, and the others a comment.
_HEADER_OR_COMMENT = re.compile(rf"\n[ \t]*([{_LINE_MARKS}][^\n]*)")

# A record's number, its name, and some of its letters. Each record has at least one block.
RecordBlock = tuple[int, str, bytes]


def read_fasta(given: OpenFile) -> Iterator[DocumentPart]:
    return _sequences(given, (block for block in _fasta_blocks(given) if block[1] not in _ANNOTATIONS))


def read_fastq(given: OpenFile) -> Iterator[DocumentPart]:
    return _sequences(given, _fastq_blocks(given))


def _sequences(given: OpenFile, records: Iterator[RecordBlock]) -> Iterator[DocumentPart]:
    def checked(block: RecordBlock) -> RecordBlock:
        number, _, letters = block
        if others := letters.translate(None, _SEQUENCE):
            given.stats.add("not letters", f"{given.name}, record {number}", len(others))
        return block

    options = given.source.fasta
    for (_, name), run in groupby(map(checked, records), key=lambda block: block[:2]):
        blocks = (letters.upper() if options.upper else letters for _, _, letters in run)
        group = given.group(MISSING if given.source.group in ("file", "folder") else name)
        if options.split_at_n:
            yield from _between_gaps(given, blocks, name, group, options.split_at_n)
        else:
            yield from (DocumentPart(name, block, group, continues=bool(at)) for at, block in enumerate(blocks))


def _fasta_blocks(given: OpenFile) -> Iterator[RecordBlock]:
    text = io.TextIOWrapper(given.stream, "utf-8-sig", "surrogateescape")
    number, name = 0, ""
    while block := text.read(BLOCK) + text.readline(BLOCK):
        block = block.replace("\0", "\n")  # ffindex ends each of its entries with one.
        is_plain = not any(mark in block for mark in _LINE_MARKS)
        for at, piece in enumerate([block] if is_plain else _HEADER_OR_COMMENT.split(f"\n{block}")):
            if at % 2 == 0:
                letters = encoded(piece).translate(None, b" \t\n")
                if number and b">" not in letters:
                    yield number, name, letters
                elif number:
                    raise HchunkError(f'{given.name}: record "{name}" holds a ">". A header needs a line of its own.')
                elif letters:
                    raise HchunkError(f'{given.name}: not FASTA, which starts with a header such as ">name".')
            elif piece.startswith(">"):
                number, name = number + 1, next(iter(piece[1:].split()), given.file.path)


def _fastq_blocks(given: OpenFile) -> Iterator[RecordBlock]:
    """Yield each read's bases. Its qualities may be wrapped, and start with @ or +, so they are skipped by count."""
    lines = (line.strip() for line in io.TextIOWrapper(given.stream, "utf-8-sig", "surrogateescape"))
    for number, header in enumerate(filter(None, lines), 1):
        if not header.startswith("@"):
            raise HchunkError(f'{given.at("record", number)}: not FASTQ, in which a read starts with "@name".')
        letters, qualities = [], 0
        while not (line := next(lines, "@")).startswith(("+", "@")):
            letters.append(line)
        size = sum(map(len, letters))
        while qualities < size and (more := next(lines, "")):
            qualities += len(more)
        if line.startswith("@") or qualities != size:
            raise HchunkError(
                f"{given.at('record', number)}: lacks one quality for each base. The file is cut short or damaged."
            )
        yield number, next(iter(header[1:].split()), given.file.path), encoded("".join(letters))


def _between_gaps(
    given: OpenFile, blocks: Iterable[bytes], name: str, group: str | None, least: int
) -> Iterator[DocumentPart]:
    """Yield the stretches between runs of at least `least` Ns, each named for its offset in the record."""
    gap = re.compile(rb"(?<![Nn])([Nn]{%d,})" % least)
    start = offset = dropped = 0
    open_run, fresh = b"", True  # Ns at a block's end wait for the next block; `least` of them stand for any more.
    for block in blocks:
        text = open_run + block
        body = text.rstrip(b"Nn")
        for at, piece in enumerate(gap.split(body)):
            if at % 2:
                fresh, dropped = True, dropped + len(piece)
            elif piece:
                start = offset if fresh else start
                yield DocumentPart(f"{name}:{start}", piece, group, continues=not fresh)
                fresh = False
            offset += len(piece)
        open_run = text[len(body) :][:least]
        surplus = len(text) - len(body) - len(open_run)
        offset, dropped = offset + surplus, dropped + surplus
    if len(open_run) == least:
        dropped += least
    elif open_run or not offset:
        yield DocumentPart(f"{name}:{start}", open_run, group, continues=not fresh)
    given.stats.add("gaps", count=dropped)
