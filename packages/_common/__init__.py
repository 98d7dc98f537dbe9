"""Plumbing that several packages need. Each wheel carries its own copy, as `tk_NAME._common`.

So imports here are relative, and each package has its own copy of any module-level state.
"""

import logging

PACKAGE = __name__.partition(".")[0].replace("_", "-")

logger = logging.getLogger(PACKAGE.replace("-", "."))
