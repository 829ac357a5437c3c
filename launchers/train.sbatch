#!/bin/bash
# Trains under Slurm, and requeues the job at the time limit or on preemption until training finishes.
# Submit it where `supcon-mpl` is on the PATH, with the arguments of `train`, or `experiment` and its arguments:
#
#   sbatch --nodes 2 --ntasks-per-node 4 --gpus-per-node 4 --cpus-per-task 4 \
#       launchers/train.sbatch supcon-mpl data.labeled=SHARDS --out RUN
#
#SBATCH --job-name=supcon-mpl
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

STOPPED_AND_SAVED=75
[ "$1" = experiment ] || set -- train "$@"

# Some releases of Slurm do not pass sbatch's --cpus-per-task to srun.
[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"

# No --kill-on-bad-exit: ranks detect a dead peer themselves, and it would truncate rank 0's final output.
srun --kill-on-bad-exit=0 --wait=60 supcon-mpl "$@"
status=$?
if [ "$status" -eq "$STOPPED_AND_SAVED" ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
