import json
import math
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from sentencepiece import SentencePieceProcessor
from tokenizers import AddedToken, normalizers

import hchunk
from hchunk import HchunkError
from hchunk.data.corpus.windows import pieces
from hchunk.errors import require
from hchunk.integrations.pretrained import Pretrained
from tests.helpers import AWKWARD, STORED_RUN, prose, write_jsonl
from tests.tokenizers.cases import (
    VERBATIM,
    alphabet,
    gemma,
    prefix_by_normalizer,
    ranks,
    saved,
    sentencepiece,
    sentencepiece_model,
    stock_bpe,
    tiktoken_file,
)

TEXT = prose(5, 60)
POSITIONS = 80


def build(folder, tokenizer, kind="gpt2", **keys):
    transformers = require("transformers", "hf")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    sizes |= {"vocab_size": 384, "max_position_embeddings": POSITIONS, "initializer_range": 0.5}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | {"bos_token_id": 0, "eos_token_id": 0} | keys)
    network = transformers.AutoModelForCausalLM.from_config(config).eval()
    network.save_pretrained(folder)
    saved(tokenizer, folder)
    return network


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("tiny"), stock_bpe()
    tokenizer.encode_special_tokens = True
    return folder, build(folder, tokenizer), tokenizer


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny[0], tmp_path / "model")


@torch.no_grad()
def loop(network, ids, start=0, seen=lambda at: 0):
    """Bits, from one forward pass for each token. `seen` gives the first position that a prediction may read."""
    row = [start, *ids]
    logits = (network(torch.tensor([row[seen(at) : at + 1]])).logits[0, -1] for at in range(len(ids)))
    nats = -sum(scores.double().log_softmax(0)[token].item() for scores, token in zip(logits, ids, strict=True))
    return nats / math.log(2)


def score(source, text, tmp_path, **keys):
    (tmp_path / "text.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    results = hchunk.evaluate(f"hf:{source}", tmp_path / "text.txt", **keys)
    (arm,) = results["arms"].values()
    assert arm["bytes_scored"] == (tmp_path / "text.txt").stat().st_size
    return arm["bits_per_byte"] * arm["bytes_scored"], " ".join(results["warnings"])


def edit(path, **keys):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))


def test_it_is_scored_beside_ours_on_their_windows(tiny, tmp_path, cli):
    (_, network, tokenizer), texts = tiny, [prose(seed, 18) for seed in range(3)]
    data, name = write_jsonl(tmp_path / "a.jsonl", texts), f"hf:{tiny[0]}"
    results = json.loads(cli("eval", name, STORED_RUN, "--data", data, "--json").stdout)
    ids = [tokenizer.encode(window.decode()).ids for text in texts for window in pieces(text.encode(), 64)]
    size = sum(map(len, texts))
    assert results["arms"].pop(name) == {
        "bits_per_byte": pytest.approx(sum(loop(network, window) for window in ids) / size, rel=1e-5),
        "bytes_scored": size,
        "bytes_per_unit": size / sum(map(len, ids)),
        "units": "its own tokens",
    }
    assert results["arms"] == hchunk.evaluate(STORED_RUN, data)["arms"]
    assert [pair["b"] for pair in results["comparisons"] if pair["a"] == name and pair["low"]] == ["bpe", "hnet"]
    assert results["overlap"][name] is None
    assert (results["winner"], f"{name} was trained elsewhere" in " ".join(results["withheld"])) == (None, True)


def test_without_data_it_gets_the_run_s_held_out_text(tiny, run, tmp_path):
    results = hchunk.evaluate([run, f"hf:{tiny[0]}"], report=tmp_path / "report")
    assert len({arm["bytes_scored"] for arm in results["arms"].values()}) == 1
    assert len(results["comparisons"]) == 3
    with pytest.raises(HchunkError, match="--data"):
        hchunk.evaluate(f"hf:{tiny[0]}")


