"""Random PyTorch functions: mostly pieces of Transformer blocks, with some ops that cannot fuse."""

import random

import torch
import torch.nn.functional as F
from blocks import Block

WIDTHS = (1, 8, 24, 48, 288)


class _Program:
    """Statements over tensors of shape [*tokens, width]."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.tokens = self.random.choice(["M", "B S"])
        self.specs, self.lines, self.widths = {}, [], {}
        width = self.random.choice(WIDTHS[1:])
        self.widths[self.input(f"{self.tokens} {width}")] = width

    def input(self, spec):
        self.specs[name := f"i{len(self.specs)}"] = spec
        return name

    def weight(self, shape, kind="weight"):
        return self.input(f"{shape}; {'frozen' if self.random.random() < 0.15 else kind}")

    def value(self, width=None):
        """Mostly the latest value, sometimes an earlier one."""
        fitting = [name for name, n in self.widths.items() if width in (None, n)]
        if width is None and self.random.random() < 0.8:
            return fitting[-1]
        if width and (not fitting or self.random.random() < 0.3):
            return self.input(f"{self.tokens} {width}")
        return self.random.choice(fitting)

    def pick(self, *choices):
        return self.random.choice(choices)()

    def extend(self):
        x = self.value()
        n, wider = self.widths[x], self.random.choice(WIDTHS)
        kinds = [self.linear] * 5 + [self.norm, self.pointwise, self.binary] * 2 + [self.unfusable]
        kinds += [self.grouped, self.split] * (n % 8 == 0) * 2 + [self.join]
        text, width = self.random.choice(kinds)(x, n, wider)
        self.widths[name := f"v{len(self.lines)}"] = width
        self.lines.append(f"{name} = {text}")

    def linear(self, x, n, m):
        w = self.weight
        text = self.pick(
            lambda: f"F.linear({x}, {w(f'{m} {n}')})",
            lambda: f"F.linear({x}, {w(f'{m} {n}')}, {w(m)})",
            lambda: f"{x} @ {w(f'{n} {m}')}",
            lambda: f"torch.einsum('nk,...k->...n', {w(f'{m} {n}')}, {x})",
            lambda: f"{x} @ {w(f'{n} {m}')} + ({x} @ {w(f'{n} 8')}) @ {w(f'8 {m}')} * 0.5",
            lambda: f"{x} @ ({w(f'{n} {m}')} * {w(m, 'gain')})",
            lambda: f"{self.value(m)} + {x} @ {w(f'{n} {m}')}",
        )
        return text, m

    def norm(self, x, n, _):
        text = self.pick(
            lambda: f"F.rms_norm({x}, ({n},), {self.weight(n, 'gain')}, 1e-3)",
            lambda: f"F.layer_norm({x}, ({n},), {self.weight(n, 'gain')}, {self.weight(n)}, 1e-3)",
            lambda: f"F.layer_norm({x}, ({n},), eps=1e-3)",
            lambda: f"{x} / ({x}.abs().amax(-1, keepdim=True) + 1)",
            lambda: f"{x} - {x}.mean(-1, keepdim=True) * 0.5",
            lambda: f"{x} * ({x}.square().sum(-1) + 1).rsqrt().unsqueeze(-1)",
            lambda: f"{x} * ({x}.square().mean(-1, keepdim=True) + 1).rsqrt().detach()",
            lambda: f"{x}.softmax(-1)",
            lambda: f"{x}.log_softmax(-1)",
        )
        return text, n

    def pointwise(self, x, n, _):
        text = self.pick(
            lambda: f"F.silu({x})",
            lambda: f"F.gelu({x})",
            lambda: f"F.relu({x}) ** 2",
            lambda: f"torch.tanh({x} / 3) * 3",
            lambda: f"{x} * (1 + {self.weight(n)})",
            lambda: f"{x} * {self.weight('')}" if n == 8 else f"-{x}",
            lambda: f"{x} * {self.input(f'{self.tokens} {n}; mask')}",
            lambda: f"{x} * {self.input(f'{self.tokens} 1')}",
            lambda: f"{x} + {self.input(f'{self.tokens[-1]} {n}')}",
        )
        return text, n

    def binary(self, x, n, _):
        other = self.value(self.random.choice([n, n, n, 1]))
        return f"{x} {self.random.choice('+*-')} torch.sin({other})", n

    def grouped(self, x, n, _):
        heads = f"{x}.unflatten(-1, (-1, 8))"
        text = self.pick(
            lambda: f"F.rms_norm({heads}, (8,), {self.weight(8, 'gain')}, 1e-3)",
            lambda: f"{heads}.softmax(-1)",
            lambda: f"torch.cat([-{heads}[..., 4:], {heads}[..., :4]], -1) * {self.table()}",
            lambda: f"torch.stack([{heads}[..., 1::2], {heads}[..., 0::2]], -1).flatten(-2)",
            lambda: f"{heads} * {heads}.mean(-2, keepdim=True)",
            lambda: f"{heads} * ({x} @ {self.weight(f'{n} {n // 8}')}).sigmoid().unsqueeze(-1)",
            lambda: f"({heads}.transpose(-2, -3) * 2).sin().transpose(-2, -3)",
            lambda: f"{heads}.transpose(-1, -2).sin()",
        )
        return f"({text}).flatten(-2)", n

    def table(self):
        return self.input(f"{self.tokens[-1]} 1 8; {self.random.choice(['table', 'gain'])}")

    def split(self, x, n, _):
        half = n // 2
        text = self.pick(
            lambda: f"F.silu({x}[..., :{half}]) * {x}[..., {half}:]",
            lambda: f"F.silu({x}[..., 0::2]) * {x}[..., 1::2]",
            lambda: f"{x}[..., 1:{half + 1}]",
        )
        return text, half

    def join(self, x, n, m):
        return f"torch.cat([{x}, {self.value(m)}], -1)", n + m

    def unfusable(self, x, n, _):
        text = self.pick(
            lambda: f"{x} - {x}.mean(0, keepdim=True) * 0.5",
            lambda: f"{x} + {x}.amax(-2, keepdim=True)",
            lambda: f"({x} @ {x}.transpose(-1, -2) / {n}).softmax(-1) @ {x}",
            lambda: f"{x} + {x}[..., :1, :]",
            lambda: f"{x} / ({x}.square().mean() + 1)",
        )
        return text, n

    def result(self):
        x = self.value()
        n = self.widths[x]

        def loss(reduction):
            logits = f"F.linear({x}, {self.weight(f'301 {n}')}).flatten(0, -2)"
            labels = self.input(f"{self.tokens}; label")
            return f"F.cross_entropy({logits}, {labels}.flatten(), reduction={reduction!r})"

        return self.pick(
            *[lambda: x] * 5,
            lambda: f"{x}.square().mean()",
            lambda: f"{x}.logsumexp(-1)",
            lambda: f"{x}.transpose(0, -1)",
            lambda: loss(self.random.choice(["sum", "none", "mean"])),
            lambda: f"{loss('sum')} + {self.value()}.square().mean()",
        )


def random_block(seed):
    """Return a block, and its source."""
    program = _Program(seed)
    for _ in range(program.random.randint(1, 9)):
        program.extend()
    results = [program.result() for _ in range(program.random.choice([1, 1, 2, 3]))]
    body = "".join(f"    {line}\n" for line in program.lines)
    source = f"def function({', '.join(program.specs)}):\n{body}    return {', '.join(results)},\n"
    scope = {"torch": torch, "F": F}
    exec(source, scope)
    return Block(scope["function"], program.specs), source
