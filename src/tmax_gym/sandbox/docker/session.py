"""One caller's keeper container on an engine, and the sweep for what dead callers left."""

import io
import secrets
import socket
import struct
import tarfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from docker.types import Mount

from tmax_gym.errors import SandboxError
from tmax_gym.host.engine import ENGINE_LOST, Engine, engine_faults
from tmax_gym.images.model import Image
from tmax_gym.images.on_engine import ROLE_LABEL
from tmax_gym.sandbox.docker.attachment import attach, hang_up
from tmax_gym.sandbox.docker.trunk import Trunk
from tmax_gym.sandbox.protocol import CAPABILITIES, KEEPER_CAPABILITIES

OWNER_LABEL = "tmax-gym.owner"
_CODE = "/opt/code"
_PACKAGE = Path(__file__).parents[2]
_PARTS = ("errors.py", "host", "images/model.py", "sandbox", "tasks")
_ERROR_STREAM = 2
_STOP_SECONDS = _SWEEP_SECONDS = 60
_STARTING_SECONDS = 600  # A keeper that is not running after this long never will.


class Session:
    """Making one starts the keeper. It has wide rights, but runs nothing of a task's with them."""

    def __init__(self, engine: Engine, image: Image) -> None:
        self.engine, self.owner = engine, secrets.token_hex(6)
        # Docker fills a new volume from the image that first mounts it.
        self.gate_volume = f"tmax-gym-gate-{image.key.removeprefix('sha256:')[:12]}"
        self._errors, self._doomed = b"", SimpleQueue[str | None]()
        self._starts, self._stopping, self._change = 0, False, threading.Condition()
        with engine_faults("start our helper container"):
            self._connection = self._start(image)
        self.trunk = Trunk(self._connection.sendall)
        threading.Thread(target=self._read, daemon=True).start()
        self._sweeper = threading.Thread(target=self._tidy, daemon=True)
        self._sweeper.start()

    def naming(self, role: str) -> dict[str, Any]:
        """The name and labels of a new container."""
        name = f"tmax-gym-{self.owner}-{role}-{secrets.token_hex(4)}"
        return {"name": name, "labels": {OWNER_LABEL: self.owner, ROLE_LABEL: role}}

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Holds off `stop`, which would miss a container that is just being made."""
        with self._change:
            if self._stopping:
                raise SandboxError("the Docker backend was closed")
            self._starts += 1
        try:
            yield
        finally:
            with self._change:
                self._starts -= 1
                self._change.notify_all()

    def remove(self, container: str) -> None:
        with suppress(SandboxError), engine_faults("remove a container"):
            self.engine.api.remove_container(container, v=True, force=True)

    def remove_soon(self, container: str) -> None:
        self._doomed.put(container)

    def last_words(self) -> str:
        return self._errors.decode(errors="replace").strip() or f"it was killed, or {ENGINE_LOST}"

    def stop(self) -> None:
        """Returns once the engine has removed every container of ours."""
        with self._change:
            self._stopping = True
            self._change.wait_for(lambda: not self._starts, _STOP_SECONDS)
        hang_up(self._connection)
        self._doomed.put(None)
        self._sweeper.join()
        deadline = time.monotonic() + _STOP_SECONDS
        with suppress(SandboxError), engine_faults("list containers"):
            while (left := self._containers(self.owner)) and time.monotonic() < deadline:
                sandboxes = [each for each in left if each["Labels"][ROLE_LABEL] != "keeper"]
                for container in sandboxes or left:
                    self.remove(container["Id"])
                time.sleep(0.05)

    def _start(self, image: Image) -> socket.socket:
        api = self.engine.api
        host = api.create_host_config(
            cap_add=[*CAPABILITIES, *KEEPER_CAPABILITIES],
            security_opt=["seccomp=unconfined", "apparmor=unconfined", "label=disable"],
            devices=["/dev/net/tun"],
            pids_limit=-1,
            pid_mode="host",
            network_mode="host",
            auto_remove=True,
            log_config={"type": "none"},
            mounts=[
                Mount("/gate", self.gate_volume, labels={ROLE_LABEL: "gate"}),
                Mount("/sys/fs/cgroup", "/sys/fs/cgroup", "bind"),  # The engine's own.
            ],
        )
        host["CgroupnsMode"] = "host"  # The SDK refuses this for old engines, which ignore it.
        host["MaskedPaths"] = host["ReadonlyPaths"] = []
        if self.engine.is_podman:
            host["SecurityOpt"].append("unmask=ALL")
        container = api.create_container(
            image.key,
            [
                "python3",
                "-c",
                "from tmax_gym.sandbox.docker.keeper import main; main()",
                self.owner,
            ],
            stdin_open=True,  # Without `detach`, its input ends when our connection does.
            environment={"PYTHONPATH": _CODE},
            use_config_proxy=False,
            host_config=host,
            **self.naming("keeper"),
        )["Id"]
        with ExitStack() as on_failure:
            on_failure.callback(self.remove, container)
            api.put_archive(container, "/", _code())
            on_failure.callback(hang_up, connection := attach(self.engine, container))
            api.start(container)
            on_failure.pop_all()
        return connection

    def _read(self) -> None:
        pieces, held = self._output(), bytearray()

        def read(size: int) -> bytes:
            while len(held) < size and (piece := next(pieces, b"")):
                held.extend(piece)
            data = bytes(held[:size])
            del held[:size]
            return data

        self.trunk.read_all(read)
        self._doomed.put(None)

    def _output(self) -> Iterator[bytes]:
        """Without a terminal, Docker sends output and errors as frames of one stream."""
        with suppress(OSError, ValueError), self._connection.makefile("rb") as stream:
            while len(header := stream.read(8)) == 8:
                kind, size = struct.unpack(">BxxxL", header)
                if kind == _ERROR_STREAM:
                    self._errors = (self._errors + stream.read(size))[-2000:]
                elif size:
                    yield stream.read(size)

    def _tidy(self) -> None:
        """Again and again: on a machine that is training, no new keeper may start for days."""
        while True:
            self._sweep()
            due = time.monotonic() + _SWEEP_SECONDS
            with suppress(Empty):
                while container := self._doomed.get(timeout=max(0, due - time.monotonic())):
                    self.remove(container)
                return

    def _sweep(self) -> None:
        with suppress(SandboxError), engine_faults("list containers"):
            # In this order: an owner's keeper runs before it makes any other container.
            suspects, keepers = self._containers(), self._containers(role="keeper")
            now = max((container["Created"] for container in suspects + keepers), default=0)
            alive = {keeper["Labels"][OWNER_LABEL] for keeper in keepers if _is_alive(keeper, now)}
            for container in suspects:
                if container["Labels"][OWNER_LABEL] not in alive:
                    self.remove(container["Id"])

    def _containers(self, owner: str = "", role: str = "") -> list[dict[str, Any]]:
        """The name counts too: an image committed from a sandbox hands its labels on."""
        labels = [OWNER_LABEL + f"={owner}" * bool(owner), ROLE_LABEL + f"={role}" * bool(role)]
        found = self.engine.api.containers(all=True, filters={"label": labels})
        return [
            container
            for container in found
            for prefix in [f"/tmax-gym-{container['Labels'][OWNER_LABEL]}-"]
            if any(name.startswith(prefix) for name in container["Names"] or ())
        ]


def _is_alive(keeper: dict[str, Any], now: float) -> bool:
    if keeper["State"] in ("created", "configured", "initialized"):
        return bool(now - keeper["Created"] < _STARTING_SECONDS)
    return keeper["State"] in ("running", "paused")


def _code() -> bytes:
    """Our own modules, so that one image serves every version.

    The top `__init__.py` is left out, since it would import Gymnasium.
    """
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        for part in map(_PACKAGE.joinpath, _PARTS):
            for path in part.rglob("*.py") if part.is_dir() else [part]:
                entry = tarfile.TarInfo(
                    f"{_CODE[1:]}/tmax_gym/{path.relative_to(_PACKAGE).as_posix()}"
                )
                entry.size = len(text := path.read_bytes())
                tar.addfile(entry, io.BytesIO(text))
    return data.getvalue()
