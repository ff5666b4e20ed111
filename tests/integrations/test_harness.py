import json
import math
import shutil
import sys
from functools import partial
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import yaml

import hchunk
from hchunk.model.sequences import pack
from hchunk.runs.stored.text import training_text
from tests.helpers import STORED_RUN, prose, write_jsonl

QUESTIONS = [{"text": prose(seed, 4)[:-2], "choices": ["no", "the end", "学"], "gold": seed % 3} for seed in range(6)]
DOCUMENTS = [prose(seed, 40) for seed in range(3)]


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    """Three local tasks, one for each type of request."""
    import lm_eval.tasks

    # Listing the harness's own tasks, and the machine's packages, would take most of the time.
    monkeypatch.setattr(lm_eval.tasks, "TaskManager", partial(lm_eval.tasks.TaskManager, include_defaults=False))
    monkeypatch.setattr("torch.utils.collect_env.get_pretty_env_info", str)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # Else the harness would set it for all later tests.
    (tmp_path / "questions.jsonl").write_text("".join(json.dumps(question) + "\n" for question in QUESTIONS))
    write_jsonl(tmp_path / "documents.jsonl", DOCUMENTS)
    kinds = {
        "choose": ("multiple_choice", "acc", {"doc_to_choice": "choices", "doc_to_target": "gold"}),
        "read": ("loglikelihood_rolling", "bits_per_byte", {"doc_to_text": "", "doc_to_target": "text"}),
        "write": ("generate_until", "exact_match", {"generation_kwargs": {"until": ["Q"], "max_gen_toks": 3}}),
    }
    for name, (kind, metric, keys) in kinds.items():
        file = tmp_path / ("documents.jsonl" if name == "read" else "questions.jsonl")
        data = {"data_files": {"test": str(file)}, "cache_dir": str(tmp_path / "cache")}
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        task |= {"output_type": kind, "doc_to_text": "text", "doc_to_target": "text"}
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(task | keys | {"metric_list": [{"metric": metric}]}))
    return tmp_path


@pytest.mark.parametrize("arm", ["hnet", pytest.param("bpe", marks=pytest.mark.slow)])
def test_the_harness_runs_all_three_types_of_request(tasks, arm, cli):
    options = ["--include_path", tasks, "--tasks", "choose,read,write", "-o", tasks / "out", "--log_samples"]
    done = cli("harness", STORED_RUN / arm, "--device", "cpu", *options)
    assert done.exit_code == 0, done.stderr
    results = json.loads(next(tasks.glob("out/*/results_*.json")).read_text())["results"]
    model = hchunk.load(STORED_RUN / arm)

    scored = hchunk.evaluate(STORED_RUN / arm, tasks / "documents.jsonl")["arms"][arm]["bits_per_byte"]
    assert results["read"]["bits_per_byte,none"] == pytest.approx(scored)
    assert f"{scored:.4f}" in done.stdout

    def cost(question, choice):
        return model.score(f"{question['text']} {choice}").bits.sum()

    right = [
        min(question["choices"], key=partial(cost, question)) == question["choices"][question["gold"]]
        for question in QUESTIONS
    ]
    assert results["choose"]["acc,none"] == pytest.approx(sum(right) / len(right))
    for sample in map(json.loads, next(tasks.glob("out/*/samples_choose*")).read_text().splitlines()):
        a, b = (float(log_p) for log_p, _ in sample["filtered_resps"][:2])
        assert (a - b) / math.log(2) == pytest.approx(
            cost(sample["doc"], "the end") - cost(sample["doc"], "no"), abs=1e-3
        )

    written = next(tasks.glob("out/*/samples_write*")).read_text().splitlines()
    expected = [model.generate(question["text"], 12, temperature=0, stop="Q").decode() for question in QUESTIONS]
    assert [json.loads(line)["filtered_resps"][0] for line in written] == expected
    assert any(expected)


