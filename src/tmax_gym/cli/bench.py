from pathlib import Path
from typing import Annotated

import typer

from tmax_gym.cli.options import (
    Address,
    Backend,
    BackendOption,
    Json,
    Network,
    NetworkOption,
    given,
)
from tmax_gym.cli.printing import print_json, print_table, ray_on_stderr, say


def bench(
    task: Annotated[str, typer.Argument(help="The task to measure on.")] = "starter#hello-world",
    out: Annotated[
        Path, typer.Option("--out", "-o", file_okay=False, help="For bench.json and bench.png.")
    ] = Path("bench"),
    concurrency: Annotated[
        list[int] | None, typer.Option("--concurrency", "-n", min=1, help="Repeatable.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0.1, help="For each level of concurrency.")] = 5,
    policy_seconds: Annotated[
        float, typer.Option(min=0, help="How long the stand-in policy thinks before each step.")
    ] = 0,
    address: Address = None,
    backend: BackendOption = Backend.auto,
    network: NetworkOption = Network.task,
    as_json: Json = False,
) -> None:
    """Measure this machine or a cluster: latencies, episodes per second, and memory."""
    from tmax_gym.envs.registration import find_task
    from tmax_gym.rollout.bench import Bench
    from tmax_gym.rollout.bench_plot import save

    options = given(backend=backend, network=network)
    with ray_on_stderr():
        measured = Bench(find_task(task), address, seconds, policy_seconds, options).run(
            concurrency
        )
    save(measured, out)
    if as_json:
        return print_json(measured)
    latencies = [(name, *each.values()) for name, each in measured["latency_ms"].items()]
    print_table(("ms", "median", "95%"), latencies)
    say("")
    rates = measured["throughput"]
    print_table(list(rates[0]), (list(row.values()) for row in rates))
    memory = measured["memory_per_sandbox_mb"]
    say(f"\nan idle sandbox takes {memory['own']} MB, and {memory['in_all']} MB with its helpers")
    return say(f"wrote {out / 'bench.json'} and {out / 'bench.png'}")
