"""Collects tk's own warnings, which often name the reason for a failed drill."""

import inspect
import logging
import warnings
from typing import Any


class Listener(logging.Handler):
    """Hears both logged warnings and those of `warnings.warn`. All are still shown."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._heard: list[str] = []
        self._show, warnings.showwarning = warnings.showwarning, self._show_warning
        logging.getLogger("tk").addHandler(self)

    def take(self) -> list[str]:
        heard, self._heard = self._heard, []
        return heard

    def emit(self, record: logging.LogRecord) -> None:
        if record.name != "tk":  # That is the logger that tk-log gives to the script.
            self._heard.append(record.getMessage())
        # Python prints a warning by itself only if there is no handler at all.
        if not logging.getLogger().handlers and logging.lastResort:
            logging.lastResort.handle(record)

    def _show_warning(self, message: Warning | str, *args: Any, **kwargs: Any) -> None:
        # The warning's own file is the script's, so look at who called `warn`.
        modules = (each.frame.f_globals.get("__name__", "") for each in inspect.stack(0)[1:])
        if next((name for name in modules if "warnings" not in name), "").startswith("tk_"):
            self._heard.append(str(message))
        self._show(message, *args, **kwargs)
