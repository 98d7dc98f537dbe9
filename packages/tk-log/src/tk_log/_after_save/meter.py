"""A meter's part: a flush that followed the restored save must count, or its sums count twice."""

import abc
import logging
import weakref

from tk_log._after_save.journal import note_meter_call, past_meter_calls
from tk_log._base.ranks import rank_and_size

logger = logging.getLogger("tk.log")

_loaded = weakref.WeakSet["ResumableMeter"]()


def any_meter_was_restored() -> bool:
    """Tell whether a live meter was given a state that held sums."""
    return bool(_loaded)


class ResumableMeter(abc.ABC):
    """Notes its calls after a save, and makes up for those that a restart does not repeat."""

    _wants_calls = False  # While true, each update and reset must call `_note` first.
    _restored_by: str | None = None  # "resume" or "fork", until the first update or reset.
    _name, _step, _last_call = "", -1, ""
    # If no journal knows what followed the restored save: its step, and those of later resets.
    _doubt: tuple[int, ...] = ()

    @abc.abstractmethod
    def _clear(self) -> None:
        """Forget all updates."""

    def _note_load(self, has_sums: bool) -> None:
        self._wants_calls, self._restored_by, self._doubt = False, None, ()
        (_loaded.add if has_sums else _loaded.discard)(self)

    def _on_checkpoint(self, name: str, event: str, step: int) -> bool:
        if event in ("resume", "fork"):
            self._restored_by = event
        elif step != self._step:
            if self._restored_by:
                self._catch_up(next_call=None)
            self._wants_calls = False
        if event != "step" or self._doubt:
            self._wants_calls, self._last_call = True, ""
        self._name, self._step = name, step
        return False

    def _note(self, call: str) -> None:
        """Take note of an "update" or a "reset". A flush is a reset."""
        if self._restored_by:
            self._catch_up(call)
        if self._doubt and call == "reset":
            self._settle_doubt()
        if call != self._last_call:
            self._last_call = call
            note_meter_call(self._name, call, self._step)
        self._wants_calls = call != "reset"  # What follows a reset changes no decision.

    def _catch_up(self, next_call: str | None) -> None:
        """Act before the restart's first call or, if none has come, at its first step."""
        source, self._restored_by = self._restored_by, None
        if next_call == "reset":  # The script repeats that call, and needs the restored sums.
            return
        calls = past_meter_calls(self._name, self._step) if source == "resume" else None
        if calls is None:
            self._doubt = (self._step,) if self in _loaded else ()
        elif "reset" in (calls[:1] if next_call else calls):
            self._clear()
        elif calls and not next_call:
            _warn(
                f"The meter {self._name!r} was updated after the save of step {self._step}, and "
                "the restart has lost that update. Update it before save or maybe_save."
            )

    def _settle_doubt(self) -> None:
        """Warn if resets follow the steps at a steady pace, and one was due after the save."""
        self._doubt = () if self._last_call else (*self._doubt, self._step)
        if len(self._doubt) == 3:
            (saved, first, second), self._doubt = self._doubt, ()
            if first - saved == second - first:
                _warn(
                    f"The meter {self._name!r} was flushed after the save of step {saved}, so its "
                    f"mean at step {first} counted the restored updates a second time. Flush it "
                    "before save or maybe_save."
                )


def _warn(message: str) -> None:
    if rank_and_size()[0] == 0:
        logger.warning("%s", message)
