"""Measure what a vocabulary spends its entries on: near copies, unused tokens, and a few that take most uses."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Unpack

import numpy as np
from numpy.typing import NDArray

from hchunk.config import Reading
from hchunk.data.arguments import ReadingOptions, given_keys, reading_of
from hchunk.data.corpus.documents import Document, read_documents
from hchunk.data.corpus.windows import pieces
from hchunk.report.display import view
from hchunk.report.outputs import writable
from hchunk.report.tokenizers import inspection_page, inspection_view
from hchunk.support.arguments import OneOrMore, listed, public
from hchunk.support.files import PathLike, write_text
from hchunk.support.readable import Contexts
from hchunk.support.text import decoded, encoded, token_text
from hchunk.support.warnings import collecting
from hchunk.tokenizers import Ids, Subwords
from hchunk.tokenizers.edits import residues
from hchunk.tokenizers.results import MIN_USES, Inspection, Similarity, Usage, unigram_bits
from hchunk.tokenizers.sources import local_files, local_model, open_tokenizer

EXAMPLES = 16
CURVE_POINTS = 200
# How much text is sampled to find the characters that a token is part of: in all, and from each document.
SAMPLE_BYTES, SAMPLE_PART_BYTES = 2**20, 2**16
# The tokenizers library takes over a hundred bytes of memory for each byte that it encodes at once.
MAX_PART_BYTES = 2**20

view.register(Inspection, inspection_view)


@public
def inspect_tokenizers(
    tokenizers: OneOrMore,
    data: OneOrMore = (),
    *,
    out: PathLike | None = None,
    overwrite: bool = False,
    **reading: Unpack[ReadingOptions],
) -> list[Inspection]:
    """Count each vocabulary's near copies, and measure how a text uses its tokens.

    Args:
        tokenizers: What `load_tokenizer` takes. A token model's folder adds the cosines of its embeddings.
        data: Files, folders or globs of text. They add the unused tokens and the frequency curve.
        out: An HTML file to write, with plots.
        overwrite: Replace `out` if it exists. An input or a model's file is never replaced.
        **reading: How to read the text, as for `export_boundaries`.

    Returns:
        An `Inspection` for each tokenizer. As dicts, these are the lines that `hchunk tokenizer inspect --json` prints.

    Raises:
        HchunkError: A tokenizer or the text cannot be read, or `out` may not be replaced.
    """
    sources, paths, how = listed(tokenizers), listed(data), reading_of(given_keys(reading))
    page = None if out is None else writable(out, paths + local_files(sources), how, overwrite=overwrite)
    results = [_inspect(source, paths, how) for source in sources]
    if page:
        write_text(page, inspection_page(results))
    return results


def _inspect(source: str, paths: list[str], how: Reading) -> Inspection:
    tokenizer = open_tokenizer(source)
    contexts, quoted = Contexts(tokenizer.pieces), list[bytes]()

    def quote(ids: Iterable[int]) -> list[str]:
        quoted.extend(pieces := [tokenizer.pieces[token] for token in ids])
        return list(map(token_text, pieces))

    texts = _noting_contexts(tokenizer, read_documents(paths, how), contexts)
    with collecting() as warnings:
        counts, usage, loss = _usage(tokenizer, texts, quote) if paths else (None, None, tokenizer.loses)
    if usage and usage.tokens < MIN_USES * tokenizer.vocab_size:
        warnings.append("The text has under ten tokens for each in the vocabulary, so many go unused by chance.")
    space = _pairs(tokenizer, lambda token: token.removeprefix(b" "), counts)
    case = _pairs(tokenizer, lambda token: encoded(decoded(token).lower()), counts)
    similarities = None
    if folder := local_model(source):
        embeddings, kinds = _embeddings(folder), {"space": space, "case": case}
        similarities = {kind: _similarity(embeddings, pairs) for kind, pairs in kinds.items() if len(pairs)}
    return Inspection(
        name=source,
        vocab_size=tokenizer.vocab_size,
        loses=loss,
        space_pairs=len(space),
        space_share=len(space) / tokenizer.vocab_size,
        space_examples=[quote(pair) for pair in space[:EXAMPLES]],
        case_pairs=len(case),
        case_share=len(case) / tokenizer.vocab_size,
        case_examples=[quote(pair) for pair in case[:EXAMPLES]],
        embeddings=similarities,
        usage=usage,
        warnings=warnings,
    ).quoting(quoted, contexts)


def _noting_contexts(tokenizer: Subwords, documents: Iterable[Document], contexts: Contexts) -> Iterator[bytes]:
    """Yield the documents in parts, and add the tokens of a sample of them to `contexts`."""
    room = SAMPLE_BYTES
    for _, text in short_parts(documents):
        if room > 0 and not text.isascii():
            (ids,) = tokenizer.encode_lossily([sample := text[:SAMPLE_PART_BYTES]])
            sizes = tokenizer.sizes[ids]
            contexts.add(tokenizer.join(ids), (sizes.cumsum() - sizes).tolist())
            room -= len(sample)
        yield text


def _pairs(tokenizer: Subwords, to_plain: Callable[[bytes], bytes], counts: Ids | None) -> Ids:
    """Return the ids of each plain token and its variant, as [pairs, 2]. Words come first, from the commonest down."""
    ids = tokenizer.ids
    pairs = [
        (ids[plain], ids[piece]) for piece in ids if (plain := to_plain(piece)) not in (piece, b"") and plain in ids
    ]

    def order(pair: tuple[int, int]) -> tuple[bool, int]:
        text = tokenizer.pieces[pair[0]].decode(errors="replace").strip()
        return not (len(text) > 2 and text.isalpha()), max(pair) if counts is None else -min(counts[list(pair)])

    return np.array(sorted(pairs, key=order), dtype=np.int64).reshape(-1, 2)


def _embeddings(folder: Path) -> NDArray[np.float32]:
    """Return a token model's embeddings, as [vocabulary, width], each scaled to length 1."""
    import torch  # Only a model needs it.

    from hchunk.integrations.hub import open_model

    units = open_model(folder, "cpu").network.embedding.units
    return torch.nn.functional.normalize(units[1:].detach()).numpy()


