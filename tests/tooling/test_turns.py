"""The thorough tests take turns, and all of them come round."""

from collections import Counter

import pytest

from tests.support import thorough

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
    thorough.mark(items, turn)
    return [item for item in items if "due" in item.marks]


@pytest.mark.parametrize("commits_a_push", [1, 2, 6])
def test_every_test_is_due_once_in_a_round(commits_a_push):
    turns = [100 + push * commits_a_push for push in range(thorough.TURNS)]
    counts = Counter(item.nodeid for turn in turns for item in due_in(turn))
    assert len(counts) == 40 * len(KINDS) and set(counts.values()) == {1}


def test_each_turn_has_an_even_share_of_each_kind():
    least = 40 // thorough.TURNS
    for turn in range(thorough.TURNS):
        counts = Counter(item.kind for item in due_in(turn))
        assert {counts[kind] for kind in KINDS} <= {least, least + 1}


def test_nothing_is_due_without_a_turn():
    assert due_in(None) == []


def test_a_pattern_marks_a_test_thorough():
    items = [Item("tests/test_examples.py::test_lora_learns"), Item("tests/test_a.py::test_b")]
    thorough.mark(items)
    assert [item.marks for item in items] == [{"thorough"}, set()]
