"""Changes to a finished tokenizer: cutting it down, mending it to spell every text, and adding a start token.

Each change gives a new tokenizer, which the stock library reads the same way.
"""

import math
import string
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, processors

from hchunk.errors import HchunkError
from hchunk.tokenizers import spec as specs
from hchunk.tokenizers.base import Codec, Ids
from hchunk.tokenizers.prefix import without_prefix
from hchunk.tokenizers.spec import Spec
from hchunk.tokenizers.splitting import CHARACTER, byte_level
from hchunk.tokenizers.subwords import PROBES, Subwords, batches, changes
from hchunk.tokenizers.unigram import log_shares

START_TOKEN = "<|hchunk_start|>"
# Mending may make a text this many times longer in tokens, which allows for a Unigram's ties and no more.
MAX_GROWTH = 1.001


def _essential(tokenizer: Subwords) -> set[int]:
    """Return the tokens that must stay: added and special ones, and the bytes and characters that make the others."""
    spec, merges = tokenizer.spec, tokenizer.merges
    single = {token for name, token in specs.vocabulary(spec).items() if 1 in (len(name), len(tokenizer.pieces[token]))}
    if tokenizer.model == "WordLevel":
        single = set()
    leaves = set(merges[:, :2].ravel().tolist()) - set(merges[:, 2].tolist())
    return single | leaves | tokenizer.special | {added["id"] for added in spec["added_tokens"]}


def _with_parts(tokenizer: Subwords) -> Iterator[tuple[int, list[list[int]]]]:
    """Yield each token with the pairs that merge into it. The longest come first, so a token precedes its parts."""
    parts = defaultdict(list)
    for left, right, made in tokenizer.merges.tolist():
        parts[made].append([left, right])
    return ((token, parts[token]) for token in (-tokenizer.sizes).argsort(kind="stable").tolist())


def residues(tokenizer: Subwords, counts: Ids) -> list[int]:
    """Return the tokens that are never used themselves, but are merged into some that are. `counts` has the uses."""
    steps: set[int] = set()
    for token, pairs in _with_parts(tokenizer):
        if pairs and (counts[token] or token in steps):
            steps.update(pairs[0])
    return sorted(token for token in steps - _essential(tokenizer) if not counts[token])


def cut(tokenizer: Subwords, size: int) -> Subwords:
    """Keep only a BPE's earliest merges, as if its training had stopped at `size` tokens."""
    if not len(tokenizer.merges):
        raise HchunkError("only a BPE can be cut down, and this tokenizer has no merges.")
    retained = _essential(tokenizer)
    if not len(retained) <= size <= tokenizer.vocab_size:
        raise HchunkError(
            f"this BPE can be cut to between {len(retained):,} and {tokenizer.vocab_size:,} tokens, not {size:,}."
        )
    return _earliest_merges(tokenizer, retained, size)


def limited(tokenizer: Subwords, size: int) -> Subwords:
    """Cut any tokenizer down to `size` tokens: a BPE to its earliest merges, and another to its commonest tokens.

    Unlike `cut`, it drops special tokens and rare characters, of which a large tokenizer can have thousands.
    """
    if tokenizer.vocab_size <= size or tokenizer.loses:
        return tokenizer
    spec = tokenizer.spec
    names = specs.vocabulary(spec)
    retained = {tokenizer.ids[bytes([value])] for value in range(256)}
    retained |= {token for name, token in names.items() if token == tokenizer.unknown or specs.FALLBACK.fullmatch(name)}
    if len(tokenizer.merges):
        return _earliest_merges(tokenizer, retained, size)
    order = sorted(set(names.values()) - retained - tokenizer.special)
    if tokenizer.model == "Unigram":
        scores = dict(enumerate(score for _, score in spec["model"]["vocab"]))
        order.sort(key=lambda token: -scores.get(token, -math.inf))
    return Subwords(specs.restricted(spec, retained.union(order[: max(0, size - len(retained))])))


def _earliest_merges(tokenizer: Subwords, retained: set[int], size: int) -> Subwords:
    spec = tokenizer.spec
    ids, merges = specs.vocabulary(spec), []
    for left, right in spec["model"]["merges"]:
        needed = {ids[left], ids[right], ids[specs.joined(spec, left, right)]} - retained
        if len(retained) + len(needed) > size:
            break
        retained |= needed
        merges.append([left, right])
    return Subwords(specs.restricted(specs.with_model(spec, merges=merges), retained))


