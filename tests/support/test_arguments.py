from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, Unpack

import numpy as np
import pytest

from hchunk.errors import ArgumentError
from hchunk.support.arguments import OneOrMore, public
from hchunk.support.files import PathLike


class Keys(TypedDict, total=False):
    exclude: OneOrMore
    limit: NotRequired[int | None]
    case: Literal["upper", "lower"]


@public
def echo(
    text: bytes | str | Iterable[bytes | str] = "",
    count: int = 0,
    *,
    share: float = 0,
    flag: bool = False,
    data: PathLike | Iterable[Any] = (),
    tree: Mapping[str, Any] | Iterable[str] = (),
    **keys: Unpack[Keys],
):
    return locals()


@pytest.mark.parametrize(
    ("name", "given", "received"),
    [
        ("count", 1e6, 1_000_000),
        ("count", np.int64(3), 3),
        ("share", np.float32(0.5), 0.5),
        ("share", 2, 2.0),
        ("flag", np.True_, True),
        ("text", bytearray(b"a"), b"a"),
        ("text", "\udcff", "\udcff"),
        ("text", iter(["\udcff", b"b"]), ["\udcff", b"b"]),
        ("tree", "seed=1", ["seed=1"]),
    ],
)
def test_a_value_arrives_as_the_same_value_in_pythons_own_type(name, given, received):
    found = echo(**{name: given})[name]
    assert (found, type(found)) == (received, type(received))


def test_paths_mappings_and_data_arrive_untouched():
    texts, tree, path = iter("ab"), {"a": 1}, Path("a")
    assert [echo(data=data)["data"] is data for data in (texts, tree, path)] == [True] * 3
    assert (echo(tree=tree)["tree"] is tree, list(texts)) == (True, ["a", "b"])


def test_unpacked_keys_arrive_only_if_given():
    assert echo()["keys"] == {}
    assert echo(limit=1e3, exclude=(Path("a"), "b"))["keys"] == {"limit": 1000, "exclude": [Path("a"), "b"]}


@pytest.mark.parametrize(
    ("arguments", "keys", "message"),
    [
        (["a", "3"], {}, "count should be a whole number, not '3'."),
        ([], {"count": 0.5}, "count should be a whole number, not 0.5."),
        ([], {"count": float("inf")}, "count should be a whole number, not inf."),
        ([], {"share": True}, "share should be a number, not True."),
        ([], {"flag": 1}, "flag should be True or False, not 1."),
        ([["a", None]], {}, "text[1] should be bytes or a string, not None."),
        ([], {"limit": "1"}, "limit should be a whole number or None, not '1'."),
        ([], {"case": "title"}, "case should be 'upper' or 'lower', not 'title'."),
        ([], {"limt": 1}, 'has no argument "limt". Did you mean "limit"?'),
        (["a"], {"text": "a"}, 'the argument "text" is given twice.'),
    ],
)
def test_a_wrong_call_names_the_function_and_the_argument(arguments, keys, message):
    with pytest.raises(ArgumentError) as raised:
        echo(*arguments, **keys)
    assert str(raised.value) == f"echo: {message}"


def test_an_error_in_the_callers_generator_stays_that_error():
    with pytest.raises(ValueError, match=r"^invalid literal"):
        echo(str(int(word)) for word in ["1", "x"])
