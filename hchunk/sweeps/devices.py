"""Hands out a sweep's devices: each GPU that nobody is using, or so many slots on the CPU."""

import logging
import os
import subprocess
import time

import torch

from hchunk.data.cache import Cache
from hchunk.locks import Lock
from hchunk.model.devices import nvidia_smi, pick_device

log = logging.getLogger("hchunk")

SECONDS_BETWEEN_LOOKS = 10
# In a container, others' processes are hidden, and only their memory shows. A desktop takes less than this.
BUSY_MIB, BUSY_SHARE = 1024, 0.05


class Devices:
    """A slot is a name such as "cpu 2" or "cuda:1", whose first word is its device."""

    def __init__(self, name: str, jobs: int | None) -> None:
        device = pick_device(name)
        self._uuids: dict[str, str] = {}  # of the GPUs that others may be using
        if device.type == "cpu":
            self._slots = [f"cpu {number + 1}" for number in range(jobs)] if jobs else ["cpu"]
        elif ":" in name or device.type == "mps":
            self._slots = [name]
        else:
            found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
            self._uuids = {f"cuda:{number}": str(gpu.uuid) for number, gpu in enumerate(found)}
            self._slots = list(self._uuids)
        self.most = min(jobs or len(self._slots), len(self._slots))
        self._taken: dict[str, Lock | None] = {}
        self._next_look, self._warned = 0.0, set[str]()

    def take(self) -> str | None:
        left = [slot for slot in self._slots if slot not in self._taken]
        if not left or len(self._taken) >= self.most or time.monotonic() < self._next_look:
            return None
        if not self._uuids:
            self._taken[left[0]] = None
            return left[0]
        busy = self._busy()
        for slot in (slot for slot in left if self._uuids[slot] not in busy):
            # A run takes seconds to show on its GPU, in which another sweep would take it too.
            if lock := Lock.take(Cache.shared().root / f"gpu-{self._uuids[slot]}.lock"):
                self._taken[slot] = lock
                return slot
        self._next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
        if not self._taken:
            self._warn("Every GPU is in use, so the sweep waits for one. device=cuda:N takes one regardless.")
        return None

    def give_back(self, slot: str) -> None:
        if lock := self._taken.pop(slot):
            lock.release()
        self._next_look = 0

    def _busy(self) -> set[str]:
        try:
            processes = nvidia_smi("compute-apps", "gpu_uuid,pid")
            gpus = nvidia_smi("gpu", "uuid,memory.used,memory.total")
        except (OSError, subprocess.SubprocessError):
            self._warn("nvidia-smi gave no answer, so every GPU counts as free. CUDA_VISIBLE_DEVICES narrows them.")
            return set()
        ours = {uuid for uuid, pid in processes if pid == str(os.getpid())}
        busy = {uuid for uuid, pid in processes if pid != str(os.getpid())}
        for uuid, used, total in gpus:
            if used.isdigit() and total.isdigit() and int(used) > max(BUSY_MIB, BUSY_SHARE * int(total)):
                busy |= {uuid} - ours
        return {uuid.removeprefix("GPU-") for uuid in busy}

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)
