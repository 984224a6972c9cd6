"""Compiles a generated module's kernels, side by side, into a cache on disk.

An entry's name is a digest of the kernel, of this library and of the compiler. It appears by a
rename, under a lock, so neither a killed process nor several ranks can leave a broken one.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import importlib.util
import multiprocessing
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

from filelock import FileLock

from coda_algebra.lower.device.kernel import Kernel, counts
from coda_algebra.lower.device.loading import Launcher, runtime_library
from coda_algebra.lower.device.operands import (
    ColumnTiling,
    GemmTiling,
    Pairing,
    RowTiling,
    Swapping,
    Transposing,
)

_COMPILERS = ("nvidia-cutlass-dsl", "quack-kernels")
_WORKER = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("coda_generated", sys.argv[1])
sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
getattr(sys.modules.get(sys.argv[2]) or importlib.import_module(sys.argv[2]), "compile_kernels")(
    module, sys.argv[3:]
)
"""
_queue: list[Kernel] = []  # what forked workers compile
_building: dict[Path, Callable[[], str]] = {}  # waits for an entry's compiler, and gives its log


def cache_folder() -> Path:
    """`$CODA_CACHE`, or `coda-algebra` in the user's cache folder. It is safe to delete."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "coda-algebra"
    folder = Path(os.environ.get("CODA_CACHE") or default).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_whole(path: Path, content: bytes) -> None:
    """Write a file of the cache, which other processes then see whole or not at all."""
    draft = path.with_suffix(f".{os.getpid()}.partial")
    draft.write_bytes(content)
    draft.replace(path)


@functools.cache
def toolchain() -> str:
    """A digest of the device library and the compilers."""
    here = Path(__file__)
    library = sorted(here.parent.glob("*.py")) if __name__.endswith(".device.build") else [here]
    cuda = runtime_library().parts[-3]
    versions = [platform.machine(), cuda, *map(importlib.metadata.version, _COMPILERS)]
    return hashlib.sha256(repr((versions, [p.read_bytes() for p in library])).encode()).hexdigest()


def entry(kernel: Kernel) -> Path:
    """Where the kernel's object file is kept. The file's stem is also its function's name."""
    digest = hashlib.sha256((toolchain() + kernel.identity).encode()).hexdigest()
    return cache_folder() / f"coda_{digest[:40]}.o"


def kernels_of(module: ModuleType) -> dict[str, Kernel]:
    return {name: value for name, value in vars(module).items() if isinstance(value, Kernel)}


def build(module: ModuleType) -> None:
    """Start compiling what the cache lacks. A kernel's first launch waits for it."""
    kernels = kernels_of(module)
    paths = {entry(kernel): name for name, kernel in kernels.items()}
    missing = {
        path: name for path, name in paths.items() if not (path.exists() or path in _building)
    }
    if missing:
        log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (read by `wait`)
        # The compiler never sees a GPU, so it can fork, and it runs the same without one.
        blind = {"CUDA_VISIBLE_DEVICES": "", "QUACK_ARCH": "90", "CUTE_DSL_ARCH": "sm_90a"}
        blind["CUTE_DSL_ENABLE_TVM_FFI"] = "0"  # `Launcher` takes plain C functions
        environment = {**os.environ, **blind, "PYTHONPATH": os.pathsep.join(sys.path)}
        home = "coda_generated" if __name__ == module.__name__ else __name__
        command = [sys.executable, "-c", _WORKER, str(module.__file__), home, *missing.values()]
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)

        @functools.cache
        def wait() -> str:
            process.wait()
            with log:
                log.seek(0)
                for path in missing:
                    del _building[path]
                return log.read()

        _building.update(dict.fromkeys(missing, wait))
        counts["compiles"] += len(missing)
    for kernel in kernels.values():
        path = entry(kernel)
        kernel.load = functools.partial(_load, path, kernel.count, _building.get(path, str))


def build_scope(scope: Mapping[str, Any]) -> None:
    """`build`, for the module that has these globals."""
    module = ModuleType(scope["__name__"])
    vars(module).update(scope)
    build(module)


def finished(path: Path) -> Path:
    """Wait until the entry is there."""
    return _waited(path, _building.get(path, str))


def _waited(path: Path, wait: Callable[[], str]) -> Path:
    log = wait()
    if not path.exists():
        raise RuntimeError(f"a generated kernel did not compile into {path}:\n{log[-6000:]}")
    return path


def _load(path: Path, count: int, wait: Callable[[], str]) -> Launcher:
    return _opened(_waited(path, wait), count)


_opened = functools.cache(Launcher)


def compile_kernels(module: ModuleType, names: Sequence[str]) -> None:
    """The compiler process: import once, then fork a worker for each core."""
    _programs()
    _queue.extend(getattr(module, name) for name in names)
    workers = min(len(names), len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        list(pool.map(_compile, range(len(names))))


def _programs() -> dict[type, Any]:
    from coda_algebra.lower.device.gemm import GemmProgram
    from coda_algebra.lower.device.streaming import ColumnProgram, RowProgram
    from coda_algebra.lower.device.swaps import PairingProgram, SwappingProgram
    from coda_algebra.lower.device.transposing import TransposingProgram

    return {
        GemmTiling: GemmProgram,
        RowTiling: RowProgram,
        ColumnTiling: ColumnProgram,
        Pairing: PairingProgram,
        Swapping: SwappingProgram,
        Transposing: TransposingProgram,
    }


def _compile(index: int) -> None:
    from cutlass import Int64, cute

    kernel = _queue[index]
    path = entry(kernel)
    with FileLock(path.with_suffix(".lock")):
        if path.exists():
            return
        program = _programs()[type(kernel.tiling)](kernel)
        type(program).kernel.set_name_prefix(path.stem[:13])
        arguments = tuple(Int64(0) for _ in range(kernel.count)), cute.runtime.make_fake_stream()
        write_whole(path, cute.compile(program, *arguments).dump_to_object(path.stem))