def _similarity(embeddings: NDArray[np.float32], pairs: Ids) -> Similarity:
    plain, variant = embeddings[pairs[:, 0]].astype(float), embeddings[pairs[:, 1]].astype(float)
    # A plain token can have several variants in case, and none of those pairings is a random one.
    _, family, members = np.unique(pairs[:, 0], return_inverse=True, return_counts=True)
    related, unrelated_count = ((plain * variant).sum(1) * members[family]).sum(), len(pairs) ** 2 - (members**2).sum()
    return Similarity(
        pairs=float((plain * variant).sum() / len(pairs)),
        random_pairs=float((plain.sum(0) @ variant.sum(0) - related) / unrelated_count) if unrelated_count else None,
        heat_map=(plain[:EXAMPLES] @ variant[:EXAMPLES].T).round(3).tolist(),
    )


def _usage(
    tokenizer: Subwords, texts: Iterable[bytes], quote: Callable[[Iterable[int]], list[str]]
) -> tuple[Ids, Usage, str | None]:
    """Return each token's count in the texts, a summary of the counts, and why the tokenizer loses any bytes."""
    size = 0

    def measured() -> Iterator[bytes]:
        nonlocal size
        for text in texts:
            size += len(text)
            yield text

    counts, unknown, loss = tokenizer.counts(measured())
    ordinary = np.setdiff1d(np.arange(tokenizer.vocab_size), list(tokenizer.special))
    unused, residue_ids = ordinary[counts[ordinary] == 0].tolist(), residues(tokenizer, counts)
    ranked = ordinary[(-counts[ordinary]).argsort(kind="stable")]
    falling, n, total = counts[ranked], len(ranked), max(1, int(counts[ordinary].sum()))
    tokens = max(1, int(falling.sum()) + unknown)
    ranks = np.unique(np.geomspace(1, max(1, n - len(unused)), CURVE_POINTS).round().astype(np.int64))
    other_unused = sorted(set(unused) - set(residue_ids), key=lambda token: (tokenizer.sizes[token] == 1, token))
    usage = Usage(
        bytes=size,
        tokens=tokens,
        unknown_rate=unknown / tokens,
        unused=len(unused),
        unused_examples=quote(other_unused[:EXAMPLES]),
        residues=len(residue_ids),
        residue_examples=quote(residue_ids[:EXAMPLES]),
        commonest=quote(ranked[:EXAMPLES]),
        top_percent_share=float(falling[: -(-n // 100)].sum() / total),
        gini=float((falling * (n - 1 - 2 * np.arange(n))).sum() / (n * total)),
        entropy_bits=unigram_bits(falling) / total,
        curve=np.stack([ranks, falling[ranks - 1]], axis=1).tolist(),
    )
    return counts, usage, loss


def short_parts(documents: Iterable[Document]) -> Iterator[tuple[str, bytes]]:
    """Cut the documents into parts that are short enough to encode. Yield each with its document's group."""
    return ((document.group or "", part) for document in documents for part in pieces(document.text, MAX_PART_BYTES))
