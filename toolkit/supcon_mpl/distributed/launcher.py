"""The rank and world size that the launcher assigned to this process."""

import os
import subprocess
from dataclasses import dataclass


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0


def read_rank_info() -> RankInfo:
    """Read the rank from torchrun's or Slurm's environment variables.

    Also exports the variables that DeepSpeed needs, without which it tries MPI discovery.
    """
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        rank_info = RankInfo(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)))
    elif int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:  # set by srun, and not by sbatch alone
        rank_info = RankInfo(*(int(env[f"SLURM_{name}"]) for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID")))
        if "MASTER_ADDR" not in env:
            command = ["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]]
            env["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
        slurm_step_id = 10 * int(env["SLURM_JOB_ID"]) + int(env["SLURM_STEP_ID"])
        env.setdefault("MASTER_PORT", str(20000 + slurm_step_id % 10000))
    else:
        rank_info = RankInfo()
    env["LOCAL_RANK"] = str(rank_info.local_rank)
    return rank_info
