"""The part of `tk-ckpt drill` that runs inside the user's script.

`calls` wraps a Checkpointer's methods, and writes a `trace` of what `survey` sees at each call.
"""
