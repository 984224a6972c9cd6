"""The order in which contenders are timed."""

import functools
import itertools
from collections import Counter

import pytest

from coda_algebra.runtime import timing


@pytest.mark.parametrize("count", range(3, 9))
@pytest.mark.parametrize("rounds", [6, 7, 10])
def test_no_contender_follows_the_same_one_in_most_rounds(count, rounds, monkeypatch):
    ran = []
    monkeypatch.setattr(timing, "_on_cpu", lambda function, calls: function() or 1.0)
    functions = {str(i): functools.partial(ran.append, str(i)) for i in range(count)}
    assert timing.race(functions, rounds, on_gpu=False).keys() == functions.keys()
    timed = ran[-count * rounds :]
    assert all(set(timed[i : i + count]) == set(functions) for i in range(0, len(timed), count))
    assert max(Counter(itertools.pairwise(timed)).values()) <= rounds / 2
