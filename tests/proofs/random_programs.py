"""Random programs and their mutations: no proof may be contradicted by evaluation.

Each seed builds a program, rewrites it by identities that hold always or only sometimes, and may
mutate it. Two things are checked: a proved pair agrees wherever both sides are defined, and the
normal form of the program has the program's value.

    python tests/proofs/random_programs.py 100000
"""

import argparse
import collections
import itertools
import math
import random
import time
from fractions import Fraction

import torch

from coda_algebra import ir, proofs
from coda_algebra.ir.sizes import UndecidedSize
from coda_algebra.proofs.algebra.elements import Elements
from coda_algebra.proofs.algebra.workspace import Effort, GaveUp, Undefined, Workspace
from coda_algebra.proofs.definedness import over_the_reals, prepare
from coda_algebra.proofs.infinities import has_infinity
from coda_algebra.proofs.sampling import Sampler
from coda_algebra.proofs.scalars import Precise, evaluate_scalars

SIGNATURE = proofs.parse_inputs(
    {
        "x": "M 2*H", "z": "M 2*H", "w": "2*H 2*H", "g": "1 2*H", "r": "M 1", "s": "",
        "p": "M 1; positive", "n": "1 2*H; nonnegative", "keep": "M 2*H; bool",
        "y": "M 1; index 2*H", "t": "M 1; index 2*H or -100",
    }
)  # fmt: skip
X, Z, W, G, R, S, P, N, KEEP, Y, T = SIGNATURE.nodes
M, H = ir.symbol("M"), ir.symbol("H")
HALF = Fraction(1, 2)
CONSTANTS = [0, 1, -1, 2, HALF, 3, Fraction(1, 1000), H, H - 1]
EXPONENTS = [2, 2, 3, -1, -1, -2, HALF, -HALF, 3 * HALF, Fraction(1, 3)]
UNARY = [ir.neg, ir.exp, ir.log, ir.abs, ir.relu, ir.sigmoid, ir.tanh, ir.sin, ir.cos, ir.erf]
BINARY = [ir.add, ir.add, ir.sub, ir.mul, ir.mul, ir.div, ir.maximum, ir.minimum]
COMPARISONS = [ir.lt, ir.le, ir.eq, ir.ne]


def full(a):
    return ir.expand(a, X.shape)


def halves(a):
    return [ir.slice(full(a), 1, i * H, i * H + H) for i in (0, 1)]


def pairs(a):
    return [ir.slice(full(a), 1, i, 2 * H, 2) for i in (0, 1)]


def hit(labels):
    return ir.eq(ir.positions(2 * H, 1, 2), labels)


LAYOUTS = [
    lambda a: ir.cat(halves(a)[::-1], 1),
    lambda a: ir.cat(pairs(a), 1),
    lambda a: ir.interleave(halves(a), 1),
    lambda a: ir.interleave(pairs(a)[::-1], 1),
    lambda a: ir.pad(ir.slice(full(a), 1, 1, 2 * H), 1, 0, 1),
    lambda a: ir.gather(full(a), 2 * H - 1 - ir.positions(2 * H, 1, 2), 1),
    lambda a: ir.reshape(ir.transpose(full(a)), X.shape),
    lambda a: ir.slice(full(a), 1, 0, 1),
    lambda a: ir.gather(full(a), Y, 1),
    lambda a: ir.gather(full(a), ir.relu(T), 1),
    lambda a: ir.logsumexp(ir.where(KEEP, full(a), -math.inf), 1),
]


