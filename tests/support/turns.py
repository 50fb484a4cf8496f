"""Thorough tests take turns in `.ci/run`, so that it stays within an hour.

A test marked `thorough` repeats, on another chip, recipe or model, what a test that always runs
checks. `make test-thorough` runs them all.
"""

import pytest

# A prime, so that every turn comes round however many commits each push has.
TURNS = 17


def thorough(*values, marks=None):
    """One thorough case for `parametrize`. `marks` is a further mark."""
    return pytest.param(*values, marks=[pytest.mark.thorough, *([marks] if marks else [])])


def in_turns(cases, always=(), marks=None):
    """The cases for `parametrize`, all thorough but those in `always`.

    A case is one value or a tuple of them. `marks` is a mark for every case.
    """
    cases = list(cases)
    assert all(case in cases for case in always), "`always` names a case that does not exist"

    def marked(case):
        values = case if isinstance(case, tuple) else (case,)
        if case in always:
            return pytest.param(*values, marks=marks or ())
        return thorough(*values, marks=marks)

    return [marked(case) for case in cases]


def mark_due(items, turn):
    """Marks this turn's share of the collected tests `due`."""
    # Tests are dealt out kind by kind, so that each environment has an even share of its own.
    for item in sorted(items, key=_kind)[turn % TURNS :: TURNS]:
        item.add_marker("due")


def _kind(item):
    return [bool(item.get_closest_marker(name)) for name in ("gpu", "thorough", "core", "slow")]
