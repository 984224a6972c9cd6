"""Running users' Python files, and writing files whole or not at all."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from coda_algebra.cli.errors import InputError

MAX_BYTES = 10_000_000


def read(path: Path) -> bytes:
    """The contents of a source or config file."""
    try:
        with path.open("rb") as file:
            contents = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(contents) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES // 10**6} MB, the limit for code and configs")
    return contents


def run(path: Path) -> ModuleType:
    """Import a file. It can import its neighbours, and its `__main__` block does not run."""
    contents = read(path)
    try:
        code = compile(contents, os.path.abspath(path), "exec", dont_inherit=True)
    except ValueError as error:
        raise InputError(f"{path} is not Python source in UTF-8: {error}") from None
    module = ModuleType(f"_user_file_{len(sys.modules)}")
    module.__file__ = code.co_filename
    sys.modules[module.__name__] = module  # Dynamo and dataclasses look modules up by name
    sys.path.insert(0, os.path.dirname(code.co_filename))
    try:
        exec(code, vars(module))
    except SystemExit as error:
        raise InputError(f"{path} called exit({error.code!r}) as it was imported") from None
    return module


def check_destination(path: Path | None, source: Path) -> None:
    """Refuse, before any work is done, an output that cannot be written or that is the input."""
    if path is None:
        return
    if not path.resolve().parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if path.resolve() in (source.resolve(), (source / "config.json").resolve()):
        raise InputError(f"{path} is the target itself, and would be overwritten")


def write(path: Path, text: str) -> None:
    """Replace a file in one step. If that fails, it keeps what it held."""
    try:
        if path.exists() and not path.is_file():  # a pipe or a device, which must not be replaced
            path.write_text(text, encoding="utf-8")
            return
        real = path.resolve()
        with tempfile.TemporaryDirectory(dir=real.parent, prefix=".coda-") as folder:
            draft = Path(folder, real.name)
            draft.write_text(text, encoding="utf-8")
            if real.exists():
                shutil.copymode(real, draft)
            draft.replace(real)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
