"""The variables that tell a worker its place in the job, under the names that torchrun uses."""

from collections.abc import Mapping

from stagewire.elastic.job import Job
from stagewire.elastic.signals import STOP_SIGNALS


def shared_environment(
    job: Job, inherited: Mapping[str, str], *, generation: int, master_port: int
) -> dict[str, str]:
    """What all workers of one generation have in common."""
    environment = dict(inherited)
    environment.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if job.workers > 1 and not environment.get("OMP_NUM_THREADS"):
        # Otherwise every worker starts a thread for every core.
        environment["OMP_NUM_THREADS"] = "1"
    return environment | {
        "WORLD_SIZE": str(job.workers),
        "LOCAL_WORLD_SIZE": str(job.workers),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": job.role,
        "ROLE_WORLD_SIZE": str(job.workers),
        "MASTER_ADDR": job.master_addr,
        "MASTER_PORT": str(master_port),
        "TORCHELASTIC_RUN_ID": job.run_id,
        "TORCHELASTIC_RESTART_COUNT": str(generation),
        "TORCHELASTIC_MAX_RESTARTS": str(job.max_restarts),
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(number.name for number in STOP_SIGNALS),
        # Rank 0 hosts torch's store, so no key survives into the next generation.
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "STAGEWIRE_GENERATION": str(generation),
    }


def own_environment(rank: int, error_file: str) -> dict[str, str]:
    """What sets one worker apart from the others."""
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "ROLE_RANK": str(rank),
        "TORCHELASTIC_ERROR_FILE": error_file,
    }
