"""The benchmark's figures as tables."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hchunk.report.tables import ROWS, Records, table

if TYPE_CHECKING:
    from hchunk.bench.results import Benchmark
from hchunk.support.text import size

_ARMS: Records = {
    **{key: ROWS[key] for key in ("layout", "bytes_per_unit", "steps")},
    "steps_redone": ("of which redone", str),
    "step_ms": ("ms a step", "{:,.1f}".format),
    "optimizer_ms": ("of which optimiser", "{:,.1f}".format),
    "bytes_per_second": ("text a second", size),
    "flops_per_second": ("FLOP/s", "{:.3e}".format),
    "share_of_peak": ("share of peak", "{:.1%}".format),
    "time_over_first": ("time for the same FLOPs, over the first arm's", "{:.2f}".format),
    "dense_flops_per_second": ("FLOP/s of a plain dense Transformer", "{:.3e}".format),
    "speed_over_dense": ("speed over that", "{:.2f}".format),
    "chunking_share": ("route, pool and spread in a step", "{:.1%}".format),
    "peak_memory": ("peak memory", size),
    "memory_over_first": ("over the first arm's", "{:.2f}".format),
    "reserved_memory": ("memory held from the driver", size),
    "first_step_seconds": ("seconds to the first step", "{:,.1f}".format),
}
_GENERATION: Records = {
    **{f"generated_per_second_{size}": (f"bytes a second, batch {size}", "{:,.0f}".format) for size in (1, 32)},
    **{
        f"generation_late_over_early_{size}": (f"cost at a window's end over its start, batch {size}", "{:.2f}".format)
        for size in (1, 32)
    },
}
_BASELINES = {"eager": "eager reference", "compiled": "compiled reference", "peer": "mamba-ssm", "copy": "plain copy"}
_KERNELS: Records = {
    "kernel_ms": ("kernel, ms", "{:.3f}".format),
    **{f"{key}_ms": (f"{name}, ms", "{:.3f}".format) for key, name in _BASELINES.items()},
    **{f"speed_over_{key}": (f"speed over {name}", "{:.3f}".format) for key, name in _BASELINES.items()},
    "error": ("error", "{:.0e}".format),
}


def sections(figures: Benchmark) -> list[tuple[str, list[list[str]]]]:
    """A heading and a table for each of: steps, generation, kernels, and every arm's profile."""
    hardware, shape = figures.hardware, figures.kernel_shape
    steps = (
        f"Steps of {figures.config} on {hardware.device} ({hardware.threads} threads), "
        f"{hardware.precision}, on the {hardware.path} path. "
        f"Peak: {hardware.peak_flops:.3g} FLOP/s ({hardware.peak_source})."
    )
    kernels = f"Forward and backward at {shape.positions:,} positions of width {shape.width:,}."
    if hardware.kernels != "triton":
        form = "compiled" if hardware.path == "compiled" else "eager"
        kernels += f" No Triton kernel runs here. With no kernel, the speeds are the {form} reference's."
    profiles = [
        (
            f"Where {name}'s step goes.",
            [["", "share"], *([key, f"{share:.1%}"] for key, share in arm.profile.items())],
        )
        for name, arm in figures.arms.items()
    ]
    generation = "Generation, one byte or token a step.", table(figures.arms, _GENERATION)
    return [
        (steps, table(figures.arms, _ARMS)),
        generation,
        (kernels, table(figures.kernels, _KERNELS)),
        *profiles,
    ]
