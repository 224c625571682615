"""Sandboxes on a Ray cluster, or on all of this machine."""

import atexit
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import ray
from gymnasium.vector import AutoresetMode
from ray.exceptions import RayError

from tmax_gym.envs.dealer import Dealer
from tmax_gym.envs.options import parse_options, require_counts
from tmax_gym.envs.registration import Source, Sources
from tmax_gym.envs.selection import shared_selection
from tmax_gym.errors import SandboxError
from tmax_gym.rollout import cluster, peaks
from tmax_gym.rollout.agents import AgentSpec
from tmax_gym.rollout.choosing import tasks_to_play
from tmax_gym.rollout.client import Client, remote_faults
from tmax_gym.rollout.company import Company
from tmax_gym.rollout.coordinator import Coordinator, Settings
from tmax_gym.rollout.leases import Lease
from tmax_gym.rollout.stream import Stream
from tmax_gym.rollout.vector import PoolVectorEnv
from tmax_gym.tasks.entries import Entry
from tmax_gym.tasks.filters import Where
from tmax_gym.tasks.sampling import Weights

_EPISODES_PER_CPU = 16
_CLOSING_SECONDS = 60
_OBJECT_STORE_BYTES = 512 << 20  # Only tasks and long records pass through it.
_on_our_ray: set["Pool"] = set()  # The last of them to close shuts it down.


class Pool:
    """docs/pool.md describes it. It can be sent to other processes of the same cluster."""

    def __init__(
        self,
        address: str | None = None,
        *,
        gpu_nodes: bool = True,
        resource: str | None = None,
        max_nodes: int | None = None,
        memory_mb: float | None = None,
        retries: int = 5,
        patience: float = 300,
    ) -> None:
        require_counts(0, retries=retries)
        require_counts(1, max_nodes=max_nodes, memory_mb=memory_mb and math.ceil(memory_mb))
        if cluster.connect(address, object_store_memory=_OBJECT_STORE_BYTES) or _on_our_ray:
            _on_our_ray.add(self)
        settings = Settings(
            gpu_nodes, resource, max_nodes, memory_mb, patience, peaks.default_path()
        )
        here = ray.get_runtime_context().get_node_id()
        restarts = {"max_restarts": -1, "max_task_retries": -1}  # Calls wait for its restart.
        actor = cluster.actor_on(here, Coordinator, max_concurrency=1_000_000, **restarts)
        self._coordinator: Any = actor.remote(settings)
        self._retries, self._is_original = retries, True
        self._made_client: Client | None = None
        atexit.register(self.close)

    def run(
        self,
        tasks: Sources,
        agent: str | Callable[..., Any] | AgentSpec,
        samples: int | Callable[[str], Sequence[int]] = 1,
        *,
        where: Where = None,
        agent_args: Mapping[str, Any] = {},
        concurrency: int | None = None,
        **options: Any,
    ) -> Stream:
        """One record for each task and sample. `options` are those of `gym.make`.

        `samples` is their number, or gives the samples to play for a task's id. A benchmark's
        tasks are played with `benchmark_mode`, unless that is given.
        """
        require_counts(1, samples=None if callable(samples) else samples, concurrency=concurrency)
        spec = agent if isinstance(agent, AgentSpec) else AgentSpec.of(agent, agent_args)
        options = spec.with_its_options(options)
        entries, _ = tasks_to_play(tasks, where, options)
        cpus = sum(node["cpus"] for node in self.status()["nodes"])
        return Stream(
            self._client,
            entries,
            samples if callable(samples) else lambda _: range(samples),
            spec,
            options,
            concurrency or _EPISODES_PER_CPU * max(1, int(cpus)),
            self._retries,
        )

    def lease(self, task: Source | Entry, **options: Any) -> Lease:
        """An env that takes a seat at each `reset`. `options` are those of `gym.make`."""
        return Lease(self._client, task, options, self._retries)

    def vector_env(
        self,
        tasks: Sources,
        num_envs: int,
        *,
        where: Where = None,
        weights: Weights = None,
        shard: Sequence[int] = (0, 1),
        repeat: int = 1,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        **options: Any,
    ) -> PoolVectorEnv:
        """Its envs draw from one order of tasks, which is as that of the task-set env."""
        require_counts(1, num_envs=num_envs)
        parse_options(options)
        selection = shared_selection(tasks, where, weights)
        dealer = Dealer(selection.urn, shard, repeat)
        first, company = selection.entries[dealer.upcoming], Company()
        leases = [
            Lease(self._client, first, options, self._retries, company) for _ in range(num_envs)
        ]
        return PoolVectorEnv(leases, selection.entries, dealer, AutoresetMode(autoreset_mode))

    def status(self) -> dict[str, Any]:
        """How many episodes are `running` and `waiting`, and the `nodes` with their load."""
        with remote_faults():
            return dict(ray.get(self._client.coordinator.status.remote()))

    def close(self) -> None:
        """End every episode, and wait until it is removed. A copy that was sent ends none."""
        if self._made_client and self._is_original:
            self._made_client.is_closed = True
        coordinator, self._coordinator, self._made_client = self._coordinator, None, None
        atexit.unregister(self.close)
        if coordinator and self._is_original and ray.is_initialized():
            with suppress(RayError):
                ray.get(coordinator.close.remote(), timeout=_CLOSING_SECONDS)
            ray.kill(coordinator)
        if self in _on_our_ray:
            _on_our_ray.remove(self)
            if not _on_our_ray:
                ray.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_is_original": False, "_made_client": None}

    @property
    def _client(self) -> Client:
        if not self._coordinator:
            raise SandboxError("the pool is closed")
        self._made_client = self._made_client or Client(self._coordinator)
        return self._made_client
