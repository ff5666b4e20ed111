"""Reads a byte-level BPE that is saved as GPT-2's is: a vocab.json and a merges.txt."""

import json
from pathlib import Path

from tokenizers import models

from hchunk.errors import HchunkError
from hchunk.files import read_plain_json
from hchunk.tokenizers import spec as specs
from hchunk.tokenizers.foreign.patterns import expression, for_tokenizers
from hchunk.tokenizers.prefix import Prefix
from hchunk.tokenizers.splitting import byte_level

SETTINGS = "tokenizer_config.json"
_ENDINGS = (("vocab.json", "merges.txt"), ("encoder.json", "vocab.bpe"))
# The classes of transformers that split words as the format's own, GPT-2's, does.
_LIKE_GPT2 = ("GPT2", "Roberta", "Bart", "CodeGen", "GPTNeoX", "Longformer", "LED", "Whisper")
_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)


def pair(path: Path) -> tuple[Path, Path] | None:
    """The vocabulary and the merges, if `path` is named as either. A tokenizer.json may be called vocab.json too."""
    for endings in _ENDINGS:
        for ending in filter(path.name.endswith, endings):
            vocabulary, merges = (path.with_name(path.name.removesuffix(ending) + other) for other in endings)
            if path == merges or (path.is_file() and b'"added_tokens":' not in path.read_bytes()):
                return vocabulary, merges
    return None


def read(vocabulary: Path, merges: Path, pattern: str | None) -> specs.Spec:
    """Convert the files, with the prefix space and the added tokens of any tokenizer_config.json beside them."""
    if missing := next((path for path in (vocabulary, merges) if not path.is_file()), None):
        raise HchunkError(f"needs its {missing.name} beside it.")
    ids = json.loads(vocabulary.read_bytes())
    lines = merges.read_text(encoding="utf-8-sig").split("\n")
    pairs = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
    made = {*specs.ALPHABET, *map("".join, pairs)}
    if not set("".join(made)).issubset(specs.ALPHABET) or any(name.endswith("</w>") for name in made):
        raise HchunkError(
            "is not a byte-level BPE, and does not say how its words are marked. Name its tokenizer.json."
        )
    settings = read_plain_json(path) if (path := merges.with_name(SETTINGS)).is_file() else {}
    kind = settings.get("tokenizer_class") or "GPT2"
    regex = expression(pattern or ("gpt2" if kind.startswith(_LIKE_GPT2) else "qwen" * kind.startswith("Qwen2")))
    spec = specs.spec_of(byte_level(models.BPE(ids, pairs), [for_tokenizers(regex)]))
    # What no merge makes, such as <|endoftext|>, is special.
    added = {number: {"content": name, "special": True} for name, number in ids.items() if name not in made}
    added |= {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
    spec["added_tokens"] = [_FLAGS | token | {"id": number} for number, token in sorted(added.items())]
    return Prefix(start=bool(settings.get("add_prefix_space"))).written_into(specs.extended(spec, []))
