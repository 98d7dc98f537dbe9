"""The part of `tk-ckpt drill` that runs inside the user's script.

`calls` wraps a Checkpointer's methods. At each call it adds a record to the `trace`: the `digests`
of `state` and of the variables of the `script`, and the sizes of its output `files`.
"""
