"""Generated kernels compile for sm_90a without a GPU, into a cache that can be trusted."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
from kernel_cases import CASES, residual_norm_swiglu

from coda_algebra.lower import module as lowering
from coda_algebra.lower.device import build
from coda_algebra.lower.device.loading import Launcher
from coda_algebra.lower.expressions import VOCABULARY, has_spelling
from coda_algebra.runtime import gpu

pytest.importorskip("cutlass", reason="needs the gpu extra")

FATBIN, ARCHITECTURE_AT = bytes.fromhex("50ed55ba"), 44
LOAD_ALL = (
    "import sys; from coda_algebra.runtime import gpu;"
    "from coda_algebra.lower.device import build;"
    "[kernel.load() for kernel in build.kernels_of(gpu.imported(sys.argv[1])).values()]"
)


def entries(module):
    return [build.entry(kernel) for kernel in build.kernels_of(module).values()]


def declared(schedule, monkeypatch):
    """The cache entries of a schedule's kernels, without compiling them."""
    monkeypatch.setattr(gpu, "build", lambda module: None)
    module = gpu.imported(lowering.source([schedule]))
    monkeypatch.delitem(sys.modules, module.__name__)
    return entries(module)


def test_every_kind_of_kernel_compiles_without_a_gpu():
    module = gpu.imported(lowering.source([case() for case in CASES.values()]))
    assert len(entries(module)) >= 2 * len(CASES)
    for path in entries(module):
        compiled = build.finished(path).read_bytes()
        assert compiled[compiled.index(FATBIN) + ARCHITECTURE_AT] == 90


def test_the_vocabulary_covers_every_elementwise_primitive():
    from coda_algebra import ir
    from coda_algebra.lower.device import values

    assert all(map(has_spelling, filter(ir.is_elementwise, ir.PRIMITIVES)))
    assert all(hasattr(values, name) for name in VOCABULARY)


def test_a_kernels_entry_depends_on_its_widths_and_not_on_names(monkeypatch):
    plain, wider = residual_norm_swiglu(h=256), residual_norm_swiglu(h=512)
    names = {node: f"weights.{i}" for i, node in enumerate(plain.forward.inputs)}
    renamed = SimpleNamespace(**vars(plain) | {"names": names})
    assert lowering.source([renamed]) != lowering.source([plain])
    assert declared(renamed, monkeypatch) == declared(plain, monkeypatch)
    assert not set(declared(wider, monkeypatch)) & set(declared(plain, monkeypatch))


def test_processes_share_a_cache_that_a_killed_one_left_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("CODA_CACHE", str(tmp_path))
    schedule = CASES["interleaved_gate"]()
    (path,) = declared(schedule, monkeypatch)
    path.with_suffix(".1.partial").write_bytes(b"half an object file")
    path.with_suffix(".lock").touch()
    command = [sys.executable, "-c", LOAD_ALL, lowering.source([schedule])]
    ranks = [subprocess.Popen(command) for _ in range(2)]
    assert [rank.wait() for rank in ranks] == [0, 0]
    assert list(tmp_path.glob("*.o")) == [path]


def test_only_the_compilers_process_imports_the_compiler():
    script = f"{LOAD_ALL}; assert not {{'cutlass', 'quack'}} & set(sys.modules)"
    command = [sys.executable, "-c", script, lowering.source([CASES["interleaved_gate"]()])]
    assert subprocess.run(command).returncode == 0


def test_a_damaged_entry_is_an_error_that_names_it(tmp_path):
    (path := tmp_path / "coda_damaged.o").write_bytes(b"half an object file")
    with pytest.raises(RuntimeError, match=r"coda_damaged\.o did not load"):
        Launcher(path, 2)


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install '.\[gpu\]'"):
        gpu.imported("")
