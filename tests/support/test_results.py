import copy
import json
import pickle

import pytest
import yaml

from hchunk.support.results import Result, Versioned


class Arm(Result):
    bits: float
    target: float | None
    seeds: list[int] | None = None


class Run(Versioned):
    arms: dict[str, Arm]
    best: Arm | None = None
    history: list[Arm] | None = None


PLAIN = {"format_version": 1, "arms": {"a": {"bits": 1.5, "target": None}}}


@pytest.fixture
def result():
    return Run(arms={"a": Arm(target=None, bits=1.5)})


def test_a_result_is_the_dict_that_it_stands_for(result):
    assert result == PLAIN
    assert (json.dumps(result), repr(result)) == (json.dumps(PLAIN), repr(PLAIN))
    assert (yaml.safe_dump(result), yaml.dump(result)) == (yaml.safe_dump(PLAIN), yaml.dump(PLAIN))
    assert result | {"note": 1} == {**result, "note": 1} == PLAIN | {"note": 1}


def test_fields_and_keys_are_one(result):
    arm = result.arms["a"]
    assert (arm.bits, arm.seeds) == (1.5, None)
    arm["bits"], arm.seeds = 2, [0]
    assert (arm.bits, arm["seeds"]) == (2, [0])
    assert arm.replace(seeds=None, bits=3) == {"bits": 3, "target": None}
    assert arm == {"bits": 2, "target": None, "seeds": [0]}


def test_a_pickle_whose_class_has_moved_opens_as_a_dict(result):
    moved = pickle.loads(pickle.dumps(result).replace(b"test_results.Run", b"test_results.Ran"))
    assert (moved, type(moved)) == (PLAIN, dict)


def test_a_copy_and_a_pickle_keep_their_types(result):
    for copied in (pickle.loads(pickle.dumps(result)), result.copy(), copy.copy(result), result | {}):
        assert (copied, copied.arms["a"].bits) == (PLAIN, 1.5)
    copied = copy.deepcopy(result)
    copied.arms["a"].bits = 9
    assert result == PLAIN


def test_stored_json_gains_types_and_keeps_its_keys():
    stored = {"arms": {"a": {"bits": 1, "older": 2}}, "best": None, "history": [{"bits": 3, "target": 4}]}
    result = Run.parse(stored)
    assert result == stored
    assert (result.arms["a"].bits, result.history[0].target) == (1, 4)


@pytest.mark.parametrize("fields", [{"bits": 1}, {"bits": 1, "target": 2, "bytes": 3}])
def test_a_missing_or_unknown_field_is_refused(fields):
    with pytest.raises(TypeError, match="missing or unknown"):
        Arm(**fields)
