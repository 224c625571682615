"""Works out, from a task and the user's options, how its sandbox and verifier are to run."""

from dataclasses import replace
from functools import partial

from tmax_gym.envs.options import Options
from tmax_gym.grading.verifier import Verifier
from tmax_gym.sandbox.backends import get_backend
from tmax_gym.sandbox.protocol import Process, SandboxSpec
from tmax_gym.tasks import variables
from tmax_gym.tasks.model import SUBMIT_MARKER, Phase, Task
from tmax_gym.terminal.output import Output
from tmax_gym.terminal.shell import Shell, supervisor, support_files


def with_overrides(task: Task, options: Options) -> Task:
    overrides = options.limits
    return replace(
        task,
        limits=overrides.applied_to(task.limits),
        network=task.network if options.network == "task" else options.network == "public",
        agent=replace(task.agent, timeout=overrides.agent_timeout or task.agent.timeout),
        verifier=replace(
            task.verifier, timeout=overrides.verifier_timeout or task.verifier.timeout
        ),
    )


class Plan:
    """Making one pulls or builds the image, if need be."""

    def __init__(self, task: Task, options: Options) -> None:
        shared = variables.shared_variables(task, options.allow_env)
        self.backend = get_backend()
        image = self.backend.prepare(task)

        def settings(phase: Phase) -> Process:
            env = {**image.env, **shared, **variables.resolve(phase.env, options.allow_env)}
            return Process([], task.workdir or image.workdir, env, phase.user or image.user)

        self._spec = SandboxSpec(
            image=image,
            main=supervisor(settings(task.agent), image.entrypoint),
            limits=task.limits,
            network=task.network,
            allowed_networks=options.allowed_networks() if task.network else (),
            support_files=support_files(),
        )
        self._new_output = partial(Output, options.max_output_chars, SUBMIT_MARKER)
        self.verifier = Verifier(task, settings(task.verifier), lambda: self.start().sandbox)

    def start(self) -> Shell:
        """A shell that is ready for its first command, in a new sandbox."""
        sandbox = self.backend.start(self._spec)
        try:
            return Shell(sandbox, self._spec.main, self._new_output)
        except BaseException:
            sandbox.close()
            raise
