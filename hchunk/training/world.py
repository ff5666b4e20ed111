"""The processes that train together: one, or those that torchrun or SLURM's srun started.

Where the tasks of one `srun` meet.
"""

import hashlib
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as distributed
from lightning_fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning_fabric.plugins.environments.slurm import SLURMEnvironment
from lightning_fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from numpy.typing import ArrayLike

from hchunk.config import RunConfig
from hchunk.errors import HchunkError
from hchunk.evaluation.scoring import Floats
from hchunk.model.devices import pick_device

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


log = logging.getLogger("hchunk")

TIMEOUT = timedelta(minutes=30)  # How long a process waits for the others.


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    sharded: bool = False

    @property
    def leads(self) -> bool:
        """Only the leader writes to the run's folder."""
        return self.rank == 0

    def gather(self, values: ArrayLike) -> Floats:
        """[n] -> [processes, n]. Every process must call it, as with the methods below."""
        table = np.zeros((self.size, np.size(values)))
        table[self.rank] = values
        if self.size == 1:
            return table
        summed = torch.from_numpy(table).to(self.device)
        distributed.all_reduce(summed)
        return summed.cpu().numpy()

    def agree(self, value: object, otherwise: str) -> None:
        digest = int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:6])
        if (self.gather([digest]) != digest).any():
            raise HchunkError(otherwise)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails in one process, it fails in all, so that none is left waiting."""
        try:
            yield
        except Exception:
            self.gather([True])
            raise
        if (failed := self.gather([False])).any():
            raise HchunkError(f"Stopped, because process {failed.argmax()} failed. Its own message says why.")


def find_world(config: RunConfig) -> tuple[World, ClusterEnvironment | None]:
    """Find this process's rank and device, without waiting for the others."""
    cluster = _cluster(config.strategy)
    device = pick_device(config.device)
    if cluster is None:
        return World(device), None
    if device.type == "mps":
        raise HchunkError('device: "mps" takes only one process.')
    if device.type == "cuda":
        if ":" in config.device:
            raise HchunkError(f'device: "{config.device}" would put every process on one GPU. Use auto or cuda.')
        # A launcher may show each process all of the node's GPUs, or only its own.
        device = torch.device("cuda", cluster.local_rank() % torch.cuda.device_count())
    return World(device, cluster.global_rank(), cluster.world_size(), config.strategy == "fsdp"), cluster


def _cluster(strategy: str) -> ClusterEnvironment | None:
    cluster: ClusterEnvironment | None = None
    if strategy != "single" and TorchElasticEnvironment.detect():
        cluster = TorchElasticEnvironment()
    # SLURM_NTASKS is what the job may use. Only this variable says that srun really started the other tasks,
    # and even then they may be runs of their own, so they join only when asked to.
    elif strategy in ("ddp", "fsdp") and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        cluster = SlurmStep()
    if cluster and cluster.world_size() > 1:
        return cluster
    if strategy in ("ddp", "fsdp"):
        log.warning("strategy: %s has only this one process. Start several with torchrun or srun.", strategy)
    return None


@contextmanager
def joined(world: World, cluster: ClusterEnvironment | None) -> Iterator[None]:
    """Connect the processes for the block, unless the caller has. Fabric's strategies would also disconnect at exit."""
    ours = cluster is not None and not distributed.is_initialized()
    gpu = world.device if world.device.type == "cuda" else None
    with torch.cuda.device(gpu or -1):
        if cluster is not None and ours:
            os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
            distributed.init_process_group(
                "nccl" if gpu else "gloo", rank=world.rank, world_size=world.size, timeout=TIMEOUT, device_id=gpu
            )
        yield
    # Not after a failure, here or at exit: it could wait for a process that is in the middle of a step.
    if ours:
        distributed.destroy_process_group()
