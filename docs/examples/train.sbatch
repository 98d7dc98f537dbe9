#!/bin/bash
# Runs any tk script so that it survives preemption and the time limit:
#   sbatch train.sbatch language_model.py --out runs/gpt
# On GPUs, add --gpus-per-node=N and --ntasks-per-node=N.
#SBATCH --job-name=train
#SBATCH --ntasks=3
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Two minutes before the limit, every rank gets SIGUSR1. Allow for a step and a save.
#SBATCH --signal=USR1@120

# Preemption sends SIGTERM to this shell too, and the job would end with it before the ranks save.
trap : TERM

srun python "$@"
status=$?

# 138 is 128 + SIGUSR1: the ranks saved and left. After preemption, Slurm requeues by itself.
if ((status == 138)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
