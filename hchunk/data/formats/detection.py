"""Tells what a file holds from its first bytes, where its name does not say."""

import codecs
import json
import re
import tarfile

import numpy as np

from hchunk.config.data import Source
from hchunk.data.formats.base import CONVERSATION_FIELDS
from hchunk.data.streams import HEAD, SourceFile, suffixes
from hchunk.support.text import decoded

# A share of control characters that no text has. Random bytes have 10%.
MAX_CONTROLS = 0.03
NUMBERS = "token ids or other numbers"
# The suffixes of files of token ids. Some of these are also used for text, as .tokens is by WikiText.
NUMBER_SUFFIXES = re.compile(
    r"\.(bin|np[yz]|pth?|pkl|safetensors|h5|id[sx]|tok(ens)?|ds|me?m?map|(u|i|u?int)(8|16|32|64))"
)

_CONTROLS = bytes(set(range(32)) - set(b"\t\n\v\f\r\x1b\b"))
_SIGNATURES = {
    "a zip or office file": rb"PK\x03\x04|\xd0\xcf\x11\xe0\xa1\xb1",
    "an archive": rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07|\x04\x22\x4d\x18|!<arch>\n",
    "a PDF": rb"%PDF-\d\.\d",
    "an image": rb"\x89PNG\r\n|\xff\xd8\xff[\xc0-\xef]|GIF8[79]a.{0,8}\0|II\*\0|MM\0\*",
    "sound, video or an image": rb"RIFF....(WAVE|WEBP|AVI )|OggS\0|fLaC\0|ID3[\2-\4]\0|\0\0\0.ftyp|\x1a\x45\xdf\xa3",
    "a program": rb"\x7fELF|\xca\xfe\xba\xbe|\xcf\xfa\xed\xfe|\0asm|MZ\x90\0",
    "a database": rb"SQLite format 3\0",
    NUMBERS: rb"\x93NUMPY|\x89HDF\r\n|GGUF.\0|MMIDIDX\0|....\0\0\0\0\{\"",
    "a pickle": rb"\x80[\4\5]\x95",
    "a binary genome or alignment": rb"BAM\1|CRAM[\1-\4]|\x43\x27\x41\x1a",
}
_BINARY = re.compile(b"|".join(b"(?P<n%d>%s)" % pair for pair in enumerate(_SIGNATURES.values())), re.DOTALL)
_START = rb"(?:\xef\xbb\xbf)?\s*"
_COMMENTS = rb"(?:[;#][^\n]*\n\s*+)*+"
_SEQUENCE = rb"(?:(?=(?:[a-z.-]*+[A-Z]){10})[A-Za-z*.-]{20,}|[ACGTUNacgtun]{8,})\r?(?:[\n\0]|\Z)"
_MORE_FASTA = rb"(?:>ss_conf[^>]*+|[>;#][^\n]*+|[A-Za-z*.-]++|[\s\0])*+\Z"  # A quoted e-mail starts with ">" too.
_FORMATS = {
    "parquet": re.compile(rb"PAR1\x15"),
    "arrow": re.compile(rb"ARROW1\0|\xff\xff\xff\xff.[\0-\x7f]\0\0\x10\0\0\0", re.DOTALL),
    "wet": re.compile(_START + rb"WARC/\d\.\d+\r?\n[\w-]+:"),
    "fastq": re.compile(_START + rb"@[^\r\n]*\r?\n(?:[ACGTUNacgtun.]+\r?\n)+\+[^\r\n]*\r?\n[!-~]+(?:\r?\n|\Z)"),
    "fasta": re.compile(_START + _COMMENTS + rb">[^\n]*\n" + _COMMENTS + _SEQUENCE + _MORE_FASTA),
}
_RECORDS = re.compile(_START + rb'(?P<array>\[\s*)?(?P<record>\{\s*"[^"\n]*"\s*:)')
_KEY = re.compile(rb'"([^"\\]*)"\s*:')
# No UTF-8 text starts so: with another encoding's byte-order mark, with one that was decoded in the wrong byte order,
# or with NULs after each ASCII character.
_MISREAD = re.compile(
    rb"\xff\xfe|\xfe\xff|\0\0\xfe\xff|\xef\xbf\xbe|.{0,8}?(?:(?:[\t-~]\0){7}|(?:[\t-~]\0\0\0){4})", re.DOTALL
)
_COLUMNAR = ("parquet", "arrow")
_PROSE = (".txt", ".md", ".rst")


