"""The paper's layout notation: `[m4, [T22], m4]` is an encoder, an inner layout and a decoder."""

import re
from dataclasses import dataclass
from typing import Any

MAX_STAGES = 8
MAX_BLOCKS = 1024

_GROUP = re.compile(r"([A-Za-z])(\*|[1-9][0-9]{0,5})")


@dataclass(frozen=True)
class Layout:
    """The stacks in the order that they run: k encoders, the innermost stack, k decoders."""

    stacks: tuple[str, ...]

    @classmethod
    def parse(cls, nested: Any) -> "Layout":
        encoders: list[str] = []
        decoders: list[str] = []
        while isinstance(nested, list) and len(nested) == 3 and isinstance(nested[1], list):
            if len(encoders) == MAX_STAGES:
                raise ValueError(f"a layout has at most {MAX_STAGES} stages")
            encoders.append(nested[0])
            decoders.insert(0, nested[2])
            nested = nested[1]
        if not (isinstance(nested, list) and len(nested) == 1):
            raise ValueError("a layout is [blocks] or [encoder, [inner layout], decoder], such as [C2, [T8], C1W1]")
        layout = cls((*encoders, nested[0], *decoders))
        for stack in layout.stacks:
            if not (isinstance(stack, str) and stack and not _GROUP.sub("", stack)):
                found = repr(stack) if isinstance(stack, str) else "an entry"
                raise ValueError(
                    f"{found} is not a stack of blocks: write letters, "
                    "each with a count of 1 or more or a *, such as T8 or C1W1"
                )
        if "".join(layout.stacks).count("*") > 1:
            raise ValueError("only one count in a layout can be *")
        if layout.at_depth(1).depth > MAX_BLOCKS:
            raise ValueError(f"a layout has at most {MAX_BLOCKS} blocks")
        return layout

    @property
    def stages(self) -> int:
        """How many times the sequence is chunked."""
        return len(self.stacks) // 2

    @property
    def levels(self) -> list[int]:
        """The level of each stack. The outermost is 0."""
        return [min(number, 2 * self.stages - number) for number in range(len(self.stacks))]

    def letters(self, level: int) -> str:
        """The kinds of block at one level."""
        return "".join(
            dict.fromkeys(letter for letter, _ in _GROUP.findall(self.stacks[level] + self.stacks[-1 - level]))
        )

    @property
    def depth(self) -> int:
        return sum(int(count) for stack in self.stacks for _, count in _GROUP.findall(stack))

    @property
    def open(self) -> bool:
        """Whether a count is still `*`."""
        return "*" in "".join(self.stacks)

    def at_depth(self, depth: int) -> "Layout":
        return Layout(tuple(stack.replace("*", str(depth)) for stack in self.stacks))

    def nested(self, level: int = 0) -> list[Any]:
        if level == self.stages:
            return [self.stacks[level]]
        return [self.stacks[level], self.nested(level + 1), self.stacks[-1 - level]]

    def __str__(self) -> str:
        return str(self.nested()).replace("'", "")


def blocks(stack: str) -> str:
    """One letter a block: `C1W2` gives `CWW`."""
    return "".join(letter * int(count) for letter, count in _GROUP.findall(stack))


def stages_in(layout: Any) -> int:
    """The number of stages of a layout as a config gives it, before it has been checked."""
    return 1 + stages_in(layout[1]) if isinstance(layout, list) and len(layout) == 3 else 0
