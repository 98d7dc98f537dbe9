"""Treat every warning as an error, whether it comes through `warnings` or a tk logger."""

import contextlib
import logging
import tempfile
import warnings
from pathlib import Path


def _is_a_dependencys_own_business(category, filename):
    """Libraries deprecate each other's functions, which neither tk nor its users can mend."""
    parts = Path(filename).parts
    installed = parts[parts.index("site-packages") + 1] if "site-packages" in parts else "tk_"
    outdated = issubclass(category, DeprecationWarning | PendingDeprecationWarning | FutureWarning)
    # timm imports wandb if it can, and a new pydantic warns of an old wandb.
    return installed == "pydantic" or (outdated and not installed.startswith("tk_"))


@contextlib.contextmanager
def warnings_are_errors(expected=()):
    """Fail after the block, unless its warnings are just those that hold an `expected` text.

    They are collected and not raised, since a thread, a forked worker or an `except` clause
    could swallow an exception.
    """
    make_record = logging.getLogRecordFactory()
    with tempfile.TemporaryFile("a+", buffering=1) as seen, warnings.catch_warnings():

        def note(text):
            seen.write(" ".join(text.split()) + "\n")

        def show(message, category, filename, lineno, *_):
            if not _is_a_dependencys_own_business(category, filename):
                note(f"{filename}:{lineno}: {category.__name__}: {message}")

        def watch(*args, **kwargs):
            record = make_record(*args, **kwargs)
            if record.levelno >= logging.WARNING and str(record.name).startswith("tk."):
                note(f"{record.name}: {record.getMessage()}")
            return record

        warnings.simplefilter("always")
        warnings.showwarning = show
        logging.setLogRecordFactory(watch)
        try:
            yield
        finally:
            logging.setLogRecordFactory(make_record)
        seen.seek(0)
        lines = seen.read().splitlines()
    unexpected = [line for line in lines if not any(text in line for text in expected)]
    assert not unexpected, "\n".join(["Sound code gave warnings:", *unexpected])
    missing = [text for text in expected if not any(text in line for line in lines)]
    assert not missing, f"No warning says {missing}."
