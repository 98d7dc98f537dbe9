"""`tk-ckpt drill`: kill and restart a user's script, and tell whether it stays the same run.

`command` runs the script in several `attempt`s. Inside each, `probe` wraps the Checkpointer and
writes a `trace` of what `survey` sees at every step. `diagnosis` explains traces that differ.
"""
