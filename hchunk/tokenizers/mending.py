"""Makes another maker's tokenizer spell every text, as an arm's must: its model can be given any text later."""

import string
from collections import Counter
from collections.abc import Iterable, Iterator

from hchunk.errors import HchunkError
from hchunk.tokenizers import spec as specs
from hchunk.tokenizers.prefix import without_prefix
from hchunk.tokenizers.spec import Spec
from hchunk.tokenizers.subwords import PROBES, Subwords, batches, changes

# A Unigram's ties can fall either way. Any more tokens than this would be a weaker tokenizer.
MAX_GROWTH = 1.001


def without_nfc(spec: Spec) -> Spec:
    """Most text is in NFC already, so a tokenizer does as well without it."""
    normalizers = specs.steps(spec, "normalizer")
    return specs.with_steps(spec, "normalizer", [step for step in normalizers if step["type"] != "NFC"])


def mended(tokenizer: Subwords, texts: Iterable[bytes]) -> Subwords:
    """Add a token for every byte and drop NFC. Drop other lossy steps if they keep the first megabyte of `texts`.

    Raises HchunkError if the tokenizer still loses bytes.
    """
    changed = Subwords.adopted(_with_every_byte(without_nfc(tokenizer.spec)))
    if not (why := changed.loses):
        return changed
    # A window's edge is not its document's, so a space there may be stripped.
    sample = next(batches(text.strip(b" ") for text in texts), [])
    if (before := changed.counts(sample)).loss:
        why, before = before.loss, tokenizer.counts(sample)
    if sample and not before.loss:
        plain = Subwords.adopted(_without_losses(changed.spec))
        if not plain.loses and plain.counts(sample).uses.sum() <= MAX_GROWTH * before.uses.sum():
            return plain
    raise HchunkError(f"falling back to bytes is not enough to make it lossless: {why}.")


def _with_every_byte(spec: Spec) -> Spec:
    model = spec["model"]
    if model["type"] == "WordLevel":  # A BPE with no merges also looks whole words up, and can fall back.
        model |= {"type": "BPE", "merges": [], "ignore_merges": True, "byte_fallback": False}
    if specs.is_byte_level(spec):
        names = specs.ALPHABET
    elif "byte_fallback" in model:
        names, spec = [f"<0x{value:02X}>" for value in range(256)], specs.with_model(spec, byte_fallback=True)
        spec = specs.with_steps(spec, "decoder", [{"type": "ByteFallback"}, *specs.steps(spec, "decoder")])
    else:
        raise HchunkError(f"a {model['type']} model that is not byte-level cannot fall back to bytes.")
    known = specs.vocabulary(spec)
    return specs.extended(spec, [name for name in names if name not in known])


def _without_losses(spec: Spec) -> Spec:
    """Drop each normalizer that changes text, but for a prefix space, and each pre-tokenizer that leaves some out."""
    rest = specs.steps(without_prefix(spec), "normalizer")
    lossy = [step for step in rest if any(changes(step, probe) for probe in PROBES)]
    lossy += [
        step
        for step in specs.steps(spec, "pre_tokenizer")
        if len("".join(specs.applied("pre_tokenizer", step, string.printable))) < len(string.printable)
    ]
    for part in ("normalizer", "pre_tokenizer"):
        spec = specs.with_steps(spec, part, [step for step in specs.steps(spec, part) if step not in lossy])
    return spec


def repairs(before: Subwords, after: Subwords) -> Iterator[str]:
    """Say what `mended` did to a tokenizer."""
    if before.missing_bytes > after.missing_bytes:
        yield f"added a token for each of the {before.missing_bytes} bytes that had none"
    bare = without_prefix(before.spec), without_prefix(after.spec)
    for part in ("normalizer", "pre_tokenizer"):
        old, new = (Counter(step["type"] for step in specs.steps(spec, part)) for spec in bare)
        if dropped := old - new:
            yield f"dropped a {part.replace('_', '-')} that can change text ({', '.join(dropped)})"
