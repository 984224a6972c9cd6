"""What the command line says about a target."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from coda_algebra.cli.errors import InputError

BUILT_IN = ("llama", "coda-layer", "gpt", "swiglu", "lm-head", "lora")
MAX_TOKENS = 2**24
_SEQUENCE = 4096


class Settings(NamedTuple):
    target: str
    tokens: int
    batch: int | None
    dtype: str
    training: bool
    sizes: Mapping[str, str]
    inputs: Mapping[str, str]
    device: str | None
    trust_remote_code: bool

    @property
    def name(self) -> str:
        """In `file.py:name`, the name. Other targets have none."""
        file, _, name = self.target.rpartition(":")
        return name if file.endswith(".py") else ""

    @property
    def path(self) -> Path:
        """The file or folder that the target names, if it names one."""
        file = self.target.rpartition(":")[0]
        return Path(file if file.endswith(".py") else self.target).expanduser()

    @property
    def is_python(self) -> bool:
        return self.path.suffix == ".py"

    @property
    def values(self) -> dict[str, Any]:
        """`sizes`, each read as JSON if it is that, and otherwise as a string."""
        values: dict[str, Any] = dict(self.sizes)
        for name, text in self.sizes.items():
            with contextlib.suppress(ValueError):
                values[name] = json.loads(text.lower() if text in ("True", "False") else text)
        return values

    def sequences(self, longest: int | None = None) -> int:
        """How many sequences of equal length the tokens make up. A model may set the `longest`."""
        if self.batch is not None:
            if self.tokens % self.batch:
                raise InputError(f"--batch {self.batch} does not divide --tokens {self.tokens}")
            return self.batch
        limit = min(longest or _SEQUENCE, _SEQUENCE, self.tokens)
        for length in range(limit, limit // 4, -1):  # shorter ones would hide attention's cost
            if self.tokens % length == 0:
                return self.tokens // length
        if longest and self.tokens > longest:
            problem = f"{self.tokens} tokens do not split into sequences of about {limit}"
            raise InputError(f"{problem}; give --batch, or other --tokens")
        return 1
