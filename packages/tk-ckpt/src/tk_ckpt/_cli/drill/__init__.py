"""`tk-ckpt drill`: kill and restart a user's script, and tell whether it stays the same run.

`command` runs the script in several `attempt`s. Inside each, `tk_ckpt._probe` writes a trace.
`diagnosis` explains traces that differ.
"""
