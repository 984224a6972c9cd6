"""What the command line says about a target."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from coda_algebra.cli.console import InputError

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
    def is_python(self) -> bool:
        return self.target.endswith(".py") or self.target.rpartition(":")[0].endswith(".py")

    @property
    def path(self) -> Path:
        """The file or folder that the target names, if it names one."""
        has_name = self.is_python and not self.target.endswith(".py")
        return Path(self.target.rpartition(":")[0] if has_name else self.target).expanduser()

    @property
    def values(self) -> dict[str, Any]:
        """`sizes`, each read as JSON if it is that, and otherwise as a string."""
        values: dict[str, Any] = dict(self.sizes)
        for name, text in self.sizes.items():
            with contextlib.suppress(ValueError):
                values[name] = json.loads(text.lower() if text in ("True", "False") else text)
        return values

    def sequences(self, longest: int | None = None) -> int:
        """How many sequences of equal length the tokens make up."""
        if self.batch is None:
            limit = min(longest or _SEQUENCE, _SEQUENCE, self.tokens)
            lengths = [n for n in range(limit // 4 + 1, limit + 1) if self.tokens % n == 0]
            if not lengths and longest and self.tokens > longest:
                problem = f"{self.tokens} tokens do not split into sequences of about {limit}"
                raise InputError(f"{problem}; give --batch, or other --tokens")
            return self.tokens // max(lengths, default=self.tokens)
        if self.tokens % self.batch:
            raise InputError(f"--batch {self.batch} does not divide --tokens {self.tokens}")
        return self.batch
