#!/usr/bin/env bash
# The batch script that slurm.sh submits: slurm_job.sh MAX_RESTARTS COMMAND...
set -uo pipefail
max_restarts=$1
shift

# Only scancel and Slurm's own pre-emption signal this script. It stays, so that the tasks can save.
cancelled=false
trap 'cancelled=true' TERM

# Some versions of srun do not inherit --cpus-per-task.
DLMJAX_CLUSTER=slurm srun "--cpus-per-task=${SLURM_CPUS_PER_TASK:-1}" "$@"
status=$?

# Above 128 a signal or a lost host ended the run. A mistake or a divergence would only come again.
if ((status > 128)) && ! $cancelled; then
    if ((${SLURM_RESTART_COUNT:-0} < max_restarts)); then
        echo "The run ended with status $status. Requeueing it." >&2
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "The run ended with status $status, and has had its $max_restarts restart(s)." >&2
    fi
fi
exit "$status"
