"""The code blocks of the manual and the READMEs."""

import os
import re
import shlex
import sys
from importlib.metadata import entry_points

from strictness import warnings_are_errors

import forked
from scripts import REPOSITORY

RECIPES = REPOSITORY / "docs/recipes.md"  # Each is a script of its own, so it has its own tests.
PAGES = [
    REPOSITORY / "README.md",
    *sorted(REPOSITORY.glob("packages/*/README.md")),
    *sorted(REPOSITORY.glob("docs/**/*.md")),
]
_BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def snippets(page):
    """Return (language, code) for each block of Python or of tk's commands."""
    text = page.read_text("utf-8")
    return [
        (block[1], "\n" * text.count("\n", 0, block.start(2)) + block[2])  # Keeps line numbers.
        for block in _BLOCK.finditer(text)
        if block[1] == "python" or block[2].startswith("tk-")
    ]


def announced_warnings(code):
    """A block that shows a warning on purpose says so: `# warns: some of its words`."""
    return re.findall(r"# warns: (.+)", code)


def run_command(line):
    sys.argv = shlex.split(line, comments=True)
    [command] = entry_points(group="console_scripts", name=sys.argv[0])
    assert not command.load()(), line


def run_page(page, folder):
    """Run the page from top to bottom, and return its variables. Call it in `run_alone`."""
    os.chdir(folder)
    forked.enable()
    namespace = {"__name__": "__main__"}
    for language, code in snippets(page):
        with warnings_are_errors(announced_warnings(code)):
            if language == "python":
                exec(compile(code, str(page), "exec"), namespace)
            else:
                for line in code.strip().splitlines():
                    run_command(line)
    return namespace
