from fractions import Fraction

import pytest

from jaxrl.config.rewards import BuiltinReward
from jaxrl.errors import InputError
from jaxrl.rewards.builtin import Builtin, final_number
from tests import tiny


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("9 * 2 = $<<9*2=18>>18 a day.\n#### 18", 18),
        ("So she has $1,234.50.", Fraction(2469, 2)),
        ("1, 2,3", 3),
        ("It falls to -4.", -4),
        ("a loss of -$5", -5),
        ("pages 3-4", 4),
        (r"\boxed{1{,}000} after 3 days", 1000),
        (r"\boxed{-\frac{3}{4}}", Fraction(-3, 4)),
        ("#### Step 1\nIt is 7", 7),
        ("#### 1. Add them\nIt is 7", 7),
        ("about .5", Fraction(1, 2)),
        ("1/0", None),
        ("none", None),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == number


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"builtin": "exact_match"}, [1, 0, None]),
        ({"builtin": "final_number"}, [1, 1, None]),
        ({"builtin": "exact_match", "column": "names"}, [0, None, 1]),
        ({"builtin": "regex", "pattern": r"\d\.\d"}, [0, 1, 0]),
        ({"builtin": "length", "tokens": 4}, [-0.5] * 3),
    ],
)
def test_each_scores_its_rows(settings, expected):
    rows = {" 18\n": {"answer": 18, "names": "a"}, "It is 7.0": {"answer": "#### 7"}, "b": {"names": ["a", "b"]}}
    completions = [tiny.completion({"prompt": "?", **row}, text) for text, row in rows.items()]
    assert Builtin("rewards.0", BuiltinReward(**settings), ["answer", "names"])(completions, None) == expected


def test_a_missing_column_is_found_before_the_run():
    with pytest.raises(InputError, match=r"`answer`, which no row has.*solution"):
        Builtin("rewards.0", BuiltinReward(builtin="final_number"), ["solution"])
