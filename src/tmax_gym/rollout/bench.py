"""Measures a machine or a cluster, through the pool as a user would call it."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

from tmax_gym.errors import SandboxError
from tmax_gym.host.progress import report
from tmax_gym.rollout.agents import Session
from tmax_gym.rollout.collecting import one_pool
from tmax_gym.rollout.leases import Lease
from tmax_gym.rollout.pool import Pool
from tmax_gym.tasks.entries import Entry
from tmax_gym.tasks.model import SUBMIT

COMMANDS = ("ls -la", "cat /etc/passwd", "echo hi >/tmp/note", "grep -c hi /tmp/note", "pwd")
_IDLE_SANDBOXES = 64
_LOAD_SECONDS = 0.5  # By then each node has told its load anew.


def stand_in(session: Session, thinks: float) -> None:
    for command in COMMANDS:
        time.sleep(thinks)
        session.step(command)


@dataclass
class Bench:
    task: Entry
    address: str | None
    seconds: float
    policy_seconds: float
    options: dict[str, Any]

    def __post_init__(self) -> None:
        # So that what this policy uses is not taken for the task's own peaks.
        self.task = replace(self.task, task_set="")

    def run(self, levels: Sequence[int] | None = None) -> dict[str, Any]:
        """With no `levels` of concurrency, they go up to 16 for each CPU."""
        with Pool(self.address) as pool:
            nodes = pool.status()["nodes"]
            report("measuring latencies")
            with pool.lease(self.task, **self.options | {"max_steps": None}) as lease:
                backend = lease.reset()[1]["backend"]
                latency = self._latencies(lease)
            memory = self._memory(pool)
            counts = sorted({len(nodes), *(2**n for n in range(len(nodes).bit_length()))})
            throughput = []
            for count in counts:
                with one_pool(pool if count == len(nodes) else {"max_nodes": count}) as part:
                    throughput += self._throughput(part, count, levels)
        return {
            "tmax_gym": version("tmax-gym"),
            "task_id": self.task.id,
            "backend": backend,
            "nodes": [{key: node[key] for key in ("cpus", "memory_mb")} for node in nodes],
            "steps_per_episode": len(COMMANDS) + 1,
            "policy_seconds": self.policy_seconds,
            "latency_ms": latency,
            "memory_per_sandbox_mb": memory,
            "throughput": throughput,
        }

    def _latencies(self, lease: Lease) -> dict[str, dict[str, float]]:
        times: dict[str, list[float]] = {"reset": [], "step": [], "verifier": []}

        def timed(name: str, call: Callable[..., object], *arguments: str) -> None:
            started = time.perf_counter()
            call(*arguments)
            times[name].append((time.perf_counter() - started) * 1000)

        deadline = time.monotonic() + self.seconds
        while time.monotonic() < deadline or len(times["reset"]) < 2:
            timed("reset", lease.reset)
            for _ in range(20):
                timed("step", lease.step, "echo hi")
            timed("verifier", lease.step, SUBMIT)
        return {
            name: {"median": round(cuts[9], 2), "p95": round(cuts[18], 2)}
            for name, each in times.items()
            for cuts in [statistics.quantiles(each, n=20, method="inclusive")]
        }

    def _memory(self, pool: Pool) -> dict[str, float]:
        def available() -> float:
            time.sleep(_LOAD_SECONDS)
            machines = {node["machine"]: node["available_mb"] for node in pool.status()["nodes"]}
            return float(sum(machines.values()))

        (record,) = pool.run([self.task], "nop", **self.options)
        count, before = min(_IDLE_SANDBOXES, 2 + int(16 * self.seconds)), available()
        with ExitStack() as leases:
            for _ in range(count):
                leases.enter_context(pool.lease(self.task, **self.options)).reset()
            return {"own": record["ram_env_mb"], "in_all": round((before - available()) / count, 1)}

    def _throughput(
        self, pool: Pool, nodes: int, levels: Sequence[int] | None
    ) -> list[dict[str, Any]]:
        most = 16 * int(sum(node["cpus"] for node in pool.status()["nodes"]))
        levels = levels or [*(4**n for n in range(12) if 4**n < most), most]
        return [
            {"nodes": nodes, "concurrency": level, "episodes_per_second": self._rate(pool, level)}
            for level in sorted(levels)
        ]

    def _rate(self, pool: Pool, level: int) -> float:
        """The first wave is not counted, and those that are counted are whole waves."""
        report(f"measuring {level} at once")
        stream = pool.run(
            [self.task],
            stand_in,
            10**9,
            agent_args={"thinks": self.policy_seconds},
            concurrency=level,
            **self.options,
        )
        started = 0.0
        for count, record in enumerate(stream, 1 - level):
            if record["reward"] is None:
                raise SandboxError(f"an episode of the benchmark has failed: {record['error']}")
            if not count:
                started = time.monotonic()
            elif count > 0 and not count % level and time.monotonic() > started + self.seconds:
                break
        return round(count / (time.monotonic() - started), 2)
