"""One env over many tasks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tmax_gym.envs.dealer import Dealer
from tmax_gym.envs.env import BaseEnv
from tmax_gym.envs.registration import Sources
from tmax_gym.envs.selection import Selection, shared_selection
from tmax_gym.envs.stage import Stage, load
from tmax_gym.errors import TaskError
from tmax_gym.tasks.entries import NAMESPACE
from tmax_gym.tasks.filters import Where
from tmax_gym.tasks.sampling import Weights


class TaskSetEnv(BaseEnv):
    """Draws a task at each reset, and prepares the next meanwhile. See docs/task-sets.md."""

    def __init__(
        self,
        tasks: Sources | Selection = None,
        where: Where = None,
        weights: Weights = None,
        shard: Sequence[int] = (0, 1),
        repeat: int = 1,
        render_mode: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(render_mode, options)
        self._selection = (
            tasks if isinstance(tasks, Selection) else shared_selection(tasks, where, weights)
        )
        self._dealer = Dealer(self._selection.urn, shard, repeat)
        self.broken = self._dealer.broken
        self._stages: dict[str, Stage] = {}

    @property
    def task_ids(self) -> list[str]:
        """Those that it draws from."""
        return sorted(self._dealer.urn.ids)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        named, following = self._named_tasks(options or {})
        if seed is not None:
            self._dealer.restart(seed)
        if named:
            return self._begin_task(named, following or named, again=following in (None, named))
        while True:
            task_id = (dealer := self._dealer).deal()
            try:
                begun = self._begin_task(task_id, dealer.upcoming, dealer.repeats)
            except TaskError as error:
                dealer.pass_over(task_id, error)
            else:
                dealer.note_success()
                return begun

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        try:
            return super().step(action)
        except TaskError as error:
            self.broken[self.task.id] = str(error)
            raise

    def close(self) -> None:
        super().close()
        self._keep_only()

    def _begin_task(self, task_id: str, upcoming: str, again: bool) -> tuple[str, dict[str, Any]]:
        self._end_episode()
        self._keep_only(task_id, upcoming)
        begun = self._begin(self._stage(task_id), again)
        if upcoming not in self._stages:
            self._stage(upcoming).prepare()
        return begun

    def _stage(self, task_id: str) -> Stage:
        if task_id not in self._stages:
            entry = partial(self._selection.locate, self._selection.entries[task_id])
            options = self.options  # A stage must not hold on to the env.
            self._stages[task_id] = Stage(lambda: load(entry(), options), options)
        return self._stages[task_id]

    def _keep_only(self, *task_ids: str) -> None:
        """So that the images of the others can be evicted."""
        for task_id in self._stages.keys() - task_ids:
            self._stages.pop(task_id).close()

    def _named_tasks(self, options: dict[str, Any]) -> list[str | None]:
        keys = "task_id", "next_task_id"
        if unknown := options.keys() - keys:
            raise ValueError(f"reset takes the options {' and '.join(keys)}, not {min(unknown)}")
        named = [(each := options.get(key)) and str(each).removeprefix(NAMESPACE) for key in keys]
        for task_id in filter(None, named):
            if task_id not in self._selection.entries:
                raise ValueError(f"{task_id} is not among this env's tasks")
        return named