def trim(tokenizer: Subwords, counts: Ids, min_count: int, *, with_residues: bool) -> Subwords:
    """Drop the tokens that are used under `min_count` times. Their uses pass to the two that they were merged from.

    A merge needs both its parts, so a rare token stays if a remaining one is made from it. With `with_residues` it goes
    too, and the result is a Unigram tokenizer, with the frequencies that the BPE gave its tokens.
    """
    spec, retained, counts = tokenizer.spec, _essential(tokenizer), counts.copy()
    if with_residues and (tokenizer.loses or not len(tokenizer.merges) or not tokenizer.byte_level):
        raise HchunkError("trim_residues needs a lossless byte-level BPE.")
    for token, pairs in _with_parts(tokenizer):
        if token in retained or counts[token] >= min_count:
            retained.add(token)
            retained.update(() if with_residues else (part for pair in pairs for part in pair))
        else:
            for part in pairs[0] if pairs else ():
                counts[part] += counts[token]
    if not with_residues:
        return Subwords(specs.restricted(spec, retained))
    names = {token: name for name, token in specs.vocabulary(spec).items()}
    scores = log_shares({names[token]: float(counts[token]) for token in sorted(retained)})
    model = {"type": "Unigram", "unk_id": None, "vocab": list(scores.items()), "byte_fallback": False}
    return Subwords(specs.restricted(spec, retained) | {"model": model})


def without_nfc(spec: Spec) -> Spec:
    """Drop the NFC normalizer, which changes bytes. Most text is in NFC already, so the tokens stay as good."""
    normalizers = specs.steps(spec, "normalizer")
    return specs.with_steps(spec, "normalizer", [step for step in normalizers if step["type"] != "NFC"])


def mended(tokenizer: Subwords, texts: Iterable[bytes]) -> Subwords:
    """Make a tokenizer from elsewhere spell every text, as an arm's tokenizer must.

    Add a token for every byte, and drop NFC. Drop the other lossy steps too, if they leave the first megabyte of
    `texts` unchanged. Raise `HchunkError` if the tokenizer still loses bytes.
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


def with_start_token(codec: Codec) -> str:
    """Return a tokenizer.json for transformers. It has the same ids, and a last one that starts each text."""
    spec = codec.spec if isinstance(codec, Subwords) else _spec_of_alphabet(codec)
    # A Unigram's list has no gaps, so the library numbers the token as we do. Inside the list, text could spell it.
    backend = specs.backend_of(specs.extended(spec, [START_TOKEN] * (spec["model"]["type"] != "Unigram")))
    backend.add_special_tokens([START_TOKEN])
    backend.post_processor = processors.TemplateProcessing(
        single=f"{START_TOKEN} $A", pair=f"{START_TOKEN} $A $B", special_tokens=[(START_TOKEN, codec.vocab_size)]
    )
    return backend.to_str()


def without_start_token(tokenizer: Subwords) -> Subwords:
    """Undo `with_start_token`."""
    spec = tokenizer.spec
    if isinstance(vocabulary := spec["model"]["vocab"], dict):
        vocabulary.pop(START_TOKEN, None)
    added = [token for token in spec["added_tokens"] if token["content"] != START_TOKEN]
    return Subwords(spec | {"added_tokens": added})


def transformers_settings(context: int) -> dict[str, Any]:
    """The content of tokenizer_config.json. As in GPT-2, one token also ends and pads."""
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **dict.fromkeys(("bos_token", "eos_token", "pad_token"), START_TOKEN),
        "split_special_tokens": True,  # Text that spells a special token stays text.
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": context + 1,
        "padding_side": "left",
    }


def _spec_of_alphabet(codec: Codec) -> Spec:
    """Write `Bytes` or `Characters` in the library's format."""
    ids = {specs.to_name(piece): number for number, piece in enumerate(codec.pieces)}
    if codec.longest > 1:  # A BPE with no merges takes a whole character where it has it, and else its bytes.
        return specs.spec_of(byte_level(models.BPE(ids, [], ignore_merges=True), [CHARACTER]))
    backend = Backend(models.BPE(ids, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return specs.spec_of(backend)
