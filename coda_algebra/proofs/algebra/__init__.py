"""The normal form: one element of a tensor as a polynomial over atoms, for all sizes.

Every rewrite in this package is an identity over the reals, given one invariant: each atom of a
polynomial is defined at every input that meets the claim's conditions, for every value of its
index variables. `proofs.definedness` prepares graphs so that this holds.
"""
