"""Loads a compiled kernel with CuTeDSL's C runtime, so a process need not import the compiler."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import struct
import threading
from collections.abc import Sequence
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


class Launcher:
    """An object file's function. It takes `count` integers and a stream, and returns a status."""

    def __init__(self, path: Path, count: int) -> None:
        self.path, self.lock = path, threading.Lock()
        self.module, self.function = ctypes.c_void_p(), ctypes.c_void_p()
        self.values = (ctypes.c_int64 * (count + 2))()
        start, size = ctypes.addressof(self.values), ctypes.sizeof(self.values)
        pointers = (ctypes.c_void_p * len(self.values))(*range(start, start + size, 8))
        self.arguments = self.function, pointers, ctypes.c_size_t(len(pointers))
        self.fill = struct.Struct(f"{len(self.values)}q").pack_into
        self.run = _runtime().CuteDSLRT_Function_Run
        code, library = path.read_bytes(), ctypes.c_char_p(bytes(runtime_library()))
        sized = code, ctypes.c_size_t(len(code)), ctypes.byref(library), ctypes.c_size_t(1)
        self._load("CuteDSLRT_Module_Create_From_Bytes", self.module, *sized)

    def _load(self, name: str, handle: ctypes.c_void_p, *arguments: Any) -> None:
        if error := getattr(_runtime(), name)(ctypes.byref(handle), *arguments):
            reason = _runtime().CuteDSLRT_GetErrorString(error).decode()
            raise RuntimeError(f"the kernel in {self.path} did not load: {reason}")

    def __call__(self, integers: Sequence[int], stream: int) -> None:
        with self.lock:
            if not self.function:  # only this part of loading needs a GPU
                name = self.path.stem.encode()
                self._load("CuteDSLRT_Module_Get_Function", self.function, self.module, name)
            self.fill(self.values, 0, *integers, stream, 0)
            if self.run(*self.arguments):
                raise RuntimeError(f"{self.path.stem} did not launch: CUDA error {self.values[-1]}")
