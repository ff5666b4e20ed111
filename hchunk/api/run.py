"""A whole run: plan it, train each arm, compare them, and write the results."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hchunk.api.arguments import listed
from hchunk.api.preparation import plan_run
from hchunk.api.results import write_results
from hchunk.api.run_folder import check_free, claimed
from hchunk.config_file import read_config
from hchunk.files import PathLike
from hchunk.models.devices import pick_device
from hchunk.models.folder import is_model
from hchunk.training.loop import train_arm

log = logging.getLogger("hchunk")


def train(config: PathLike, overrides: Iterable[str] = (), *, out: PathLike) -> dict[str, Any]:
    """Train every arm into the folder `out`, and return what its results.json holds.

    `config` is a preset's name or a YAML file, and each override is "KEY=VALUE". An unfinished run is resumed.
    Progress goes to the logger "hchunk".
    """
    settings, out = read_config(config, listed(overrides)), Path(out)
    device = pick_device(settings.device)
    check_free(out)
    planned = plan_run(settings, out)
    for warning in planned.summary()["warnings"]:
        log.warning("%s", warning)
    with claimed(out, planned):
        for name in planned.arms:
            if not is_model(out / name):
                train_arm(planned, name, out / name)
        return write_results(planned, out, device)
