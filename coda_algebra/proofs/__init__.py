"""The verifier: proofs by normal form, counterexamples by evaluation, and locality.

`verify`, `assert_equivalent`, `verify_backward` and `locality` take PyTorch functions. Their
counterparts for IR nodes are `prove_equal`, `classify`, `classify_backward` and
`inherits_locality`, and `trace` leads from functions to nodes.
"""

from coda_algebra.proofs.backward import verify_backward
from coda_algebra.proofs.claims import assert_equivalent, verify
from coda_algebra.proofs.equality import prove_equal
from coda_algebra.proofs.errors import ClaimError
from coda_algebra.proofs.locality import (
    Locality,
    LocalityReport,
    classify,
    classify_backward,
    locality,
)
from coda_algebra.proofs.programs import trace
from coda_algebra.proofs.specs import Domain, parse_inputs
from coda_algebra.proofs.theorem import check_theorem, inherits_locality
from coda_algebra.proofs.verdict import FloatReport, Step, Verdict

__all__ = [
    "ClaimError", "Domain", "FloatReport", "Locality", "LocalityReport", "Step", "Verdict",
    "assert_equivalent", "check_theorem", "classify", "classify_backward", "inherits_locality",
    "locality", "parse_inputs", "prove_equal", "trace", "verify", "verify_backward",
]  # fmt: skip
