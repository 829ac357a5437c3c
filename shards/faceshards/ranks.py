"""Mapping from a launcher's ranks to the parts of one `shard` job."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace

import joblib

from faceshards.errors import UserError
from faceshards.options import ShardOptions


def count_usable_cores() -> int:
    """Return the core count that this process's affinity mask and its container's CPU quota allow."""
    return joblib.cpu_count()


def count_cores_per_rank(local_rank_count: int) -> int:
    """Divide the node's cores, or the container's quota, among its ranks. A rank that is pinned keeps its cores."""
    core_count = count_usable_cores()
    has_quota = core_count < len(os.sched_getaffinity(0))
    shared_core_count = core_count if has_quota else os.cpu_count() or 1
    return max(1, min(core_count, shared_core_count // local_rank_count))


def get_rank_options(options: ShardOptions, env: Mapping[str, str] = os.environ) -> ShardOptions:
    """Return `options` with this rank's part of the inputs and worker count. Without a launcher, they are unchanged."""
    try:
        if "RANK" in env and "WORLD_SIZE" in env:
            rank, world_size, local_rank = int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0))
            local_world_size = int(env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or local_rank + 1)
            node_core_count = count_usable_cores()
        elif int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:  # set by srun, and not by sbatch alone
            rank, world_size = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
            local_rank = int(env.get("SLURM_LOCALID", 0))
            local_world_size = max(local_rank + 1, _count_node_tasks(env))
            node_core_count = int(env.get("SLURM_CPUS_ON_NODE") or count_usable_cores())  # a task may be bound to fewer
        else:
            return options
        if not (0 <= rank < world_size and 0 <= local_rank < local_world_size):
            raise ValueError(f"{rank=}, {world_size=}, {local_rank=}, {local_world_size=}")
    except (ValueError, KeyError, IndexError) as error:
        raise UserError(f"the launcher's rank variables are invalid ({error}); unset or correct them") from error
    worker_count = max(1, min(count_usable_cores(), node_core_count // local_world_size))
    return replace(
        options,
        part=(rank + 1, world_size),
        node_part=(local_rank + 1, local_world_size),
        workers=options.workers or worker_count,
    )


def get_rank_gpu_indices(gpu_count: int, node_part: tuple[int, int]) -> tuple[int, ...]:
    """Return the GPU indices of the rank `node_part`. If ranks outnumber GPUs, they share the GPUs evenly."""
    part_number, part_count = node_part
    return tuple(range((part_number - 1) % gpu_count, gpu_count, part_count)) if gpu_count else ()


def _count_node_tasks(env: Mapping[str, str]) -> int:
    """Return this node's task count. In Slurm's format, `2(x3),1` is two tasks on each of three nodes, then one."""
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks_per_node = [int(task_count) for task_count, node_count in counts for _ in range(int(node_count or 1))]
    return tasks_per_node[int(env.get("SLURM_NODEID", 0))] if tasks_per_node else 1
