"""The verifier: proofs by normal form, counterexamples by evaluation, and locality."""

from coda_algebra.proofs.claims import assert_equivalent, verify
from coda_algebra.proofs.equality import prove_equal
from coda_algebra.proofs.programs import trace
from coda_algebra.proofs.specs import ClaimError, Domain, parse_inputs
from coda_algebra.proofs.verdict import Step, Verdict
