"""What a script logs after a checkpoint and before its next step, which a restart would lose.

In `maybe_save(step); run.log(step, meters.flush())` the checkpoint has neither the row nor the
flush, and a restart goes on with the next step. So a Run or a Table notes in a journal what
happens from each save to the next step, and a restart keeps the part that it does not repeat.

A Checkpointer says where the steps fall. It calls `_on_checkpoint(name, event, step)` on each
entry of its state that has the method, with the event "step" at each `maybe_save`, "save" before
each snapshot, and "resume" or "fork" after loading from its own folder or from another. For
"step", a true result says that a row is due before the next step, so SIGTERM waits for it.
"""
