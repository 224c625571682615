"""The Docker or Podman engine that `docker` itself would use: DOCKER_HOST, or the context's."""

import json
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import docker
import docker.auth
import docker.errors
import docker.utils
import requests
from urllib3.exceptions import HTTPError, ReadTimeoutError

from tmax_gym.errors import SandboxError
from tmax_gym.host.platforms import image_platform

_CONNECT_SECONDS, _CALL_SECONDS = 10, 300
_CONNECTIONS = 64
ENGINE_LOST = "the Docker engine has stopped, or the connection to it was lost"

Messages = Generator[dict[str, Any], None, None]  # Closing it ends the call.


class Engine:
    """Making one raises SandboxError if no engine answers."""

    def __init__(self) -> None:
        with engine_faults("reach a Docker engine (DOCKER_HOST names one)"):
            client = docker.from_env(
                timeout=_CONNECT_SECONDS, max_pool_size=_CONNECTIONS, use_ssh_client=True
            )
        self.api: Any = client.api  # Its type stubs leave out most replies.
        self.api.timeout = _CALL_SECONDS

    @cached_property
    def info(self) -> Mapping[str, Any]:
        with engine_faults("ask the Docker engine about itself"):
            return dict(self.api.info())

    @property
    def platform(self) -> str:
        return image_platform(self.info["Architecture"])

    @cached_property
    def is_podman(self) -> bool:
        with engine_faults("ask the Docker engine about itself"):
            return "podman" in str(self.api.version().get("Components")).lower()

    def find_image(self, name: str) -> Mapping[str, Any] | None:
        with engine_faults(f"look for the image {name}"):
            try:
                return dict(self.api.inspect_image(name))
            except docker.errors.APIError as error:
                if error.is_client_error():
                    return None
                raise

    def save_image(self, image_id: str, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self.api.get_image(image_id))

    def pull(
        self, name: str, platform: str | None, login: Mapping[str, str], silence: float
    ) -> Messages:
        """The SDK's own would wait for ever. After that much silence this raises TimeoutError."""
        repository, tag = docker.utils.parse_repository_tag(name)
        return self.messages(
            "/images/create",
            params={"fromImage": repository, "tag": tag or "latest", "platform": platform},
            headers={"X-Registry-Auth": docker.auth.encode_header(login)},
            timeout=silence,
        )

    def build_cache(self) -> list[dict[str, Any]]:
        settings = {"type": "build-cache", "verbose": "1"}
        usage = self._request("GET", "/system/df", params=settings, timeout=_CALL_SECONDS).json()
        since_api_1_52 = (usage.get("BuildCacheUsage") or {}).get("Items")
        return list(since_api_1_52 or usage.get("BuildCache") or ())

    def messages(self, path: str, **options: Any) -> Messages:
        """The reply to a pull, build or load. Its last message has "error" if that has failed."""
        try:
            with self.post(path, **options) as response:
                for message in map(json.loads, filter(bytes.strip, response.iter_lines(None))):
                    details = message.get("errorDetail") or {}  # "error" is deprecated.
                    yield message | {"error": message.get("error") or details.get("message")}
        except docker.errors.APIError as error:
            yield {"error": reason(error)}
        except requests.RequestException as error:
            if any(isinstance(cause, ReadTimeoutError) for cause in error.args):
                raise TimeoutError(f"the engine was silent for {options['timeout']:g} s") from None
            raise

    def post(self, path: str, **options: Any) -> requests.Response:
        """For a call that the SDK lacks. Returns once the reply has begun."""
        return self._request("POST", path, stream=True, **options)

    def _request(self, method: str, path: str, **options: Any) -> requests.Response:
        url = f"{self.api.base_url}/v{self.api.api_version}{path}"
        response: requests.Response = self.api.request(method, url, **options)
        try:
            response.raise_for_status()
        except requests.HTTPError as error:
            docker.errors.create_api_error_from_http_exception(error)
        return response


@contextmanager
def engine_faults(what: str) -> Iterator[None]:
    try:
        yield
    except (docker.errors.DockerException, OSError, HTTPError, ImportError) as error:
        raise SandboxError(f"cannot {what}: {reason(error)}") from error


def reason(error: Exception) -> str:
    if isinstance(error, requests.ConnectionError | requests.exceptions.ChunkedEncodingError):
        return f"{ENGINE_LOST} ({error})"
    return str(getattr(error, "explanation", None) or error)
