"""Runs the examples of a page of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_examples(page, **given):
    names = {"__name__": f"manual.{page.stem}", **given}
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(compile(example, page.name, "exec"), names)
    return names
