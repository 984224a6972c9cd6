"""Loads a compiled kernel with CuTeDSL's C runtime, so a process need not import the compiler."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any


@functools.cache
def runtime_library() -> Path:
    """Of those installed, the one for the newest CUDA that the driver runs, as CuTeDSL chooses."""
    spec, driver = importlib.util.find_spec("cutlass"), ctypes.c_int(1 << 30)
    assert spec and spec.origin
    with contextlib.suppress(OSError):  # kernels compile without a driver
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    installed = Path(spec.origin).parents[2].glob("cu*/lib/libcute_dsl_runtime.so")
    usable = [x for x in installed if int(x.parts[-3][2:]) <= driver.value // 1000]
    if not usable:
        raise RuntimeError("nvidia-cutlass-dsl is not installed for a CUDA that this driver runs")
    return max(usable)


@functools.cache
def _runtime() -> Any:
    library = ctypes.CDLL(str(runtime_library()))
    library.CuteDSLRT_GetErrorString.restype = ctypes.c_char_p
    return library


class Cells:
    """Integers that launches read where they lie. Hold `lock` from `fill` to the last launch.

    `fill(stream, *values)` sets the first `varying` of them, and the `fixed` ones follow.
    """

    def __init__(self, varying: int, fixed: Sequence[int] = ()) -> None:
        self.array, self.lock = (ctypes.c_int64 * (2 + varying + len(fixed)))(), threading.Lock()
        self.array[2 + varying :] = [*fixed]  # a status and the stream come first
        self.fill = functools.partial(struct.Struct(f"{1 + varying}q").pack_into, self.array, 8)

    def pointers(self, positions: Iterable[int]) -> Any:
        """What a compiled function takes: some of the integers, then the stream and the status."""
        addresses = [ctypes.addressof(self.array) + 8 * (2 + i) for i in (*positions, -1, -2)]
        return (ctypes.c_void_p * len(addresses))(*addresses)

    def failure(self, path: Path) -> RuntimeError:
        return RuntimeError(f"the kernel in {path} did not launch: CUDA error {self.array[0]}")


class Launcher:
    """An object file's function, which takes `count` integers and a stream."""

    def __init__(self, path: Path, count: int) -> None:
        self.path, self.module, self.count = path, ctypes.c_void_p(), count
        self.cells = Cells(count)
        code, library = path.read_bytes(), ctypes.c_char_p(bytes(runtime_library()))
        sized = code, ctypes.c_size_t(len(code)), ctypes.byref(library), ctypes.c_size_t(1)
        self._load("CuteDSLRT_Module_Create_From_Bytes", self.module, *sized)

    def _load(self, name: str, handle: ctypes.c_void_p, *arguments: Any) -> None:
        if error := getattr(_runtime(), name)(ctypes.byref(handle), *arguments):
            reason = _runtime().CuteDSLRT_GetErrorString(error).decode()
            raise RuntimeError(f"the kernel in {self.path} did not load: {reason}")

    @functools.cached_property
    def _function(self) -> ctypes.c_void_p:
        """Only this part of loading needs a GPU."""
        function = ctypes.c_void_p()
        self._load("CuteDSLRT_Module_Get_Function", function, self.module, self.path.stem.encode())
        return function

    def bound(self, cells: Cells, positions: Iterable[int]) -> Callable[[], int]:
        """A launch on some of the cells, which must outlive it. It returns 0 unless it fails."""
        with self.cells.lock:
            arguments = self._function, cells.pointers(positions), ctypes.c_size_t(self.count + 2)
        return functools.partial(_runtime().CuteDSLRT_Function_Run, *arguments)

    @functools.cached_property
    def _launch(self) -> Callable[[], int]:
        return self.bound(self.cells, range(self.count))

    def __call__(self, integers: Sequence[int], stream: int) -> None:
        launch, cells = self._launch, self.cells
        with cells.lock:
            cells.fill(stream, *integers)
            if launch():
                raise cells.failure(self.path)
