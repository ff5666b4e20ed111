"""Results and plans as tables and sentences, the same in the terminal and in the report."""

from collections.abc import Callable
from typing import Any


def _millions(count: int) -> str:
    return f"{count / 1e6:,.2f}M"


def size(count: int) -> str:
    scale, unit = next(((10**p, unit) for p, unit in ((9, "GB"), (6, "MB")) if count >= 10**p), (1000, "kB"))
    return f"{count / scale:,.1f} {unit}"


ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "bits_per_byte": ("bits per byte", "{:.4f}".format),
    "bytes_scored": ("bytes scored", "{:,}".format),
    "layout": ("layout", str),
    "bytes_per_unit": ("bytes per unit", "{:.2f}".format),
    "target_bytes_per_unit": ("its target", "{:.2f}".format),
    "bpe_agreement": ("starts shared with BPE (F1)", "{:.2f}".format),
    "vocab_size": ("vocabulary", "{:,}".format),
    "parameters": ("parameters", _millions),
    "embedding_parameters": ("of which embeddings", _millions),
    "flops_per_byte": ("training FLOPs per byte", "{:.3e}".format),
    "mismatch": ("against the first arm", "{:+.1%}".format),
    "flops": ("FLOPs spent", "{:.3e}".format),
    "steps": ("steps", "{:,}".format),
    "bytes_trained": ("text read", size),
    "epochs": ("epochs", "{:,.2f}".format),
    "seconds": ("seconds", "{:,.1f}".format),
}


def table(arms: dict[str, dict[str, Any]]) -> list[list[str]]:
    """A header, then a row for each figure that some arm has. Arms are the columns."""
    rows = [["", *arms]]
    for key, (label, show) in ROWS.items():
        values = [arm.get(key) for arm in arms.values()]
        if any(value is not None for value in values):
            rows.append([label, *("" if value is None else show(value) for value in values)])
    return rows


def verdicts(results: dict[str, Any]) -> list[str]:
    return [_verdict(comparison, results["arms"]) for comparison in results["comparisons"]]


def _verdict(comparison: dict[str, Any], arms: dict[str, Any]) -> str:
    a, b, difference, low, high = (comparison[key] for key in ("a", "b", "difference", "low", "high"))
    if low is None or low <= 0 <= high:
        lead = f"There is no clear difference between {a} and {b}"
    else:
        lead = f"{b} is better than {a}" if difference > 0 else f"{a} is better than {b}"
    share = f" ({difference / baseline:+.1%})" if (baseline := arms[b]["bits_per_byte"]) else ""
    interval = (
        "from too little text for an interval"
        if low is None
        else f"with a 95% interval of {low:+.4f} to {high:+.4f} that covers the {comparison['covers']} alone, not seeds"
    )
    return f"{lead}: {a} - {b} = {difference:+.4f} bits a byte{share}, {interval}."
