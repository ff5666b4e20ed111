"""The kinds of value that keys take."""

import os
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, GetPydanticSchema, PlainSerializer


def _number(value: Any) -> Any:
    """Let a whole number be written as 1e7."""
    return float(value) if isinstance(value, str) and "e" in value.lower() and value[0].isdigit() else value


def _not_empty(name: str) -> str:
    """pydantic's own `min_length` would refuse a path that is not UTF-8."""
    if not name:
        raise ValueError("should not be empty")
    return name


def listed(value: Any) -> Any:
    """Let a list of one be written as its item."""
    values = value if isinstance(value, list | tuple) else [value]
    return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in values]


def one_or_more(item: Any) -> GetPydanticSchema:
    """For a key that takes an `item`, or a list of them. A list of one becomes its item."""
    alone = AfterValidator(lambda values: values[0] if len(values) == 1 else values)
    kind = Annotated[list[item], BeforeValidator(listed), alone, PlainSerializer(lambda value: value)]
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(kind))


Whole = Annotated[int, BeforeValidator(_number)]
Count = Annotated[Whole, Field(gt=0)]
Size = Annotated[Count, Field(le=65_536)]
ByLevel = Annotated[list[Size], BeforeValidator(listed)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Name = Annotated[str, AfterValidator(_not_empty)]
Context = Annotated[Whole, Field(ge=8, le=2**20)]


class Section(BaseModel):
    """A mapping in a config. The string under each key becomes its line in docs/config.md."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())
