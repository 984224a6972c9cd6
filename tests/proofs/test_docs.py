"""The examples in the verifier's page run, and print what the page shows."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "verifying.md"


def test_the_examples_print_what_is_shown(capsys):
    namespace = {}
    blocks = re.findall(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", PAGE.read_text(), re.S)
    assert len(blocks) >= 5
    for code, shown in blocks:
        exec(compile(code, "example.py", "exec"), namespace)
        # Measured errors depend on the CPU, and source text is not at hand for `exec`.
        printed, expected = (
            re.sub(r"\d\.\de-\d\d|: `.*`", "", text) for text in (capsys.readouterr().out, shown)
        )
        assert printed == expected