def program(rng, depth):
    """A random expression that broadcasts against x."""
    if not depth or rng.random() < 0.1:
        if rng.random() < 0.15:
            return ir.const(rng.choice(CONSTANTS), X.dtype)
        return rng.choice([X, X, X, Z, G, R, S, P, N])
    a, kind = program(rng, depth - 1), rng.random()
    if kind < 0.33:
        return rng.choice(BINARY)(a, a if rng.random() < 0.1 else program(rng, depth - 1))
    if kind < 0.48:
        return rng.choice(UNARY)(a)
    if kind < 0.6:
        return a ** rng.choice(EXPONENTS)
    if kind < 0.76:
        return rng.choice([ir.sum, ir.sum, ir.mean, ir.max])(full(a), rng.choice([0, 1, 1, None]))
    if kind < 0.82:
        return full(a) @ rng.choice([W, ir.transpose(W)])
    if kind < 0.91:
        return rng.choice(LAYOUTS)(a)
    test = rng.choice(COMPARISONS)(a, rng.choice([0, 0, 1, program(rng, depth - 1)]))
    lower = ir.le(ir.positions(2 * H, 1, 2), ir.positions(M, 0, 2))
    test = rng.choice([test, test, test, KEEP, hit(Y), hit(T), ir.ne(T, -100), lower])
    return ir.where(test, rng.choice([a, a**-1, program(rng, depth - 1)]), program(rng, depth - 1))


def rewrites(node, rng):
    """Other ways to write a node. Many are right only for some signs or some sizes."""
    a, b = (*node.inputs, node, node)[:2]
    other = rng.choice([X, R, P, N, G, S])
    yield rng.choice(
        [
            (node + other) - other,
            node * other / other,
            ir.log(ir.exp(node)),
            ir.exp(ir.log(node)),
            ir.sqrt(node**2),
            ir.sqrt(node) ** 2,
            ir.relu(node) - ir.relu(-node),
            (node**-1) ** -1,
            ir.interleave(pairs(node), 1),
            ir.cat(halves(node), 1),
            ir.where(ir.eq(other, 0), rng.choice([node, 0]), node * other / other),
            ir.where(ir.lt(other, 0), node, rng.choice([node, ir.abs(node)])),
        ]
    )
    if node.op in ("add", "mul", "maximum", "minimum"):
        yield ir.rebuild(node, [b, a])
    if node.op in ("maximum", "minimum"):
        yield ir.where(ir.lt(a, b), b, a)
        yield (a + b + ir.abs(a - b)) / 2
    if node.op == "sigmoid":
        yield rng.choice([1 / (1 + ir.exp(-a)), 1 - ir.sigmoid(-a), (ir.tanh(a / 2) + 1) / 2])
    if node.op in ("sum", "max") and a.shape == X.shape and node.attrs[0] == (1,):
        parts = [ir.rebuild(node, [part]) for part in rng.choice([halves, pairs])(a)]
        yield (ir.add if node.op == "sum" else ir.maximum)(*parts)
    if node.op == "gather" and b.shape == Y.shape:
        yield ir.sum(ir.where(hit(b), a, 0), 1)
    if node.op == "matmul":
        yield ir.transpose(ir.transpose(b) @ ir.transpose(a))
    inner = a.inputs[0] if a.op == "expand" else a
    if node.inputs and inner.inputs and ir.is_elementwise(inner.op) and node.op != "where":
        # Exchange two ops, or push the outer one into some operands of the inner one.
        def outer(x):
            return ir.rebuild(node, [ir.expand(x, a.shape), *node.inputs[1:]])

        for _ in range(3):
            pushed = [
                outer(x) if x.dtype == a.dtype and rng.random() < 0.75 else x for x in inner.inputs
            ]
            yield ir.rebuild(inner, pushed)
        if {node.op, inner.op} in ({"exp", "add"}, {"log", "mul"}) and len(inner.inputs) == 2:
            yield (ir.mul if inner.op == "add" else ir.add)(*map(outer, inner.inputs))


def mutations(node, rng):
    yield rng.choice([*node.inputs, node + Fraction(1, 10**6), node * 2, -node])
    yield rng.choice([ir.abs, ir.relu, *LAYOUTS[:7]])(node)
    yield program(rng, 1)
    if node.op == "where" and node.inputs[0].op in ("lt", "le"):
        test = node.inputs[0]
        yield ir.where((ir.le if test.op == "lt" else ir.lt)(*test.inputs), *node.inputs[1:])
    if node.op == "pow":
        yield node.inputs[0] ** rng.choice(EXPONENTS)


