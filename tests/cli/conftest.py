import json

import pytest
from click.testing import CliRunner

from coda_algebra.cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command in an empty folder, and checks its exit code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(*words, code=0):
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in words else result.output

    return run


@pytest.fixture
def refused(cli):
    """Runs a command that must fail on its input, and returns the short message."""

    def run(*words):
        message = cli(*words, code=2)
        assert "Traceback" not in message and len(message.splitlines()) <= 8
        return message

    return run
