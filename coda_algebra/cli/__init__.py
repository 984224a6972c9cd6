"""The `coda-algebra` command. Each subcommand imports what it needs, so `--help` loads no torch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from coda_algebra.cli import console, files
from coda_algebra.cli.console import Result
from coda_algebra.cli.errors import InputError
from coda_algebra.cli.settings import BUILT_IN, MAX_TOKENS, Settings

_EXITS = """\b
Exit codes: 0 all is proved, 1 something is refuted,
            2 bad input, 3 something is undecided."""
_TARGETS = f"""\b
TARGET is one of
  a built-in block: {", ".join(BUILT_IN)}
  file.py:name
  a Hugging Face model's name, folder or config.json"""
_OUTPUT = click.Path(dir_okay=False, readable=False, path_type=Path)


@click.group(epilog=_EXITS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="coda-algebra")
def main() -> None:
    """Verify reparameterizations of PyTorch blocks, and fuse them into GEMM epilogues."""


def _reported(work: Callable[..., Result]) -> Callable[..., None]:
    """Add the options that every command has, print the result, and exit with its code."""

    @click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
    @click.option("--traceback", is_flag=True, help="Show the stack of an error.")
    @functools.wraps(work)
    def command(as_json: bool, traceback: bool, **options: Any) -> None:
        console.report(functools.partial(work, **options), as_json, traceback)

    return command


def _pairs(context: click.Context, option: click.Parameter, texts: list[str]) -> dict[str, str]:
    if bad := [text for text in texts if "=" not in text]:
        raise click.BadParameter(f"{bad[0]!r} is not of the form {option.metavar}")
    return dict(text.split("=", 1) for text in texts)


def _with_target(work: Callable[..., Result]) -> Callable[..., Result]:
    """Add TARGET and its options, and hand them over as one `Settings`."""
    count = click.IntRange(1, MAX_TOKENS)
    pairs: dict[str, Any] = {"multiple": True, "callback": _pairs}

    @click.argument("target")
    @click.option("--tokens", type=count, metavar="N", default=16384, show_default=True,
                  help="Tokens in all sequences together.")  # fmt: skip
    @click.option("--batch", type=count, metavar="N",
                  help="Sequences. By default, the fewest of up to 4096 tokens each.")  # fmt: skip
    @click.option("--dtype", type=click.Choice(["bfloat16", "float16", "float32"]),
                  default="bfloat16", show_default=True)  # fmt: skip
    @click.option("--training/--inference", default=True, help="With a backward, or without.")
    @click.option("--set", "-s", "sizes", metavar="NAME=VALUE", **pairs,
                  help="A width of a block, or a key of a model's config.")  # fmt: skip
    @click.option("--input", "-i", "inputs", metavar="NAME=SPEC", **pairs,
                  help="An argument of file.py:name, such as x='M 4096'.")  # fmt: skip
    @click.option("--device", help="Where the example inputs live, such as meta, cpu or cuda.")
    @click.option("--trust-remote-code", is_flag=True, help="Run a model's own Python files.")
    @functools.wraps(work)
    def command(**options: Any) -> Result:
        settings = Settings(**{name: options.pop(name) for name in Settings._fields})
        return work(settings, **options)

    return command


@main.command(epilog=_EXITS)
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--only", "-k", metavar="TEXT", default="", help="Only claims with this in the name.")
@click.option("--time-limit", type=click.FloatRange(0, 3600, min_open=True), metavar="SECONDS",
              help="For each claim. By default, that of coda_algebra.verify.")  # fmt: skip
@click.option("--floats", is_flag=True, help="Also measure both sides in bfloat16 and float16.")
@click.option("--full", is_flag=True, help="Print the derivations too.")
@_reported
def verify(file: Path, only: str, time_limit: float | None, floats: bool, full: bool) -> Result:
    """Decide the claims in a Python file.

    FILE defines `before`, `after` and `inputs`, or CLAIMS, a list of dicts with those keys.
    """
    from coda_algebra.cli import claims

    options = {"floats": floats} | ({"time_limit": time_limit} if time_limit else {})
    return claims.decide(claims.read(file, only), options, full)


@main.command()
@click.argument("file", type=click.Path(path_type=Path), required=False)
@click.option("--only", "-k", metavar="TEXT", default="", help="Only rules with this in the name.")
@_reported
def rules(file: Path | None, only: str) -> Result:
    """List each rule with its identity, conditions and proof.

    The rules that FILE declares are listed too.
    """
    from coda_algebra.cli import rulebook

    if file:
        files.run(file)
    return rulebook.listed(only)


@main.command(epilog=_TARGETS)
@click.option("--html", type=_OUTPUT, metavar="FILE", help="Also draw the plan, as one page.")
@click.option("--full", is_flag=True, help="Print every step, and the whole proof.")
@_reported
@_with_target
def plan(settings: Settings, html: Path | None, full: bool) -> Result:
    """Print and prove a fusion plan. It needs no weights and no GPU."""
    files.check_destination(html, settings.path)
    from coda_algebra.cli import plans

    return plans.shown(settings, html, full)


@main.command(epilog=_TARGETS)
@click.option("--output", "-o", type=_OUTPUT, metavar="FILE", help="By default, standard output.")
@_reported
@_with_target
def lower(settings: Settings, output: Path | None) -> Result:
    """Write the kernels as a module that runs without coda_algebra."""
    files.check_destination(output, settings.path)
    from coda_algebra.cli import plans

    return plans.lowered(settings, output)


@main.command(epilog=_TARGETS)
@click.option("--against", type=click.Choice(["eager", "torch.compile"]), multiple=True,
              default=["eager", "torch.compile"],
              help="A peer to time. By default, both.")  # fmt: skip
@click.option("--rounds", type=click.IntRange(1, 1000), metavar="N", default=7, show_default=True,
              help="Turns that each contender takes.")  # fmt: skip
@click.option("--tune", is_flag=True, help="Tune the kernels' tilings first.")
@_reported
@_with_target
def bench(settings: Settings, against: tuple[str, ...], rounds: int, tune: bool) -> Result:
    """Time a target against eager, torch.compile and the floor."""
    if settings.device == "meta":
        raise InputError("bench needs real tensors: use --device cuda or --device cpu")
    from coda_algebra.cli import benchmark

    return benchmark.run(settings, against, rounds, tune)
