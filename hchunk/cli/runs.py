"""The commands that plan, prepare and train a run."""

import textwrap
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import hchunk
from hchunk.cli import terminal
from hchunk.cli.evaluate import show_results
from hchunk.cli.options import Config, Json, Overrides, Plugins
from hchunk.report.tables import corpus_table, mixture_table, table
from hchunk.text import duration, printable, size

app = typer.Typer()


@app.command()
def train(
    config: Config,
    out: Annotated[Path, Option(help="The run's folder. A run in it is resumed, or gains the new arms.")],
    overrides: Overrides = None,
    plugin: Plugins = None,
) -> None:
    """Train every arm to the same FLOPs, and compare them."""
    with terminal.session(plugin):
        results = hchunk.train(config, overrides or (), out=out)
    if not results:  # Of several processes, only the first has them.
        return
    show_results(results, results.mixture or [])
    for name, arm in results.arms.items():
        print(f"\nHeld-out text, as {name} cuts it:\n{textwrap.indent(arm.sample, '    ')}")
    print(f"\nReport: {printable(str(out / 'report.html'))}")


@app.command()
def plan(
    config: Config,
    overrides: Overrides = None,
    timed: Annotated[bool, Option(help="Time a few steps, for the expected time and memory on this machine.")] = True,
    as_json: Json = False,
    plugin: Plugins = None,
) -> None:
    """Show sizes, FLOPs per byte, steps, epochs, time and memory, with no training."""
    with terminal.session(plugin):
        summary = hchunk.plan(config, overrides or (), timed=timed)
    if as_json:
        terminal.show_json(summary)
        return
    terminal.show_table(table(summary.arms))
    terminal.show_table(mixture_table(summary.mixture))
    splits = ", ".join(f"{name} {size(split.bytes)}" for name, split in summary.corpus.splits.items())
    lines = [f"Each arm spends {summary.flops:.3g} FLOPs. Corpus: {splits}."]
    if summary.seconds_estimated and summary.peak_memory:
        lines.append(
            f"Expect about {duration(summary.seconds_estimated)} in all, and {size(summary.peak_memory)} of memory."
        )
    terminal.show_lines([*lines, *(summary.notes or ())], summary.warnings)


@app.command()
def prepare(config: Config, overrides: Overrides = None, as_json: Json = False, plugin: Plugins = None) -> None:
    """Cache a run's windows, tokenizers, ids and n-grams, with no GPU.

    The cache is the folder HCHUNK_CACHE, else ~/.cache/hchunk. HCHUNK_WORKERS is the number of processes.
    """
    with terminal.session(plugin):
        summary = hchunk.prepare(config, overrides or ())
    if as_json:
        terminal.show_json(summary)
        return
    terminal.show_table(corpus_table(summary.corpus, summary.overlap))
    terminal.show_table(mixture_table(summary.mixture))
    terminal.show_lines([f"Corpus {summary.hash[:16]} is ready in {summary.cache}."], summary.warnings)