def test_a_runs_arms_get_the_scores_that_each_gets_alone(tasks, cli):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    from hchunk.harness import HchunkLM

    names = ["choose", "read", "write"]
    done = cli("harness", STORED_RUN, "--include_path", tasks, "--tasks", ",".join(names), "--json", "--device", "cpu")
    assert done.exit_code == 0, done.stderr
    verdict = json.loads(done.stdout)
    lm, manager = HchunkLM(STORED_RUN / "hnet", device="cpu"), TaskManager(include_path=str(tasks))
    alone = simple_evaluate(lm, tasks=names, task_manager=manager, bootstrap_iters=0)["results"]
    assert [row["task"] for row in verdict["tasks"]] == names
    for row in verdict["tasks"]:
        assert row["scores"]["hnet"] == pytest.approx(alone[row["task"]][f"{row['metric']},none"])
        (pair,) = row["comparisons"]
        assert pair["difference"] == pytest.approx(row["scores"][pair["a"]] - row["scores"][pair["b"]])
    assert verdict["tasks"][0]["chance"] == pytest.approx(1 / 3)
    assert verdict["winner"] is None
    assert "cannot check that these models were trained alike" in verdict["withheld"][0]  # Its corpus is gone.


def test_items_that_were_trained_on_are_left_out_and_unfair_arms_get_no_verdict(tasks, run):
    from hchunk.harness import compare

    trained = [window.decode() for window in training_text(run / "hnet").sample(200) if len(window) > 50][:1]
    write_jsonl(tasks / "documents.jsonl", [*trained, "Quite another text, which no model has read so far."])
    converted = STORED_RUN.with_name("format-6-converted") / "official"
    verdict = compare([run / "hnet", converted], "read", include_path=tasks, device="cpu")
    assert verdict.tasks[0].count == 1
    assert "50.0% of read's items are in the training text" in verdict.warnings[-1]
    assert repr(verdict).startswith("No verdict: official was converted")


def test_a_byte_arm_that_wins_on_tasks_without_a_rival_gets_no_verdict(tasks, run, monkeypatch):
    from hchunk import harness

    judge = harness.judge_tasks
    monkeypatch.setattr(harness, "_unfairness", lambda *_: [])
    for ahead, winner in (("hnet", None), ("bpe", "bpe")):
        monkeypatch.setattr(harness, "judge_tasks", lambda *given, ahead=ahead: judge(*given).replace(winner=ahead))
        verdict = harness.compare(run, "choose", include_path=tasks, limit=1, device="cpu")
        assert verdict.winner == winner
        assert repr(verdict).startswith("No verdict: hnet is ahead, but met no Unigram") == (winner is None)


def test_tasks_do_not_choose_among_an_arms_settings(tasks, run):
    from hchunk.harness import compare

    other = shutil.copytree(run, tasks / "other")
    config = yaml.safe_load((other / "config.yaml").read_text())
    config["training"]["clip"] = 0.123
    (other / "config.yaml").write_text(yaml.safe_dump(config))
    verdict = compare([run / "bpe", other / "bpe"], "choose", include_path=tasks, limit=1, device="cpu")
    assert "bpe has several settings" in verdict.withheld[0]


def test_each_request_generates_by_its_own_settings(caplog):
    from lm_eval.api.registry import get_model

    from hchunk.harness import HchunkLM

    assert get_model("hchunk") is HchunkLM
    assert get_model("dummy")
    lm, model = HchunkLM(STORED_RUN / "hnet", batch_size="2"), hchunk.load(STORED_RUN / "hnet")
    long = prose(1, 50)
    short, full = (model.generate(prompt, 20, temperature=0).decode() for prompt in ("a", long))
    requests = [
        ("a", {"max_gen_toks": 5}),
        (long, {"until": ["", full[2:4]], "max_new_tokens": 5}),
        ("a", {"max_gen_toks": 1, "until": "\0", "num_beams": 4}),
        (long, {"max_gen_toks": 5}),
        ("a", {"max_gen_toks": 5}),
        ("a", {"max_gen_toks": 5, "do_sample": True, "temperature": 5, "top_k": 1}),
        *[("a", {"max_gen_toks": 5, "do_sample": True, "top_k": 0})] * 3,
    ]
    found = lm.generate_until([SimpleNamespace(args=request) for request in requests])
    assert found[:6] == [short, full.partition(full[2:4])[0], short[:4], full, short, short]
    assert len(set(found[6:])) == 3
    assert "no effect: num_beams" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([STORED_RUN / "hnet", "--tasks", "nonesuch"], "Tasks not found: nonesuch"),
        ([STORED_RUN / "hnet", "--tasks", "read", "--model=hf"], "hchunk sets that itself"),
        ([STORED_RUN / "gone", "--tasks", "read"], "no such folder"),
        (["--tasks", "read"], "Name a run or a model"),
        ([STORED_RUN, "--tasks", "nonesuch"], "Tasks not found: nonesuch"),
        ([STORED_RUN, "--tasks", "read", "--use_cache", "answers"], "--use_cache: a comparison does not take this"),
        ([STORED_RUN, "--tasks", "read", "--limit", "0"], "--limit must be above 0"),
    ],
)
def test_a_mistake_gets_one_message(tasks, arguments, message, cli):
    done = cli("harness", *arguments)
    assert done.exit_code == 2
    assert message in done.stderr


