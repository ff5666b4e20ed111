"""The new bytes of one prompt, up to a stop string or the limit."""

from dataclasses import dataclass, field

from hchunk.generation.settings import Settings


@dataclass
class Continuation:
    settings: Settings
    text: bytearray = field(default_factory=bytearray)
    stages: list[int] = field(default_factory=list)  # for each byte, how many stages start a chunk there; or a token, 1
    stopped: bool = False

    @property
    def done(self) -> bool:
        return self.stopped or len(self.text) == self.settings.max_bytes

    @property
    def settled(self) -> int:
        """How much of the text cannot turn out to belong to a stop string."""
        stops = () if self.done else self.settings.stop
        begun = (
            size for stop in stops for size in range(1, len(stop))[: len(self.text)] if self.text.endswith(stop[:size])
        )
        return len(self.text) - max(begun, default=0)

    def add(self, unit: bytes, stages: int) -> None:
        """Byte by byte, so that a token ends the text where its bytes would, one at a time."""
        for at, value in enumerate(unit):
            if self.done:
                return
            self.text.append(value)
            self.stages.append(0 if at else stages)
            if size := max((len(stop) for stop in self.settings.stop if self.text.endswith(stop)), default=0):
                del self.text[-size:], self.stages[-size:]
                self.stopped = True
