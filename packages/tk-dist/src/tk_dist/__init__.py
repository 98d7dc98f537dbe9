"""One PyTorch script under python, torchrun, Slurm and MPI, with repeatable sums."""
