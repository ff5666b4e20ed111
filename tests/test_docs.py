"""The docs' links lead somewhere, their commands and configs are valid, and their examples run."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest
import typer
from typer.main import get_command

import hchunk
from hchunk.cli import app
from hchunk.cli.bench import is_config
from hchunk.config.resolve import resolve
from hchunk.runs.continuing import named_run
from hchunk.sweeps.points import choices
from tests.helpers import ROOT, prose

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "kernels/README.md", *sorted(DOCS.glob("*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# The commands that take a config, each with the one that it takes if none is named.
DEFAULT_CONFIGS = dict.fromkeys(["train", "plan", "prepare", "sweep"]) | {
    "study": "auto",
    "check": "quickstart",
    "bench": "quickstart",
}
TINY_BUDGET = "1e9"  # FLOPs for a few steps of `quickstart`

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    return [code for found, code in CODE_BLOCK.findall(page.read_text(encoding="utf-8")) if found == language]


def outside_blocks(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def inline_code(page):
    return re.findall(r"`([^`]+)`", outside_blocks(page))


def shell_lines(page):
    return "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()


def anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", outside_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Yield the file and the anchor of each relative link or image."""
    for target in re.findall(r"\]\(([^)\s]+)\)", outside_blocks(page)):
        if "://" not in target:
            name, _, anchor = target.partition("#")
            yield (page.parent / name).resolve() if name else page, anchor


