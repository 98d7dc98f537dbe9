"""The job that saves: its ranks, their votes, and signals."""