def test_a_missing_extra_is_named(monkeypatch, cli):
    monkeypatch.delitem(sys.modules, "hchunk.harness", raising=False)
    monkeypatch.setitem(sys.modules, "lm_eval.models", None)
    assert "pip install 'hchunk[harness]'" in cli("harness", STORED_RUN / "hnet", "--tasks", "read").stderr


@pytest.mark.slow
def test_the_harness_takes_a_converted_official_model(tasks, cli):
    model = STORED_RUN.with_name("format-6-converted") / "official"
    done = cli("harness", model, "--device", "cpu", "--include_path", tasks, "--tasks", "choose,read,write")
    scored = hchunk.evaluate(model, tasks / "documents.jsonl").arms["official"].bits_per_byte
    assert (done.exit_code, f"{scored:.4f}" in done.stdout) == (0, True), done.stderr


@pytest.mark.parametrize("arm", ["hnet", "bpe"])
@pytest.mark.parametrize(
    "keys",
    [{}, *(pytest.param(keys, marks=pytest.mark.slow) for keys in ({"batch_size": 3}, {"add_bos_token": False}))],
    ids=str,
)
def test_the_harnesss_own_model_type_gives_our_numbers(arm, keys, tmp_path):
    from lm_eval.models.huggingface import HFLM

    import hchunk.hf

    ours = hchunk.load(STORED_RUN / arm, device="cpu")
    theirs = HFLM(str(hchunk.convert(STORED_RUN / arm, to="transformers", out=tmp_path)), device="cpu", **keys)
    context = ours.module.context

    def ask(method, *requests):
        return method([SimpleNamespace(args=request) for request in requests])

    def log_p(text):
        return -ours.score(text).bits.sum() * math.log(2)

    texts = ["x", "渡船", prose(0, 5), prose(1, 99).encode()[:context].decode(errors="ignore"), prose(2, 400)]
    *short, long = ask(theirs.loglikelihood_rolling, *zip(texts))
    assert short == pytest.approx([log_p(text) for text in texts[:-1]], rel=1e-5)
    assert long == pytest.approx(log_p(texts[-1]), rel=0.05)  # The harness cuts its own windows.
    pairs = [("", "no end"), ("the", " end"), ("at the end", " 学")]
    expected = [log_p(before + after) - log_p(before) for before, after in pairs]
    assert [found for found, _ in ask(theirs.loglikelihood, *pairs)] == pytest.approx(expected, rel=1e-4)

    def greedy(prompt):
        (ids,) = ours._inner.tokenizer.encode([prompt.encode()])
        for _ in range(4):
            ids = np.append(ids, ours.module(pack([ids], read_last=True)).logits[-1].argmax())
        return ours._inner.tokenizer.decode(ids[-4:]).decode(errors="replace")

    prompts = ["the", prose(3, 4)]
    written = ask(theirs.generate_until, *((prompt, {"until": ["Q"], "max_gen_toks": 4}) for prompt in prompts))
    assert written == [greedy(prompt) for prompt in prompts]