def test_no_text_is_special_and_no_byte_is_lost(tiny, tmp_path):
    folder, network, tokenizer = tiny
    for text in ("a<|endoftext|>b", " e\u0301\r\n\0 学 "):
        assert 0 not in (ids := tokenizer.encode(text).ids)
        assert score(folder, text, tmp_path)[0] == pytest.approx(loop(network, ids), rel=1e-5)
    ids = [*tokenizer.encode("caf").ids, *map(tokenizer.token_to_id, "\xe9\xff"), *tokenizer.encode(" the").ids]
    assert score(folder, b"caf\xe9\xff the", tmp_path)[0] == pytest.approx(loop(network, ids), rel=1e-5)


@pytest.mark.parametrize("padding", [None, 1, 3])
def test_a_window_beyond_its_positions_is_scored_whole_with_a_warning(padding, tiny, tmp_path):
    folder, network, tokenizer = tiny
    if padding:  # RoBERTa's first position comes behind the padding's id.
        keys = {"is_decoder": True, "pad_token_id": padding, "max_position_embeddings": POSITIONS + padding + 1}
        network = build(folder := tmp_path / "roberta", tokenizer, "roberta", **keys)
    ids = tokenizer.encode(TEXT).ids
    assert len(ids) > 1.5 * POSITIONS

    def seen(at):
        return 0 if at < POSITIONS else min(len(ids), at - at % (POSITIONS // 2) + POSITIONS // 2) - POSITIONS

    bits, warnings = score(folder, TEXT, tmp_path)
    assert bits == pytest.approx(loop(network, ids, seen=seen), rel=1e-5)
    assert "1 of 1 windows have more tokens than its 80 positions" in warnings
    assert "positions" not in score(folder, TEXT, tmp_path, context=POSITIONS)[1]


def test_why_compares_it_with_ours_and_says_that_this_is_not_fair(tiny, tmp_path):
    data, name = write_jsonl(tmp_path / "a.jsonl", [prose(seed, 8) for seed in range(12)]), f"hf:{tiny[0]}"
    results = hchunk.evaluate([name, STORED_RUN / "hnet"], data, why=True, words=data)
    (pair,) = results.comparisons
    assert sum(part.difference for part in pair.by["length"].values()) == pytest.approx(pair.difference)
    assert min(part.bits for part in results.arms[name].by.length.values()) >= 0
    assert results.why.endswith("cannot be compared fairly, so this is no verdict.")
    assert "cannot count the parts of" in " ".join(repr(results).split())


def test_every_breakdown_covers_it(tiny, tmp_path):
    (tmp_path / "a.txt").write_bytes(TEXT.encode() + AWKWARD["invalid"])
    results = hchunk.evaluate(f"hf:{tiny[0]}", tmp_path / "a.txt", by="frequency,kind,position,noise,tokenization")
    (arm,) = results["arms"].values()
    for by in ("frequency", "kind", "position"):
        assert sum(part["contribution"] for part in arm["by"][by].values()) == pytest.approx(arm["bits_per_byte"])
    assert arm["by"]["tokenization"]["single bytes"]["bytes_per_unit"] == 1
    assert any(level["slips"] for level in arm["by"]["noise"].values())


def test_sharded_bfloat16_weights_from_the_hub_are_scored_in_float32(hub, tmp_path):
    folder, tokenizer = tmp_path / "upload", sentencepiece("BPE", metaspace=False)
    network = build(folder, tokenizer, "llama", bos_token_id=77)
    (folder / "model.safetensors").rename(folder / "unused.safetensors")
    network.bfloat16().save_pretrained(folder, max_shard_size="20KB")
    network = require("transformers", "hf").AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    edit(folder / "tokenizer_config.json", bos_token={"content": "<s>"})
    hub.add("ann/llama", folder)
    expected = loop(network, tokenizer.encode("ab a 学").ids, start=1)
    assert score("ann/llama", "ab a 学", tmp_path)[0] == pytest.approx(expected, rel=1e-5)
    assert sum("safetensors" in file for file in hub.fetched) == len([*folder.glob("model*")]) > 2


def test_a_lossy_tokenizer_is_used_only_where_it_loses_nothing(tiny, folder, tmp_path):
    saved(stock_bpe(normalizer=normalizers.NFC()), folder)
    assert score(folder, "e\u0301", tmp_path)[0] == score(tiny[0], "e\u0301", tmp_path)[0]

    saved(partial := stock_bpe(all_bytes=False), folder)
    assert score(folder, "the rat", tmp_path)[0] == pytest.approx(loop(tiny[1], partial.encode("the rat").ids))
    with pytest.raises(HchunkError, match="no token for b'Z'"):
        score(folder, "the Z", tmp_path)

    saved(stock_bpe(normalizer=normalizers.Lowercase()), folder)
    assert score(folder, "the", tmp_path)[0] == score(tiny[0], "the", tmp_path)[0]
    with pytest.raises(HchunkError, match=rf"hf:{folder}: its tokenizer loses bytes.*Lowercase"):
        score(folder, "The", tmp_path)


@pytest.mark.parametrize(("make", "text"), [(alphabet, "GATTACA"), (prefix_by_normalizer, " ab  a\n学")])
def test_a_tokenizer_that_spells_this_text_is_scored_with_its_own_ids(make, text, tiny, folder, tmp_path):
    saved(tokenizer := make(), folder)
    bits, _ = score(folder, text, tmp_path, by="tokenization")
    assert bits == pytest.approx(loop(tiny[1], tokenizer.encode(text).ids), rel=1e-5)


def test_a_model_needs_no_tokenizer_json_if_its_other_files_give_its_ids(tiny, folder, tmp_path):
    (folder / "tokenizer.json").unlink()
    tiny[2].model.save(str(folder))
    assert score(folder, "the rat", tmp_path)[0] == score(tiny[0], "the rat", tmp_path)[0]
    library = SentencePieceProcessor(str(sentencepiece_model(folder, byte_fallback=True, **VERBATIM)))
    edit(folder / "tokenizer_config.json", tokenizer_class="XGLMTokenizer")  # It renumbers the pieces.
    with pytest.raises(HchunkError, match=r"has no tokenizer\.json"):
        score(folder, "the rat", tmp_path)
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", bos_token="<s>")
    assert score(folder, "the rat", tmp_path)[0] == pytest.approx(loop(tiny[1], library.encode("the rat"), start=1))


def test_a_repository_with_no_tokenizer_json_gives_its_other_files_and_no_weights(hub, tmp_path):
    for name in ("pieces", "merges", "ranks"):
        (folder := tmp_path / "upload" / name).mkdir(parents=True)
        (folder / "model.safetensors").write_text("weights")
        hub.add(f"ann/{name}", folder)
    library = SentencePieceProcessor(str(sentencepiece_model(tmp_path / "upload/pieces")))
    (stock := stock_bpe()).model.save(str(tmp_path / "upload/merges"))
    tiktoken_file(tmp_path / "upload/ranks/a.tiktoken")
    for source in ("ann/pieces", "ann/pieces:tokenizer.model"):
        assert hchunk.load_tokenizer(source).encode(TEXT) == library.encode(TEXT)
    for source in ("ann/merges:vocab.json", "ann/merges"):
        assert hchunk.load_tokenizer(source).encode(TEXT) == stock.encode(TEXT).ids
    assert hchunk.load_tokenizer("ann/ranks#gpt2").encode("Z") == [ranks()[b"Z"]]
    assert "model.safetensors" not in hub.fetched


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("gemma3_text", {"head_dim": 8, "num_key_value_heads": 1}),
        ("mamba2", {"num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 4, "chunk_size": 8}),
        # transformers takes this for another architecture than its model_type says.
        ("mistral", {"num_key_value_heads": 1, "head_dim": 8, "sliding_window": 2, "layer_types": ["full_attention"]}),
    ],
)
def test_a_model_scores_as_in_stock_transformers(kind, keys, tmp_path):
    tokenizer, text = gemma(), "ab    a\n\n\t学  b "
    tokenizer.add_tokens([AddedToken(name, normalized=False) for name in ("▁▁", "\n\n", "\t", "学")])
    build(tmp_path / kind, tokenizer, kind, **keys)
    assert ("Infinity" in (tmp_path / kind / "config.json").read_text()) == (kind == "mamba2")
    network = require("transformers", "hf").AutoModelForCausalLM.from_pretrained(tmp_path / kind)
    assert {"▁▁", "\n\n", "\t", "学"} < set((stock := tokenizer.encode(text)).tokens)
    assert score(tmp_path / kind, text, tmp_path)[0] == pytest.approx(loop(network, stock.ids), rel=1e-5)


def test_whitespace_that_an_added_token_would_take_in_is_paid_for(tiny, folder, tmp_path):
    (tokenizer := stock_bpe()).add_tokens([AddedToken("<x>", lstrip=True, rstrip=True)])
    saved(tokenizer, folder)
    ids = [*tokenizer.encode("the  ").ids, tokenizer.token_to_id("<x>"), *tokenizer.encode("\n rat").ids]
    assert score(folder, "the  <x>\n rat", tmp_path)[0] == pytest.approx(loop(tiny[1], ids), rel=1e-5)


def test_an_added_token_that_the_model_lacks_is_spelled_with_other_tokens(tiny, folder, tmp_path):
    (tokenizer := stock_bpe()).add_tokens([f"<{number}>" for number in range(100)])
    saved(tokenizer, folder)
    assert tokenizer.token_to_id("<0>") < tiny[1].config.vocab_size <= tokenizer.token_to_id("<99>")
    ids = [tokenizer.token_to_id("<0>"), *tiny[2].encode("<99>").ids]
    assert score(folder, "<0><99>", tmp_path)[0] == pytest.approx(loop(tiny[1], ids), rel=1e-5)


def test_no_code_of_the_model_s_is_run_and_no_pickle_is_opened(hub, tiny, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("A pickle was opened."))
    (folder / "own.py").write_text("raise SystemExit")
    torch.save(tiny[1].state_dict(), folder / "adapter_model.bin")
    keys = {"auto_map": {"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B"}, "attn_implementation": "ann/kernel"}
    edit(folder / "config.json", transformers_weights="adapter_model.bin", **keys)
    assert score(folder, "the", tmp_path)[0] == score(tiny[0], "the", tmp_path)[0]
    assert not hub.requests
    assert not Pretrained.open(f"hf:{folder}").load(torch.device("cpu")).network.use_kernels

    (folder / "model.safetensors").unlink()
    with pytest.raises(HchunkError, match=r"no safetensors file model\.safetensors"):
        score(folder, "the", tmp_path)
    edit(folder / "model.safetensors.index.json", weight_map={"a": "adapter_model.bin"})
    with pytest.raises(HchunkError, match=r"no safetensors file adapter_model\.bin"):
        score(folder, "the", tmp_path)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "own"}, "never runs a model's own code"),
        ({"model_type": "t5"}, "not a causal model"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantized"),
        ({"bos_token_id": 50256, "eos_token_id": None}, "no start or end-of-text token"),
        ({"n_layer": 2}, "missing or misshapen"),
        ({"n_positions": 90}, "missing or misshapen"),
        ({"n_head": 3}, "cannot build it"),
        ({"n_embd": "wide"}, "config.json: "),
    ],
)
def test_a_config_that_would_give_a_wrong_number_is_refused(folder, tmp_path, keys, message):
    edit(folder / "config.json", **keys)
    with pytest.raises(HchunkError, match=f"^hf:{folder}: .*{message}"):
        score(folder, "the", tmp_path)


def test_an_encoder_is_refused(tmp_path):
    build(tmp_path / "bert", stock_bpe(), "bert", initializer_range=0.1)
    with pytest.raises(HchunkError, match="later tokens change its earlier predictions"):
        score(tmp_path / "bert", "the", tmp_path)


def test_other_mistakes_are_named(folder, tmp_path, monkeypatch):
    def refused(source, message, **keys):
        with pytest.raises(HchunkError, match=message):
            score(source, "the", tmp_path, **keys)

    refused(tmp_path / "gone", "no such folder")
    refused("", "no such folder")
    refused(tmp_path, "has no config.json")
    refused(STORED_RUN / "bpe", "hchunk's own")
    refused(folder, "context", context=4)
    refused(folder, "--report needs", report=tmp_path / "report")
    weights = load_file(folder / "model.safetensors")
    save_file({key: weight * torch.nan for key, weight in weights.items()}, folder / "model.safetensors")
    refused(folder, "not finite")
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    refused(folder, "model.safetensors cannot be read")
    (folder / "tokenizer.json").unlink()
    refused(folder, "has no tokenizer.json")
    monkeypatch.setitem(sys.modules, "transformers", None)
    refused(folder, r"pip install 'hchunk\[hf\]'")
