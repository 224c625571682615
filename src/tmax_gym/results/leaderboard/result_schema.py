"""What Harbor requires of a trial's result.json."""

from typing import Any
from uuid import UUID

from pydantic import BaseModel


class _Agent(BaseModel):
    name: str
    version: str


class _Config(BaseModel):
    task: dict[str, Any]


class _Verdict(BaseModel):
    rewards: dict[str, float] | None = None


class TrialResult(BaseModel):
    task_name: str
    trial_name: str
    trial_uri: str
    task_id: dict[str, Any]
    task_checksum: str
    config: _Config
    agent_info: _Agent
    id: UUID | None = None
    verifier_result: _Verdict | None = None
