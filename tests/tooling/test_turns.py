"""The thorough tests take turns, and all of them come round."""

from collections import Counter

import pytest

from tests.support import turns

KINDS = [(), ("thorough",), ("thorough", "core"), ("thorough", "slow"), ("thorough", "gpu")]


class Item:
    def __init__(self, nodeid, marks=()):
        self.nodeid, self.kind, self.marks = nodeid, marks, set(marks)

    def add_marker(self, name):
        self.marks.add(name)

    def get_closest_marker(self, name):
        return name in self.marks or None


def due_in(turn):
    items = [Item(f"test_{n}", KINDS[n % len(KINDS)]) for n in range(40 * len(KINDS))]
    turns.mark_due(items, turn)
    return [item for item in items if "due" in item.marks]


@pytest.mark.parametrize("commits_a_push", [1, 2, 6])
def test_every_test_is_due_once_in_a_round(commits_a_push):
    pushes = [100 + push * commits_a_push for push in range(turns.TURNS)]
    counts = Counter(item.nodeid for turn in pushes for item in due_in(turn))
    assert len(counts) == 40 * len(KINDS) and set(counts.values()) == {1}


def test_each_turn_has_an_even_share_of_each_kind():
    least = 40 // turns.TURNS
    for turn in range(turns.TURNS):
        counts = Counter(item.kind for item in due_in(turn))
        assert {counts[kind] for kind in KINDS} <= {least, least + 1}


def test_all_cases_are_thorough_but_those_that_always_run():
    cases = turns.in_turns(["a", ("b", 1), ("c", 2)], always=[("b", 1)], marks=pytest.mark.slow)
    assert [(case.values, {mark.name for mark in case.marks}) for case in cases] == [
        (("a",), {"thorough", "slow"}),
        (("b", 1), {"slow"}),
        (("c", 2), {"thorough", "slow"}),
    ]


def test_a_renamed_case_does_not_quietly_stop_running_every_time():
    with pytest.raises(AssertionError, match="does not exist"):
        turns.in_turns(["new name"], always=["old name"])
