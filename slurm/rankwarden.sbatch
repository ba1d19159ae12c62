#!/bin/bash
# Usage: sbatch -N2 slurm/rankwarden.sbatch run --nproc-per-node 8 train.py
#        sbatch -N2 slurm/rankwarden.sbatch up job.toml
#
# Two minutes before the time limit the job is stopped in order, and requeued. Options on
# sbatch's command line override these; give a longer warning if your checkpoint needs it.
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --no-kill

# With exec, the warning reaches rankwarden and not this shell.
exec "${RANKWARDEN:-rankwarden}" slurm "$@"
