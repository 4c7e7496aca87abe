import pytest

from shard_tools.cli.conditions import parse_conditions


@pytest.mark.parametrize(
    ("where", "conditions"),
    [
        (None, None),
        ("score>=0.5", [("score", ">=", 0.5)]),
        (["frames > 1", "ok = True"], [("frames", ">", 1), ("ok", "=", True)]),
        ("task == add hat AND n != -1e3", [("task", "==", "add hat"), ("n", "!=", -1000.0)]),
        ("key == 007", [("key", "==", "007")]),
        ("'my id' == \"12\"", [("my id", "==", "12")]),
        ("task == 'cats and dogs'", [("task", "==", "cats and dogs")]),
        ("day < 2024-03-01 12:00", [("day", "<", "2024-03-01 12:00")]),
        ("task in add,remove", [("task", "in", ["add", "remove"])]),
        ("n not in [1, 2] and t in ('a,b',)", [("n", "not in", [1, 2]), ("t", "in", ["a,b"])]),
        ("a is null and b is not null", [("a", "is null", True), ("b", "is null", False)]),
        ("[('score', '>', 1)]", [("score", ">", 1)]),
        (("score", ">", 1), [("score", ">", 1)]),
        ([("score", ">", 1)], [("score", ">", 1)]),
    ],
)
def test_conditions(where, conditions):
    assert repr(parse_conditions(where)) == repr(conditions)  # 1 is not 1.0 or True


@pytest.mark.parametrize(
    "text",
    ["score", "score >", " ", "a = x or b = y", "a > 0,5", "a > 1 and", "a == null", "[1", "a=>1"],
)
def test_what_is_in_doubt_is_refused(text):
    with pytest.raises(ValueError, match="--where"):
        parse_conditions([text])
