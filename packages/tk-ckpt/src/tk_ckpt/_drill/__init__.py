"""`tk-ckpt drill`: kill and restart a user's script, and tell whether it stays the same run.

`command` runs the script in several `attempt`s, and `kills` chooses where they end. Inside each,
`probe` writes a trace. `comparison` holds the traces and the `outputs` against those of an unbroken
run, `variables` finds what a restart did not bring back, and `report` words the verdict.
"""
