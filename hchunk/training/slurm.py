"""Where the tasks of one `srun` meet."""

import os
import re

from lightning_fabric.plugins.environments.slurm import SLURMEnvironment

PORTS = range(15_000, 30_000)  # Under those that Linux gives to outgoing connections.
PORTS_PER_JOB = 101  # Keeps the first steps of neighbouring jobs apart. It is prime, so jobs use the whole range.


class SlurmStep(SLURMEnvironment):
    """Fabric's ranks, with the step's address and port. Fabric takes the job's, which all of its steps share."""

    def __init__(self) -> None:
        """Fabric's insists on --ntasks-per-node, to work out ranks that are taken straight from SLURM here."""

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR") or _first_node(os.environ["SLURM_STEP_NODELIST"])

    @property
    def main_port(self) -> int:
        if chosen := os.environ.get("MASTER_PORT"):
            return int(chosen)
        if reserved := re.search(r"\d+", os.environ.get("SLURM_STEP_RESV_PORTS", "")):
            return int(reserved[0])
        job, step = int(os.environ["SLURM_JOB_ID"]), int(os.environ["SLURM_STEP_ID"])
        return PORTS[(job * PORTS_PER_JOB + step) % len(PORTS)]


def _first_node(nodes: str) -> str:
    """`rack[2-3]-gpu[05,08],login` -> `rack2-gpu05`. Fabric's parser misreads some lists with two pairs of brackets."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
