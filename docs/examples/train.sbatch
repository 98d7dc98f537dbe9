#!/bin/bash
# Runs any tk script so that it comes back after preemption, the time limit or a lost rank:
#   sbatch train.sbatch language_model.py --out runs/gpt
# On GPUs, add --gpus-per-node=N and --ntasks-per-node=N. To stop it for good, use scancel.
#SBATCH --job-name=train
#SBATCH --ntasks=3
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Two minutes before the limit, every rank gets SIGUSR1. Allow for two steps and a save.
#SBATCH --signal=USR1@120

retries=${RETRIES:-3} # After failures. The count starts anew at each save before the time limit.

job=$SLURM_JOB_ID
[[ $SLURM_ARRAY_JOB_ID ]] && job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
failures=slurm-$job.failures # One line for each.
[[ $SLURM_RESTART_COUNT ]] || rm -f "$failures"

job_has() { [[ $(scontrol show job "$job") == *" $1"* ]]; }

# Records a failure, and says whether to try again.
may_retry() {
  echo "$1" >>"$failures" || return
  local count=$(($(wc -l <"$failures")))
  if ((count > retries)); then
    echo "train.sbatch: $1. Giving up after $count failures."
    return 1
  fi
  echo "train.sbatch: $1. Retry $count of $retries."
}

# When Slurm ends the job, this shell gets SIGTERM too. It must stay until the ranks have saved.
on_sigterm() {
  trap : TERM
  if job_has Reason=TimeLimit && may_retry "The job hit its time limit before it had stopped"; then
    scontrol requeue "$job"
  fi
}
trap on_sigterm TERM

# SIGUSR1 is ignored until a Checkpointer catches it, so status 138 always means "saved".
messages=$(mktemp) # srun's own.
srun --kill-on-bad-exit bash -c 'trap "" USR1; exec python "$@" 2>&1' python "$@" 2>"$messages" &
# `wait` returns early for a trap.
while wait $!; status=$?; kill -0 $! 2>/dev/null; do :; done
# Once a rank has exited, srun ends the slower ones, and reports their signal as its status.
grep -q "Exited with exit code 138" "$messages" && status=138
cat "$messages" >&2
rm -f "$messages"

# "Incomplete" leaves alone a job that was cancelled a moment ago.
if ((status == 0)); then
  rm -f "$failures"
elif ! job_has JobState=RUNNING; then
  : # Cancelled, or requeued already.
elif ((status == 138)); then
  rm -f "$failures"
  scontrol requeue Incomplete "$job"
elif job_has PreemptTime= && ! job_has PreemptTime=None; then
  # Slurm takes an exit during the GraceTime for the job's own end, and would not requeue it.
  scontrol requeue Incomplete "$job"
elif may_retry "srun ended with status $status"; then
  scontrol requeue Incomplete "$job"
fi
exit "$status"
