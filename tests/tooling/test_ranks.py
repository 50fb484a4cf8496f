"""A test's ranks do not depend on the tests that ran before it."""

import functools
import os

import pytest

from tests.support.ranks import on_ranks


def sees(expected, rank, device):
    assert os.environ.get("SET_BY_A_TEST") == expected


@pytest.mark.slow
def test_ranks_get_the_environment_of_the_test_that_starts_them(monkeypatch):
    for value in ("first", "second"):
        monkeypatch.setenv("SET_BY_A_TEST", value)
        on_ranks(1, functools.partial(sees, value))
    monkeypatch.delenv("SET_BY_A_TEST")
    on_ranks(1, functools.partial(sees, None))
