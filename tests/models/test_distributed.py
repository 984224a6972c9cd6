"""DDP and FSDP2: two CPU processes over gloo, or one GPU over NCCL, started with torchrun."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def test_ddp_and_fsdp(device, tmp_path):
    root = Path(__file__).parents[2]
    paths = [str(root), str(root / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    processes = f"--nproc-per-node={2 if device == 'cpu' else 1}"
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*launcher, processes, __file__, device],
        env=os.environ | loopback | {"PYTHONPATH": os.pathsep.join(paths)},
        cwd=tmp_path, capture_output=True, text=True, timeout=500, check=False,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr[-6000:]
    assert "all engines agree with eager" in done.stdout


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def compare(model, reference, device):
    """Check two steps of a parallel model against the mean gradient of eager copies."""
    from models import zoo
    from models.parity import error, fused, watching_regions

    tolerance = 1e-4 if device == "cpu" else 0.05
    for _ in range(2):
        batch = zoo.batch(device)
        model.zero_grad()
        reference.zero_grad()
        with fused(device), watching_regions() as regions:
            got, expected = model(**batch), reference(**batch)
            assert regions.call_count > reference.config.num_hidden_layers
            assert error(got.logits.detach(), expected.logits.detach()) < tolerance
            got.loss.backward()
        expected.loss.backward()
        assert error(got.loss.detach(), expected.loss.detach()) < tolerance
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            dist.all_reduce(theirs.grad)
            assert error(whole(ours.grad), theirs.grad / dist.get_world_size()) < tolerance


def main(device):
    from models import zoo
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.nn.parallel import DistributedDataParallel

    import coda_algebra as ca
    from coda_algebra.capture import backend

    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    torch.manual_seed(0)
    reference = zoo.language_model(device=device, num_hidden_layers=3)
    torch.manual_seed(1 + dist.get_rank())

    compare(DistributedDataParallel(ca.compile(copy.deepcopy(reference))), reference, device)
    wrapped = DistributedDataParallel(copy.deepcopy(reference), bucket_cap_mb=1)
    compare(torch.compile(wrapped, backend=backend), reference, device)

    model, mesh = copy.deepcopy(reference), init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    fast = ca.compile(model)
    fast.set_requires_gradient_sync(True)
    compare(fast, reference, device)

    batch = zoo.batch(device)
    output = fast(**batch)
    output.loss.backward()
    torch.optim.SGD(fast.parameters(), lr=1.0).step()
    expected = reference(**batch).logits.float()
    assert (output.logits - expected).norm() < 0.05 * expected.norm()

    print("all engines agree with eager")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
