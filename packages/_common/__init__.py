"""Plumbing that several packages need. Each wheel carries its own copy, as `tk_NAME._common`.

So imports here are relative, and each package has its own copy of any module-level state.
"""

import logging
import sys

PACKAGE = __name__.partition(".")[0].replace("_", "-")

logger = logging.getLogger(PACKAGE.replace("-", "."))


def announce(text: str, *, always: bool) -> None:
    """Log at INFO. With `always`, a script that has set up no logging gets the line on stderr."""
    logger.info("%s", text)
    has_level = logger.level or logging.getLogger("tk").level
    if always and not has_level and not logger.hasHandlers():
        print(text, file=sys.stderr, flush=True)
