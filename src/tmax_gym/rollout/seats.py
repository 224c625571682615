"""One episode on a node of the pool."""

import json
import pickle
import threading
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tmax_gym.envs.env import BaseEnv
from tmax_gym.envs.episode import Step, Stop
from tmax_gym.envs.stage import Stage
from tmax_gym.errors import SandboxError, TmaxGymError
from tmax_gym.rollout import peaks
from tmax_gym.rollout.agents import AgentSpec
from tmax_gym.rollout.load import Gate, memory_kills
from tmax_gym.runs.records import AgentError, Record, failure, scored, step_entry
from tmax_gym.sandbox.protocol import Change
from tmax_gym.tasks.files import File
from tmax_gym.tasks.model import SUBMIT

_SHORTEST_STARVATION = 0.25  # Seconds. Less is not measured.


@contextmanager
def machine_faults() -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError) as error:
        raise SandboxError(f"the node has failed: {error!r}") from error


class Seat(BaseEnv):
    """One thread at a time plays it, and any may end it."""

    def __init__(
        self, options: dict[str, Any], variables: Mapping[str, str | None], verifiers: Gate
    ) -> None:
        super().__init__(None, options)
        self.options = self.options.model_copy(update={"allow_env": variables})
        self.peaks: peaks.Peaks = {}
        self.stage: Stage | None = None
        self.was_starved = False  # It has failed, and a command may have timed out for want of CPU.
        self._timed_out_after = self._starved_seconds = self._submitted_at = 0.0
        self.seconds: dict[str, float] = {}
        self._verifiers, self._turn, self._is_ended = verifiers, threading.RLock(), False

    def begin(self, stage: Stage) -> tuple[str, dict[str, Any]]:
        with self._playing():
            self.stage, self._kills, started = stage, memory_kills(), time.monotonic()
            instruction, info = self._begin(stage, again=False, around_grading=self._grading)
            self.seconds["reset"] = time.monotonic() - started
            self._at_start = self._running_episode().usage()
            self._knows_its_kills = info["enforced"]["memory"] == "kernel"
        return instruction, info

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        with self._playing():
            self._step_started = time.monotonic()
            result = _, reward, terminated, _, info = super().step(action)
        if info["timed_out"]:
            ended = self._submitted_at if terminated else time.monotonic()
            self._timed_out_after = max(self._timed_out_after, ended - self._step_started)
        if terminated:
            self.was_starved = reward < 1 and 0 < self._timed_out_after < 2 * self._starved_seconds
            start = self._at_start
            self.peaks = peaks.measured(info, start.peak_ram_mb, start.peak_disk_mb)
            # Without a cgroup, a sandbox cannot tell who has killed its processes.
            if reward < 1 and not self._knows_its_kills and memory_kills() > self._kills:
                raise SandboxError("the machine ran out of memory during the episode")
        return result

    def upload_solution(self, files: Sequence[File] = ()) -> str:
        with self._playing():
            return super().upload_solution(files)

    def changes(self, max_bytes: int) -> Sequence[Change] | None:
        with self._playing():
            return super().changes(max_bytes)

    def end(self) -> None:
        """A step that is running raises SandboxError."""
        self._is_ended = True
        if episode := self._episode:
            episode.sandbox.abort()
        if self._turn.acquire(blocking=False):
            try:
                self.close()
            finally:
                self._turn.release()

    @contextmanager
    def _playing(self) -> Iterator[None]:
        try:
            with self._turn, machine_faults():
                if self._is_ended:
                    raise SandboxError("the episode was given back")
                yield
        finally:
            if self._is_ended:
                self.end()

    @contextmanager
    def _grading(self) -> Iterator[None]:
        self._submitted_at = time.monotonic()
        if self._timed_out_after or self._submitted_at > self._step_started + _SHORTEST_STARVATION:
            now = self._running_episode().usage()
            self._starved_seconds = now.starved_seconds - self._at_start.starved_seconds
        with self._verifiers.turn():
            started = time.monotonic()
            yield
            self.seconds["verifier"] = time.monotonic() - started


class Recorder:
    """See `Session`. It writes down what happens on a seat."""

    def __init__(self, seat: Seat, record: Record) -> None:
        self._seat, self._record = seat, record
        self.task_id, self.sample = record["task_id"], record["sample"]
        self.instruction, self.done = record["instruction"], False
        self.notes: dict[str, Any] = {}
        self._fault: TmaxGymError | None = None

    def play(self, agent: bytes) -> None:
        try:
            spec: AgentSpec = pickle.loads(agent)
            try:
                self.notes.update(spec.play(self) or {})
            finally:
                self._record["agent_info"] = json.loads(json.dumps(self.notes, default=str))
            if not (self.done or self._fault):
                self.step(SUBMIT)
        except TmaxGymError as error:
            self._fault = self._fault or error
        except BaseException:  # Such as a CancelledError, which would pass for our own.
            if not self._fault:
                crash = failure(AgentError(traceback.format_exc(-8)))
                # It must not be able to drop a reward that it has seen.
                self._record |= {"error": crash["error"]} if self.done else crash
        if self._fault and not self.done:
            self._record |= failure(self._fault)

    def step(self, command: str) -> Step:
        started = time.monotonic()
        with self._noting_faults():
            output, reward, self.done, truncated, info = self._seat.step(command)
        step = Step(output, info, reward, self.done, truncated)
        if not isinstance(command, Stop):
            self._record["steps"].append(step_entry(command, step, time.monotonic() - started))
        if self.done:
            self._record |= scored(self._record, step) | self._seat.peaks
        return step

    def solution(self) -> str:
        with self._noting_faults(), machine_faults():
            return self._seat.solution()

    def upload_solution(self) -> str:
        with self._noting_faults():
            return self._seat.upload_solution()

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        """An agent that catches one must not hide it."""
        try:
            yield
        except TmaxGymError as error:
            self._fault = self._fault or error
            raise
