#!/usr/bin/env bash
# Trains under Slurm for as many time limits as it takes: saves shortly before each, goes back into
# the queue, and resumes. Options on the command line override those here. See docs/planning.md.
#
#   sbatch --nodes=8 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 --time=24:00:00 \
#       train.sbatch CONFIG [key=value ...]
#
#SBATCH --job-name=longship
#SBATCH --requeue
#SBATCH --open-mode=append
# The warning must leave time for a step, a validation and a save. B: sends it to this script alone.
#SBATCH --signal=B:USR1@600
set -uo pipefail

log_message() { echo "train.sbatch: $*" >&2; }

if [[ -z ${SLURM_JOB_ID:-} || $# == 0 ]]; then
    log_message "usage: sbatch [OPTION ...] train.sbatch CONFIG [key=value ...]"
    exit 2
fi

# Drops --rewind after a requeue, or it would quarantine all checkpoints since the first start.
arguments=()
while (($#)); do
    case ${SLURM_RESTART_COUNT:-0}:$1 in
    [1-9]*:--rewind) shift ;;
    [1-9]*:--rewind=*) ;;
    *) arguments+=("$1") ;;
    esac
    shift
done

program=longship
[[ -x build/longship ]] && program=build/longship

# Some versions of srun do not take this from the job. It has no default here: any value would keep
# the ranks from the other cores of an --exclusive job, and clash with --cpus-per-gpu.
[[ -n ${SLURM_CPUS_PER_TASK:-} ]] && export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

output=$(mktemp) || exit
trap 'rm -f "$output"' EXIT
is_time_limit_near=false
trap 'is_time_limit_near=true; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
# Slurm sends this to the ranks too, which then save. The job must last until they have.
trap : TERM

# In the background, since bash runs no trap during a command. Every rank exits 75 after a stop, and
# srun must not kill the other ranks when the first exits.
{
    trap '' TERM
    srun --mpi="${SLURM_MPI_TYPE:-pmix}" --kill-on-bad-exit=0 --wait=60 \
        "${LONGSHIP:-$program}" train "${arguments[@]}" | tee "$output"
} &
srun_pid=$!
while kill -0 $srun_pid 2>/dev/null; do wait $srun_pid; done
wait $srun_pid
status=$?

was_stopped_by() { grep -q "^stopped after step [0-9]* by $1; run the same command" "$output"; }

if ((status == 75)) &&
    { was_stopped_by run.max_minutes || { $is_time_limit_near && was_stopped_by SIGUSR1; }; }; then
    log_message "saved in time: requeueing job $SLURM_JOB_ID"
    scontrol requeue "$SLURM_JOB_ID"
elif ((status != 0)); then
    log_message "exit $status: not requeueing"
fi
exit $status
