#!/bin/sh
# Runs a command as a pskv job under Slurm, with one worker in each task:
#
#     sbatch --nodes=2 --ntasks-per-node=4 job.sbatch python train.py --kv-store dist_sync
#
#SBATCH --job-name=pskv
#SBATCH --output=pskv-%j.log
set -eu

# A fresh secret, unless you gave one. srun hands it to the tasks in their environment.
if [ -z "${PSKV_SECRET-}${PSKV_SECRET_FILE-}" ]; then
    PSKV_SECRET=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
    export PSKV_SECRET
fi

# Some versions of srun do not inherit --cpus-per-task from sbatch.
exec srun --export=ALL --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    pskv-launch --launcher env --num-servers "$SLURM_JOB_NUM_NODES" "$@"
