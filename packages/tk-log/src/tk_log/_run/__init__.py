"""`Run`: the writing end of a run folder."""
