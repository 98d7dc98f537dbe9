"""The part of `tk-ckpt drill` that runs inside the user's script.

`calls` wraps a Checkpointer's methods. At each call it adds a record to the `trace`: a `digest` of
all that `survey` finds in `state` and among the variables of the `script`, and the size of each of
the script's output `files`. The `listener` adds tk's warnings.
"""
