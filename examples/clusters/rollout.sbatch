#!/bin/bash
# Starts Ray on the job's nodes, and runs `tmax-gym rollout` there with this script's arguments:
#
#     sbatch rollout.sbatch tmax-tasks-clean --agent oracle -k 4 --out "$PWD/run"
#
# Submit it from the Python environment that has tmax-gym. It needs no root. Each node needs
# unprivileged user namespaces and a local disk: `srun tmax-gym doctor` tells.
#SBATCH --job-name=tmax-gym
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=12:00:00
#SBATCH --requeue
set -euo pipefail

# Whoever reaches Ray can run commands as you, so it gets a token.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_USAGE_STATS_REPORT_URL=disabled

head=$(hostname)
port=$((20000 + SLURM_JOB_ID % 10000))
# Ray would take the whole node's CPUs and memory for the job's.
share=(--num-cpus="$SLURM_CPUS_PER_TASK" --memory=$((SLURM_MEM_PER_NODE << 20)) --block)
share+=(--object-store-memory=$((1 << 30)) --min-worker-port=0 --max-worker-port=0)
trap 'kill $(jobs -p)' EXIT

ray start --head --port=$port --include-dashboard=false "${share[@]}" &
if ((SLURM_JOB_NUM_NODES > 1)); then
    others=$((SLURM_JOB_NUM_NODES - 1))
    srun --nodes=$others --ntasks=$others --exclude="$SLURMD_NODENAME" \
        ray start --address="$head:$port" "${share[@]}" &
fi
for _ in {1..60}; do
    ray health-check --address="$head:$port" &>/dev/null && break
    sleep 1
done

# Nodes are used as they join, so the concurrency is named and not counted.
episodes=$((16 * SLURM_CPUS_PER_TASK * SLURM_JOB_NUM_NODES))
tmax-gym rollout --address="$head:$port" --concurrency=$episodes "$@"