def is_tar(head: bytes) -> bool:
    """True if `head` starts with a tar header. Its checksum decides, since the oldest kind has no signature."""
    try:
        return b"\0" in head[:157] and bool(tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "replace"))
    except tarfile.HeaderError:
        return False


def binary_kind(head: bytes) -> str | None:
    """Describe a file that has the signature of something other than text, as in "an image", or return None."""
    found = _BINARY.match(head)
    return list(_SIGNATURES)[int(str(found.lastgroup)[1:])] if found else None


def non_text_kind(head: bytes, file: SourceFile, source: Source) -> str | None:
    """Describe a file that cannot be read as text, by its signature or as bare numbers, or return None."""
    signed = binary_kind(head)
    if resembled_format(head) or (signed and not NUMBER_SUFFIXES.fullmatch(suffixes(file)[0])):
        return signed
    return NUMBERS if _are_numbers(head, file, source) else signed


def _are_numbers(head: bytes, file: SourceFile, source: Source) -> bool:
    """True if a file holds bare numbers, such as token ids, which have no signature."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return False
    if NUMBER_SUFFIXES.fullmatch(suffixes(file)[0]):
        return has_many_controls(head) or bool(re.fullmatch(rb"\d[\d\s,]*", head))
    if source.encoding or file.card.encoding or len(head) < 256 or not has_many_controls(head) or is_misread(head):
        return False
    # The first and the last of every four bytes are alike in text and in noise. In ids of 2, 4 or 8 bytes, one is
    # a low byte and the other a high one, which is smaller. Chance alone makes a gap of 1.4 / sqrt(rows) deviations.
    ends = np.frombuffer(head, np.uint8, len(head) // 4 * 4).reshape(-1, 4)[:, ::3]
    return bool(np.ptp(ends.mean(0)) > ends.std() * max(0.25, 6 / len(ends) ** 0.5))


def has_many_controls(head: bytes) -> bool:
    """True if `head` has a larger share of control characters than any text has."""
    return len(head) - len(head.translate(None, _CONTROLS)) > MAX_CONTROLS * len(head) + 1


def is_misread(head: bytes) -> bool:
    """True if bytes that should be UTF-8 by now start as no text does, because the file has another encoding."""
    return bool(_MISREAD.match(head))


def is_columnar(head: bytes) -> bool:
    return any(_FORMATS[kind].match(head) for kind in _COLUMNAR)


def resembled_format(head: bytes) -> str | None:
    """Return the format that a file with this start seems to have, or None for plain text."""
    if _first_fields(head):
        return "json"
    return next((name for name, pattern in _FORMATS.items() if pattern.match(head)), None)


def should_read_as(kind: str, head: bytes, file: SourceFile, source: Source) -> bool:
    """True if a file should be read in the format that it resembles. A .txt stays text, as does JSON among code."""
    suffix, compression = suffixes(file)
    if kind in _COLUMNAR or (kind == "json" and source.field != "text"):
        return True
    if suffix in _PROSE or kind != "json":
        return suffix not in _PROSE
    is_dump = bool(compression) and not suffix[1:].isalpha()
    return is_dump or not _first_fields(head).isdisjoint(("text", *CONVERSATION_FIELDS))


def _first_fields(head: bytes) -> set[str]:
    """Return the fields of the first record, if this is JSON Lines or an array of records."""
    if not (found := _RECORDS.match(head)):
        return set()
    rest = head[found.start("record") :]
    try:
        if found["array"]:
            return set(json.JSONDecoder().raw_decode(decoded(rest))[0])
        return set(json.loads(decoded(rest.partition(b"\n")[0])))
    except (ValueError, RecursionError):
        is_cut = len(head) >= HEAD and (found["array"] or b"\n" not in rest)
        return set(map(decoded, _KEY.findall(rest))) if is_cut else set()
