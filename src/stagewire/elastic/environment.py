"""The variables that tell a worker its place in the job, under the names that torchrun uses."""

from collections.abc import Mapping

from stagewire.elastic.attempt import Attempt
from stagewire.elastic.job import Job, LaunchError
from stagewire.elastic.signals import signal_name


def job_environment(job: Job, inherited: Mapping[str, str], directory: str) -> dict[str, str]:
    """What is known before the nodes have met."""
    environment = dict(inherited)
    environment.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if job.workers > 1 and not environment.get("OMP_NUM_THREADS"):
        # Otherwise every worker starts a thread for every core.
        environment["OMP_NUM_THREADS"] = "1"
    return environment | {
        "LOCAL_WORLD_SIZE": str(job.workers),
        "ROLE_NAME": job.role,
        "TORCHELASTIC_RUN_ID": job.rendezvous.run_id,
        "TORCHELASTIC_MAX_RESTARTS": str(job.max_restarts),
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(map(signal_name, job.stop_signals)),
        # Rank 0 hosts torch's store, so no key survives into the next generation.
        # `inside.lingering` keeps it for as long as the other ranks run.
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "STAGEWIRE_RESTART": job.restart,
        "STAGEWIRE_JOB_DIRECTORY": directory,
    }


def generation_environment(job: Job, attempt: Attempt) -> dict[str, str]:
    """What else all of this node's workers have in common."""
    group = attempt.group
    return {
        "WORLD_SIZE": str(attempt.world_size),
        "GROUP_RANK": str(group.node_rank),
        "GROUP_WORLD_SIZE": str(len(group.members)),
        "ROLE_WORLD_SIZE": str(sum(m.workers for m in group.members if m.role == job.role)),
        "MASTER_ADDR": group.members[0].address,
        "MASTER_PORT": str(group.members[0].master_port),
        "TORCHELASTIC_RESTART_COUNT": str(group.restarts),
        "STAGEWIRE_GENERATION": str(group.generation),
    }


def own_environment(
    job: Job, attempt: Attempt, rank: int, inherited: Mapping[str, str]
) -> dict[str, str]:
    """What sets the worker with this local rank apart from the others."""
    before = attempt.group.members[: attempt.group.node_rank]
    environment = {
        "RANK": str(attempt.ranks[rank]),
        "LOCAL_RANK": str(rank),
        "ROLE_RANK": str(rank + sum(m.workers for m in before if m.role == job.role)),
    }
    if job.virtual_local_rank:
        device = visible_devices(job.workers, inherited)[rank]
        environment |= {"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": device}
    return environment


def visible_devices(workers: int, inherited: Mapping[str, str]) -> list[str]:
    """A GPU for each worker, as CUDA_VISIBLE_DEVICES names it."""
    if (visible := inherited.get("CUDA_VISIBLE_DEVICES")) is None:
        return [str(rank) for rank in range(workers)]
    if len(devices := visible.replace(",", " ").split()) < workers:
        raise LaunchError(
            f"--virtual-local-rank needs a GPU for each of {workers} workers, "
            f"but CUDA_VISIBLE_DEVICES is {visible!r}"
        )
    return devices