def changed(root, rng, variants):
    """Replace one node of the program by one of its variants, if that fits."""
    fitting = [n for n in ir.topological([root]) if n.dtype == X.dtype and n.shape in SHAPES]
    for _ in range(8):
        node = rng.choice(fitting)
        try:
            new = rng.choice(list(variants(node, rng)))
            new = ir.expand(new, ir.add(new, node).shape)
            if any(n.op in FIXED_SHAPE and node in n.inputs for n in ir.topological([root])):
                new = ir.expand(new, node.shape)
            (result,) = ir.substitute([root], {node: new})
            if new.dtype == node.dtype and result is not root:
                return full(result)
        except ir.ShapeError:
            continue
    return root


SHAPES = (X.shape, G.shape, R.shape, (1, 1), ())
FIXED_SHAPE = ("reshape", "permute", "slice", "cat", "gather", "matmul")


class Reals(Precise):
    """High precision in which whatever is undefined over the reals is NaN, and ties are ties."""

    def power(self, x, exponent):
        x = self.snapped(x)
        return self.mp.nan if x == 0 and exponent < 0 else super().power(x, exponent)

    def function(self, name, x):
        if abs(x) > 1e4 or (name == "log" and not self.snapped(x) > 0):
            return self.mp.zero if (name, x) == ("exp", -self.mp.inf) else self.mp.nan
        return super().function(name, x)

    def snapped(self, x):
        if 1e-140 < abs(x) < 1e-25:
            raise ArithmeticError("too close to zero to tell")
        return self.mp.zero if abs(x) <= 1e-140 else x

    def operation(self, node):
        plain, mp = super().operation(node), self.mp
        if node.op in ("lt", "le", "eq", "ne"):
            return lambda a, b: mp.nan if mp.isnan(a - b) else plain(self.snapped(a - b), 0)
        if node.op == "where":
            return lambda test, a, b: mp.nan if mp.isnan(test) else plain(test, a, b)
        return plain


REALS = Reals(160)


def exact_values(roots, sample):
    inputs = {k: [*map(REALS.number, v.flatten().tolist())] for k, v in sample.values.items()}
    try:
        return evaluate_scalars(roots, inputs, sample.sizes, REALS), inputs
    except ArithmeticError:
        return [[] for _ in roots], inputs


def differ(a, b):
    return REALS.mp.isfinite(a - b) and abs(a - b) > 1e-20 * (1 + abs(a))


def samples(rng):
    sampler = Sampler(SIGNATURE, rng.getrandbits(32))
    for draw in (sampler.normal, sampler.choice([-1, 0, 0, 1, 2]), sampler.choice([0.5, 1, 3])):
        yield sampler.sample(sampler.random_sizes(3), draw, rng.choice([0, 0.5, 0.5, 1]))


def contradicts(left, right, sample):
    """Floats screen the sample, and high precision decides."""
    a, b = ir.evaluate([left, right], sample.values, sample.sizes)
    if not ((a - b).abs() > 1e-9)[(a - b).isfinite()].any():
        return False
    return any(map(differ, *exact_values([left, right], sample)[0]))