def broken_links(page):
    return [
        (file.name, anchor)
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


def commands(lines):
    """Yield the arguments of each `hchunk` command among the lines."""
    for line in lines:
        words = shlex.split(line, comments=True) if "hchunk " in line else []
        if "hchunk" in words:
            yield words[words.index("hchunk") + 1 : words.index("|") if "|" in words else None]


def subcommand(arguments):
    """Return the name of the command that the arguments call, the command itself, and its own arguments."""
    command, names, rest = get_command(app), [], list(arguments)
    while hasattr(command, "commands") and rest and not rest[0].startswith("-"):
        names.append(rest.pop(0))
        assert names[-1] in command.commands, f"hchunk has no command {' '.join(names)}"
        command = command.commands[names[-1]]
    return " ".join(names), command, rest


def check_command(arguments):
    """Parse a whole command as hchunk does, and resolve its config with the overrides of each point."""
    name, command, rest = subcommand(arguments)
    given = command.make_context(name, rest).params
    if name not in DEFAULT_CONFIGS:
        return
    positional = [given[parameter.name] for parameter in command.params if parameter.param_type_name == "argument"]
    words = [word for value in positional for word in ([value] if isinstance(value, str) else value or ())]
    config = words.pop(0) if words and "=" not in words[0] else DEFAULT_CONFIGS[name]
    if name == "bench" and not is_config(config):
        return
    if name == "sweep":
        check_sweep(config, words, given["trials"])
    else:
        run = named_run(config) if name in ("train", "plan") else None
        resolve(run.path / "config.yaml" if run else config, words)


def check_sweep(config, grid, trials=None):
    for point in choices(grid, trials):
        resolve(config, point.overrides)


def check_inline(code):
    """Check the flags of a command in a sentence, which may be incomplete, or resolve overrides against `auto`."""
    for arguments in commands([code]):
        _, command, rest = subcommand(arguments)
        flags = {"--help", *(flag for parameter in command.params for flag in parameter.opts)}
        assert {word for word in rest if word.startswith("--")} <= flags
    if (key := re.match(r"'?(\w+)[\w.*-]*=.", code)) and key[1] in {
        "size",
        "parameters",
        *resolve("auto", []).model_dump(),
    }:
        check_sweep("auto", shlex.split(code.replace("cuda:N", "cuda:0")))


def check_yaml(text):
    """A block is a file of trials, a whole config, or a config's `data` alone."""
    file = Path("block.yaml")
    if text.startswith("- "):
        file.write_text(text)
        check_sweep("small", [], file)
    else:
        file.write_text(text if "arms:" in text else text + "flops: 1e12\narms: {plain: {layout: [T1], width: 8}}\n")
        resolve(file, [])


@pytest.fixture
def checkout(tmp_path, monkeypatch, run):
    """The working directory of a reader who has a checkout, and a finished run in runs/first and runs/books."""
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")
    shutil.copytree(run, tmp_path / "runs/first")
    (tmp_path / "runs/books").symlink_to("first")
    monkeypatch.chdir(tmp_path)


@every_page
def test_links_and_anchors_resolve(page):
    assert broken_links(page) == []


def test_the_readme_lists_every_page_and_every_image_is_used():
    assert set(DOCS.glob("*.md")) <= {file for file, _ in links(ROOT / "README.md")}
    assert set(DOCS.glob("[!._]*")) <= {file for page in PAGES for file, _ in links(page)}


@every_page
@pytest.mark.usefixtures("checkout")
def test_commands_parse_and_their_configs_resolve(page):
    for arguments in commands(shell_lines(page)):
        check_command(arguments)
    for text in blocks(page, "yaml"):
        check_yaml(text)
    for code in inline_code(page):
        check_inline(code)


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `real` heading\n[fine](#a-real-heading), [no heading](page.md#other), ![no file](gone.png)\n")
    assert broken_links(page) == [("page.md", "other"), ("gone.png", "")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("`hchunk trian`", "no command trian"),
        ("`hchunk eval --ouch`", "--ouch"),
        ("`'arms.*.copy_orders=[]'` turns copying off.", r"arms\.\*"),
        ("```sh\nhchunk train auto 'arms.*.copy_orders=[]' --out runs\n```", r"arms\.\*"),
        ("```sh\ntorchrun -m hchunk train small \\\n  --out runs --ouch  # --comment\n```", "--ouch"),
        ("```sh\nhchunk train small | head --out runs\n```", "Missing.*out"),
        ("```sh\nhchunk study --hours many --out runs\n```", "not a valid float|valid number"),
        ("```sh\nhchunk study flop=1e12 --hours 1 --out runs\n```", "flop"),
        ("```sh\nhchunk sweep auto arms.hnet.chunker.pooling=mean,least --out runs\n```", "least"),
        ("```yaml\ndata: {trian: corpus/}\n```", "trian"),
    ],
)
def test_a_wrong_command_or_config_is_found(tmp_path, monkeypatch, text, message):
    monkeypatch.chdir(tmp_path)
    (page := tmp_path / "page.md").write_text(text)
    usage_error = typer.BadParameter.__base__  # typer does not export this class.
    with pytest.raises((AssertionError, hchunk.HchunkError, usage_error), match=message):
        test_commands_parse_and_their_configs_resolve(page)


@pytest.fixture
def run_hchunk(cli):
    """Runs a command that must succeed, and returns what it printed."""

    def run(arguments):
        result = cli(*arguments)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


def with_tiny_budget(code):
    return re.sub(r'(flops=|"flops": )[\d.e]+', rf"\g<1>{TINY_BUDGET}", code)


def run_snippets(page, **names):
    for code in blocks(page, "python"):
        exec(compile(with_tiny_budget(code), str(page), "exec"), names)
    return names


@pytest.mark.usefixtures("no_plots")
@pytest.mark.end_to_end
def test_the_tutorial_runs(tmp_path, monkeypatch, run_hchunk):
    """The study only makes its plan, since its smallest ladder has dozens of runs."""
    monkeypatch.chdir(tmp_path)
    for folder, seeds in {"books": range(40), "test": range(40, 52)}.items():
        Path(folder).mkdir()
        for seed in seeds:
            Path(folder, f"{seed}.txt").write_text(prose(seed))
    # A folder of this name takes the place of the tokenizer on the Hub.
    Path("openai-community/gpt2").mkdir(parents=True)
    hchunk.train_tokenizer("books", ["vocab_size=400"], out="openai-community/gpt2/tokenizer.json")

    printed = ""
    for line in shell_lines(DOCS / "tutorial.md"):
        line = re.sub(r"flops=(\d)e\d+", r"flops=\1e9", line)  # A continued run's budget stays the larger.
        if arguments := next(commands([line]), None):
            printed += run_hchunk(arguments + ["--plan"] * (arguments[0] == "study"))
        else:
            subprocess.run(line.replace("python examples", f"{sys.executable} {ROOT}/examples"), shell=True, check=True)

    for run in "books", "further":
        arms = json.loads(Path("runs", run, "results.json").read_text())["arms"]
        assert list(arms)[:4] == ["bpe", "hnet", "unigram", "stride"]
    for phrase in (
        "The run is finished",
        "part of the network",
        "ms to read a prompt",
        "exact",
    ):
        assert phrase in printed
    assert "your tokens" in printed
    assert Path("line.txt").read_text() in printed.replace("¦", "")
    exported = pyarrow.parquet.read_table("chunks.parquet")["chunks"].to_pylist()
    assert {"".join(stages[0]) for stages in exported} == {prose(seed) for seed in range(40)}
    assert Path("line.html").exists()


def test_every_page_s_python_is_run():
    """tests/test_nn.py runs that of layers.md, tests/test_plugins.py that of extending.md, and this file the rest."""
    with_python = {page.name for page in PAGES if blocks(page, "python")}
    assert with_python == {"python.md", "ecosystem.md", "layers.md", "extending.md"}


@pytest.mark.usefixtures("no_figures", "inline_workers")
@pytest.mark.end_to_end
def test_the_python_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_snippets(DOCS / "python.md", texts=[prose(seed) for seed in range(40)])
    assert names["score"].ends[-1] == len("bytes, or a str")
    assert len(names["new"]) == 200
    assert sum(names["p"]) == pytest.approx(1, abs=1e-4)
    assert {point["error"] for point in json.loads(Path("runs/grid/sweep.json").read_text())["points"]} == {None}


def test_the_transformers_example_runs(tmp_path, monkeypatch, capsys, run, run_hchunk):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "runs/mine")
    page = DOCS / "ecosystem.md"
    run_hchunk(next(arguments for arguments in commands(shell_lines(page)) if "transformers" in arguments))
    model = run_snippets(page)["model"]
    assert "The ferry left at" in capsys.readouterr().out
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert trained
    assert all("lora" in name for name in trained)
