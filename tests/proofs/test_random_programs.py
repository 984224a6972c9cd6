"""No proof of a random claim is contradicted by evaluation."""

import collections

from proofs.random_programs import check


def test_random_programs_and_their_mutations():
    outcomes = {seed: check(seed, seconds=1) for seed in range(300)}
    assert [seed for seed, found in outcomes.items() if "WRONG" in str(found)] == []
    tally = collections.Counter(outcome for found in outcomes.values() for outcome in found)
    assert min(tally["proved"], tally["unknown"], tally["normal form checked"]) > 30
