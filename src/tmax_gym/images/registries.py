"""Image names, and the mirrors that the user has set up for Podman or for Docker."""

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import tomli_w

from tmax_gym.errors import SandboxError
from tmax_gym.images.logins import HUB, config_folder, find_login

_SYSTEMS_FILE = Path("/etc/containers/registries.conf")
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?")


def full_name(name: str) -> str:
    """With its registry. As in Docker, a short name means Docker Hub and nothing else."""
    name = re.sub(r":[^:/@]+@", "@", name)  # Beside a digest, a tag means nothing.
    registry, slash, rest = name.partition("/")
    if not slash or not (registry == "localhost" or {".", ":"} & set(registry)):
        registry, rest = HUB, name
    if registry in (HUB, f"index.{HUB}"):
        return f"{HUB}/{rest if '/' in rest else f'library/{rest}'}"
    return name


def short_name(name: str) -> str:
    """The same for every spelling of a name."""
    rest = full_name(name).removesuffix(":latest")
    short = rest.removeprefix(f"{HUB}/").removeprefix("library/")
    return short if full_name(short) == rest else rest


def repository(name: str) -> str:
    return re.sub(r"(:[^:/@]+)?(@.*)?$", "", full_name(name), count=1)


class Registries:
    """The user's settings, for pulling the image of that full name."""

    def __init__(self, name: str) -> None:
        self._name, self._helpers = name, ["containers-auth.json"]
        self._tables, hubs_mirrors = _dockers_settings()
        if _LOOPBACK.fullmatch(registry := name.partition("/")[0]):  # Docker trusts these too.
            self._tables[registry] = {"location": registry, "insecure": True}
        for path in _podmans_files():
            settings = _read(path, _parse_podmans)
            self._helpers = settings.get("credential-helpers", self._helpers)
            for table in settings.get("registry", ()):
                prefix = table.get("prefix") or table.get("location", "")
                self._tables[prefix.rstrip("/")] = table
        hub = self._tables.setdefault(HUB, {"location": HUB})
        hub["mirror"] = hub.get("mirror") or hubs_mirrors

    def settings(self) -> str:
        """As a registries.conf."""
        return tomli_w.dumps(
            {
                "unqualified-search-registries": [HUB],
                "credential-helpers": self._helpers,
                "registry": [*self._tables.values()],
            }
        )

    def logins(self) -> str:
        """As an auth.json, for just the places that the image may come from."""
        found = {place: find_login(place) for place in set(self._repositories())}
        return json.dumps({"auths": {k: login.for_file() for k, login in found.items() if login}})

    def _repositories(self) -> Iterator[str]:
        yield repository(self._name)
        for prefix, table in self._tables.items():
            pattern = re.escape(prefix).replace(r"\*", "[^/]+") + "(?=[/:@]|$)"
            if start := re.match(pattern, self._name):
                for place in (table, *table.get("mirror", ())):
                    if location := place.get("location", "").rstrip("/"):
                        yield repository(location + self._name[start.end() :])


def _podmans_files() -> list[Path]:
    """In the order of containers-registries.conf(5): a later table replaces an earlier one."""
    users = Path("~/.config/containers/registries.conf").expanduser()
    named = os.environ.get("CONTAINERS_REGISTRIES_CONF")
    mains = [users] if not named and os.access(users, os.R_OK) else [_SYSTEMS_FILE, users]
    first = [Path(named)] if named else [mains[0]] * os.access(mains[0], os.R_OK)
    folders = (main.with_suffix(".conf.d") for main in mains)
    readable = (folder for folder in folders if os.access(folder, os.R_OK))
    return first + [path for folder in readable for path in sorted(folder.glob("*.conf"))]


def _parse_podmans(text: str) -> dict[str, Any]:
    def are_tables(value: object) -> bool:
        return isinstance(value, list) and all(isinstance(each, dict) for each in value)

    tables = (settings := tomllib.loads(text)).get("registry", [])
    if not (are_tables(tables) and all(are_tables(table.get("mirror", [])) for table in tables)):
        raise ValueError("[[registry]] and [[registry.mirror]] need their double brackets")
    return settings


def _dockers_settings() -> tuple[dict[str, dict[str, Any]], list[dict[str, Any]]]:
    """Tables and mirrors, from the daemon.json of rootless Docker, Docker Desktop or the system."""
    folders = config_folder() / "docker", Path("~/.docker").expanduser(), Path("/etc/docker")
    files = (folder / "daemon.json" for folder in folders)
    path = next((path for path in files if os.access(path, os.R_OK)), None)
    settings = _read(path, lambda text: json.loads(text.strip() or "{}")) if path else {}
    listed = (name.rpartition("://")[2] for name in settings.get("insecure-registries") or ())
    insecure = [name.rstrip("/") for name in listed if "/" not in name.rstrip("/")]
    mirrors = []
    for url in map(urlsplit, settings.get("registry-mirrors") or ()):
        host = url.netloc.rpartition("@")[2]
        trusted = url.scheme == "http" or host in insecure or bool(_LOOPBACK.fullmatch(host))
        mirrors.append({"location": host + url.path.rstrip("/"), "insecure": trusted})
    return {name: {"location": name, "insecure": True} for name in insecure}, mirrors


def _read(path: Path, parse: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
    try:
        return dict(parse(path.read_text("utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        raise SandboxError(f"cannot read the registry settings in {path}: {error}") from None