def value_of(poly, inputs, sizes, env):
    """A normal form's value, by the definitions of its atoms and nothing else."""
    mp = REALS.mp

    def of(poly, env):
        return (
            sum(
                REALS.number(c) * math.prod(REALS.power(atom(a, env), Fraction(e)) for a, e in m)
                for m, c in poly.terms.items()
            )
            + mp.zero
        )

    def atom(a, env):
        if a.kind in ("variable", "size"):
            return mp.mpf(env[a] if a.kind == "variable" else sizes[ir.symbol(a.label)])
        if a.bound:
            ranges = itertools.product(*(range(int(of(v.args[0], env))) for v in a.bound))
            terms = [of(a.args[0], env | dict(zip(a.bound, i, strict=True))) for i in ranges]
            return mp.nan if mp.isnan(sum(terms)) else (sum if a.kind == "sum" else max)(terms)
        args = [of(arg, env) for arg in a.args]
        if any(map(mp.isnan, args)):
            return mp.nan
        if a.kind == "element":
            name = a.label.name.removesuffix("_is_ignored")
            shape = SIGNATURE.nodes[SIGNATURE.names.index(name)].shape
            width = ir.size_value(shape[-1], sizes) if shape else 0
            row, column = (int(mp.nint(i)) for i in args) if args else (0, 0)
            value = inputs[name][(row * width + column) % len(inputs[name])]
            return (
                mp.mpf(value < 0)
                if a.label.name != name
                else max(value, 0)
                if name == "t"
                else value
            )
        if a.kind in ("above", "zero"):
            test = REALS.snapped(args[0])
            return mp.mpf(test > 0 if a.kind == "above" else test == 0)
        if a.kind == "quotient":
            return mp.mpf(int(mp.nint(args[0])) // int(mp.nint(args[1])))
        return max(args) if a.kind in ("base", "maximum") else REALS.function(a.kind, *args)

    return of(poly, env)


def normal_form_is_wrong(root, rng, seconds):
    """Compare one element of the normal form with direct evaluation. None if there is none."""
    if has_infinity(ir.topological([root])):
        return None
    sample = rng.choice(list(samples(rng)))
    (values,), inputs = exact_values([root], sample)
    if not values or not all(map(REALS.mp.isfinite, values)):
        return None
    try:
        with Workspace(time.monotonic() + seconds, Effort(rng.randrange(3))).active():
            (total,), sign, _, partial = prepare(
                [over_the_reals([root], {})[root]], SIGNATURE.domains
            )
            names = dict(zip(SIGNATURE.nodes, SIGNATURE.names, strict=True))
            pieces = Elements(names, SIGNATURE.domains, sign, partial).side_by_side(total, total)
        region, (poly, _) = rng.choice(pieces)
        if sum(len(part.bound) for part in poly.parts) > 5:
            return None
        extents = {v: int(value_of(v.args[0], inputs, sample.sizes, {})) for v in region.variables}
        env = {v: rng.randrange(extent) for v, extent in extents.items()}
        row, column = (int(value_of(i, inputs, sample.sizes, env)) for i in region.position)
        value = value_of(poly, inputs, sample.sizes, env)
    except (GaveUp, UndecidedSize, Undefined, ArithmeticError, RecursionError):
        return None
    return bool(differ(values[row * 2 * sample.sizes[H] + column], value))


def pair_for(seed):
    rng = random.Random(seed)
    left = right = full(program(rng, rng.choice([2, 3, 3, 4])))
    for _ in range(rng.choice([1, 1, 2, 3])):
        right = changed(right, rng, rewrites)
    return left, changed(right, rng, mutations) if rng.random() < 0.4 else right, rng


def check(seed, seconds):
    """Return the outcomes of one seed. An outcome that starts with "WRONG" is a bug."""
    left, right, rng = pair_for(seed)
    verdict = proofs.prove_equal(
        [left], [right], domains=SIGNATURE.domains, refute=False, time_limit=seconds
    )
    outcomes = ["same program" if left is right else verdict.status]
    if verdict and any(contradicts(left, right, sample) for sample in samples(rng)):
        outcomes.append("WRONG proof")
    if seed % 2 and (wrong := normal_form_is_wrong(right, rng, seconds)) is not None:
        outcomes.append("WRONG normal form" if wrong else "normal form checked")
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seconds", type=float, default=0.015, help="the time for each proof")
    args = parser.parse_args()
    torch.set_num_threads(1)
    time.monotonic = time.process_time  # time limits then hold on a busy machine too
    tally = collections.Counter()
    for seed in range(args.first, args.first + args.count):
        # Most of the time goes into attempts that fail, so only some seeds get long ones.
        outcomes = check(seed, args.seconds * (8 if seed % 10 == 1 else 1))
        tally.update(outcomes)
        if any(outcome.startswith("WRONG") for outcome in outcomes):
            print(seed, outcomes, *map(ir.formula, pair_for(seed)[:2]), sep="\n  ", flush=True)
        if (seed + 1) % 2500 == 0:
            print(f"to seed {seed}: {dict(tally)}", flush=True)
    print(dict(tally))
    return any(outcome.startswith("WRONG") for outcome in tally)


if __name__ == "__main__":
    raise SystemExit(main())
