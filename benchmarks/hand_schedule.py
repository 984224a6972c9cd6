"""The CODA paper's schedule for its layer, composed from QuACK's ready-made epilogues.

Each GEMM runs at the best of twelve tile configurations.
"""

import torch
from blocks import EPS, HEAD
from timing import new, race

CONFIGS = [
    dict(tile_M=m, tile_N=n, pingpong=pp, cluster_M=cm, cluster_N=cn)
    for m, n, pp in [(128, 256, False), (256, 128, False), (256, 192, False), (128, 192, True),
                     (128, 128, True), (192, 128, True)]
    for cm, cn in [(2, 1), (1, 2)]
]  # fmt: skip


def rope_backward(dqkv, qkv, r, cos, sin):
    m, h = qkv.shape[0], qkv.shape[1] // 3
    d = dqkv.float()
    u, v = d[:, : 2 * h].view(m, -1, HEAD // 2, 2).unbind(-1)
    dqk = torch.stack((u * cos + v * sin, v * cos - u * sin), -1).flatten(1)
    dz = torch.cat((dqk, d[:, 2 * h :]), 1) * r[:, None]
    return dz.bfloat16(), -(r * r / h) * (d * qkv).sum(-1)


class HandCoda:
    """The paper's schedule. It needs gate/up and the RoPE pairs interleaved in the weights."""

    def __init__(self, leaves, pos, inv_freq, cos, sin, configs):
        from quack.epilogue import library, rotary
        from quack.rms_final_reduce import rms_final_reduce

        self.lib, self.rotary, self.final_reduce = library, rotary, rms_final_reduce
        self.a, self.x, self.wo, self.wgu, self.wd, self.wqkv = (t.detach() for t in leaves[:6])
        self.g1, self.g2 = (t.detach().float() for t in leaves[6:])
        self.m, self.h = self.x.shape
        self.pos, self.cos, self.sin = pos, cos, sin
        self.freq = rotary.make_interleaved_inv_freq(inv_freq, 2 * self.h, self.h)
        self.configs, self.best = configs, {}
        self.rope_backward = (
            torch.compile(rope_backward, dynamic=False) if len(configs) > 1 else rope_backward
        )

    def gemm(self, site, epilogue, a, b, d, c=None, row_sums=(), col_sums=(), **operands):
        m, n = a.shape[0], b.shape[0]

        def launch(config):
            sums = {s: new(m, -(-n // config["tile_N"]), dtype=torch.float32) for s in row_sums}
            sums |= {s: new(-(-m // config["tile_M"]), n, dtype=torch.float32) for s in col_sums}
            args = {name: t[None] for name, t in (operands | sums).items()}
            epilogue.gemm(
                a[None], b[None], d[None], c if c is None else c[None], epi_args=args, **config
            )
            return sums

        if site not in self.best:
            fns = {}
            for i, config in enumerate(self.configs):
                try:
                    launch(config)
                    fns[i] = lambda config=config: launch(config)
                except Exception as error:  # a tile shape that this epilogue cannot take
                    print(f"  {site} {config}: {str(error)[:80]}")
            if len(self.configs) == 1:
                return launch(self.configs[0])
            times = race(fns, rounds=3, budget_ms=15)
            self.best[site] = self.configs[min(times, key=times.get)]
        return launch(self.best[site])

    def residual_norm(self, site, a, w, residual, gamma):
        scaled, h = new(self.m, self.h), new(self.m, self.h)
        sums = self.gemm(site, self.lib.rms_partial_epi, a, w, scaled, residual, ["sqsum"],
                         weight=gamma, resid_out=h)  # fmt: skip
        return scaled, h, self.final_reduce(sums["sqsum"], 1 / self.h, EPS)

    def norm_backward(self, site, dz, w, dh, h, gamma, corr):
        out = new(self.m, self.h)
        sums = self.gemm(site, self.lib.rms_bwd_apply_epi, dz, w.T, out, dh, col_sums=["dw"],
                         y=h, w=gamma, corr=corr)  # fmt: skip
        return out, sums["dw"].sum(0)

    def forward(self):
        f = self.wd.shape[1]
        p1, h1, r1 = self.residual_norm("o", self.a, self.wo, self.x, self.g1)
        gu, s, qkv = new(self.m, 2 * f), new(self.m, f), new(self.m, 3 * self.h)
        self.gemm("gate_up", self.lib.rstd_swiglu_preact_epi, p1, self.wgu, gu, rstd=r1, postact=s)
        p2, h2, r2 = self.residual_norm("down", s, self.wd, h1, self.g2)
        self.gemm("qkv", self.rotary.rstd_rope_posfreq_epi, p2, self.wqkv, qkv,
                  pos=self.pos, freq=self.freq, rstd=r2)  # fmt: skip
        return p1, h1, r1, gu, p2, h2, r2, qkv

    def step(self, dh, dqkv):
        p1, h1, r1, gu, p2, h2, r2, qkv = self.forward()
        dz, corr = self.rope_backward(dqkv, qkv, r2, self.cos, self.sin)
        dh2, dg2 = self.norm_backward("d_qkv", dz, self.wqkv, dh, h2, self.g2, corr)
        dgu, s = torch.empty_like(gu), new(self.m, self.wd.shape[1])
        sums = self.gemm("d_down", self.lib.dswiglu_rstd_preact_mod, dh2, self.wd.T, dgu, gu,
                         ["dsum"], rstd=r1, postact=s)  # fmt: skip
        corr = r1**3 * sums["dsum"].sum(-1) / -self.h
        dh1, dg1 = self.norm_backward("d_gate_up", dgu, self.wgu, dh2, h1, self.g1, corr)
        return dh1 @ self.wo, dh1, dh1.T @ self.a, dgu.T @ p1, dh2.T @ s, dz.T @ p2, dg1, dg2
