"""The caller's side of one sandbox: a container of the engine's, which the keeper looks after."""

import re
import socket
import threading
import time
from contextlib import ExitStack
from typing import Any

import docker.errors
from docker.types import Mount

from tmax_gym.errors import SandboxError, TaskError
from tmax_gym.host.engine import Engine, engine_faults, reason
from tmax_gym.sandbox.docker import gate
from tmax_gym.sandbox.docker.attachment import attach, hang_up
from tmax_gym.sandbox.docker.session import Session
from tmax_gym.sandbox.kept import KeptSandbox, KilledError
from tmax_gym.sandbox.protocol import (
    CAPABILITIES,
    SUPPORT_FOLDER,
    TERMINAL_COLUMNS,
    TERMINAL_ROWS,
    SandboxSpec,
    Usage,
)

_ENDING_SECONDS = 5
_TASKS_FAULTS = re.compile(
    r"unable to find (user|group)|no matching entries|chdir|not a directory|cannot join network"
    r"|Minimum memory limit"
)


class _Exit:
    """Asks now for a container's exit code, because the engine forgets one that has ended."""

    def __init__(self, engine: Engine, container: str) -> None:
        path, settings = f"/containers/{container}/wait", {"condition": "not-running"}
        self._reply = engine.post(path, params=settings, timeout=60)
        self._lock = threading.Lock()

    def code(self) -> int:
        with self._lock, engine_faults("learn from the engine how a sandbox ended"):
            return int(self._reply.json()["StatusCode"])  # The reply keeps what it has read.

    def close(self) -> None:
        with self._lock:
            self._reply.close()


class DockerSandbox(KeptSandbox):
    def __init__(self, session: Session, spec: SandboxSpec, network_of: str | None) -> None:
        """`network_of` is the container whose network it is to share."""
        super().__init__(session.trunk.open(), session.last_words)
        self.session = session
        try:
            with session.starting(), ExitStack() as on_failure, engine_faults("start a container"):
                self.id = _create(session, spec, network_of)
                on_failure.callback(session.remove, self.id)
                self._start(session, spec)
                on_failure.pop_all()  # From now on the keeper ends it, and the engine removes it.
                if session.engine.is_podman:  # It could remove one before telling its exit code.
                    self._cleanup.callback(session.remove_soon, self.id)
        except BaseException as error:
            self.close()
            cause = error.__cause__
            if network_of and isinstance(cause, docker.errors.NotFound):
                raise TaskError("the service whose network it shares has ended") from None
            if isinstance(cause, docker.errors.APIError) and _TASKS_FAULTS.search(reason(cause)):
                raise TaskError(f"the image cannot start: {reason(cause)}") from None
            raise

    def usage(self, exact: bool = False) -> Usage:
        deadline = time.monotonic() + _ENDING_SECONDS
        while (usage := super().usage(exact)).exit_code is None and self._terminal_has_ended():
            if time.monotonic() > deadline:
                raise SandboxError("the connection to the sandbox's terminal was lost")
            time.sleep(0.02)
        return usage

    def _start(self, session: Session, spec: SandboxSpec) -> None:
        api = session.engine.api
        self._connection = connection = attach(session.engine, self.id)
        self._cleanup.callback(hang_up, connection)
        api.start(self.id)
        self._exit = _Exit(session.engine, self.id)
        self._cleanup.callback(self._exit.close)
        api.resize(self.id, TERMINAL_ROWS, TERMINAL_COLUMNS)
        details = api.inspect_container(self.id)
        layer = ((details.get("GraphDriver") or {}).get("Data") or {}).get("UpperDir", "")
        volumes = [m["Source"] for m in details["Mounts"] if m["Type"] == "volume" and m["RW"]]
        connection.settimeout(gate.PATIENCE_SECONDS)
        if (printed := _read_through(connection, gate.WAITING)) is not None:
            raise SandboxError(f"a container ended as it started: {printed}")
        pid = details["State"]["Pid"]
        self.enforced = self._call("start", spec, self.id, pid, [layer, *volumes])
        connection.sendall(b"\n")
        if gate.NOT_FOUND in (_read_through(connection, gate.GOING_ON) or ""):
            raise TaskError(f"the image cannot start {spec.main.argv[0]}: {gate.NOT_FOUND}")
        connection.setblocking(False)
        self.terminal = connection.fileno()

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            return super()._call(method, *arguments)
        except KilledError:
            super()._call("note_exit", self._exit.code())
        return super()._call(method, *arguments)

    def _terminal_has_ended(self) -> bool:
        try:
            return not self._connection.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return False
        except OSError:
            return True


def _read_through(connection: socket.socket, marker: bytes) -> str | None:
    """None once it has come, with nothing read after it. Else all that came before the end."""
    printed = bytearray()
    while (byte := connection.recv(1)) != marker:
        if not byte:
            return printed.decode(errors="replace").strip()
        printed += byte
    return None


def _create(session: Session, spec: SandboxSpec, network_of: str | None) -> str:
    api, limits, access = session.engine.api, spec.limits, spec.host_access
    network = "host" if access.network else f"container:{network_of}" if network_of else "none"
    cpus = min(limits.cpus or 0, session.engine.info["NCPU"])
    host = api.create_host_config(
        auto_remove=not session.engine.is_podman,
        init=False,  # Or `kill -9 -1` would end the main process.
        log_config={"type": "none"},  # Or `yes` would fill the engine's disk.
        network_mode=network,
        mem_limit=limits.memory_mb << 20,
        memswap_limit=limits.memory_mb << 20,
        nano_cpus=int(max(cpus, 0.01) * 1e9) if cpus else None,
        pids_limit=min(limits.processes, 2**22),
        shm_size=spec.shared_memory_mb << 20,
        cap_drop=["ALL"],
        cap_add=[*CAPABILITIES, *access.capabilities],
        privileged=access.privileged,
        devices=list(access.devices),
        security_opt=list(access.security_options),
        binds=list(access.mounts),
        mounts=[Mount(SUPPORT_FOLDER, session.gate_volume, read_only=True, no_copy=True)],
    )
    container = api.create_container(
        spec.image.key,
        list(spec.main.argv),
        entrypoint=gate.command(session.owner, limits.disk_mb),
        working_dir=spec.main.cwd,
        environment=dict(spec.main.env),
        user=spec.main.user or "0",
        hostname=None if network_of else spec.hostname,
        tty=True,
        stdin_open=True,
        healthcheck={"test": ["NONE"]},
        use_config_proxy=False,
        host_config=host,
        **session.naming("sandbox"),
    )
    return str(container["Id"])
