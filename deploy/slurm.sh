#!/usr/bin/env bash
# With brainmgf's environment active:  sbatch deploy/slurm.sh STUDY RESULTS [OPTIONS OF sweep]
# Submit it again to resume. It needs exclusive nodes, because it stops every Ray process on them.
#SBATCH --job-name=brainmgf
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail

study=${1:?give the study file}
results=${2:?give the results directory}
shift 2

# This script runs on the first node. `ray symmetric-run` finds no head if the given host name
# resolves to loopback there, as a machine's own name does on Debian and Ubuntu.
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
case $(getent -s files ahosts "$head" || true) in
127.* | ::1\ *) head=$(hostname -I | cut -d ' ' -f 1) ;;
esac
address=$head:6379

export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled://
export RAY_SYMMETRIC_RUN_CLUSTER_WAIT_TIMEOUT=600
# Ray creates its sockets here. A job's own TMPDIR can be too long for them, or shared by the nodes.
export RAY_TMPDIR=/tmp/brainmgf-$UID
ray get-auth-token --generate >/dev/null # into your home directory, which the nodes share

# `ray symmetric-run` exits with 0 when Ray fails to start, so the sweep writes its status to a file.
status=$(mktemp "$PWD/.brainmgf-status.XXXXXX")
trap 'rm -f "$status"' EXIT
# shellcheck disable=SC2016 # expanded by the inner shell
sweep='brainmgf sweep "$1" --out "$2" --address "$3" "${@:5}"; echo $? >"$4"'
srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --cpu-bind=none \
    ray symmetric-run --address "$address" --min-nodes "$SLURM_JOB_NUM_NODES" \
    -- bash -c "$sweep" sweep "$study" "$results" "$address" "$status" "$@" || true

if [ ! -s "$status" ]; then
    echo "The sweep did not start, or did not finish; see above. Submit again to resume." >&2
    exit 1
fi
exit "$(cat "$status")"
