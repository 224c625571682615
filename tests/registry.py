"""An image registry on loopback. Its images are made of this machine's bash.

One whose tag starts with a size, as in `5mb-anything`, has a layer of that size all to itself.
"""

import base64
import hashlib
import io
import json
import platform
import re
import tarfile
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support import bash_libraries

CREATED = "2020-01-01T00:00:00Z"
OCI = "application/vnd.oci.image"


@cache
def _bash():
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", dereference=True) as tar:
        for path in ("/bin/bash", *bash_libraries()):
            tar.add(path)
    return data.getvalue()


def _padding(tag, megabytes):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        (entry := tarfile.TarInfo(tag)).size = megabytes << 20
        tar.addfile(entry, io.BytesIO(b" " * entry.size))
    return data.getvalue()


def basic(login):
    return base64.b64encode(login.encode()).decode()


class Registry(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.requests, self.blobs, self.manifests = [], {}, {}
        self.refusals = 0  # How many more requests for the manifest get a 429.
        self.stalls, self.stalls_at = 0, "/blobs/"  # How many more replies stop halfway, and where.
        self.closing = threading.Event()
        self.login = None  # The "user:password" that it demands.
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that was stopped has hung up."""

    def manifest(self, tag):
        if tag not in self.manifests:
            sized = re.match(r"(\d+)mb-", tag)
            contents = [_bash(), *([_padding(tag, int(sized[1]))] if sized else [])]
            layers = [self.add(content, "layer.v1.tar") for content in contents]
            config = {
                "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
                "os": "linux",
                "config": {"Env": ["PATH=/bin", "ORIGIN=registry"]},
                "rootfs": {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]},
                "history": [{"created": CREATED, "created_by": "ADD"} for _ in layers],
                "created": CREATED,
            }
            config = self.add(json.dumps(config).encode(), "config.v1+json")
            text = json.dumps({"schemaVersion": 2, "config": config, "layers": layers}).encode()
            self.manifests[tag] = self.manifests[self.add(text, "")["digest"]] = text
        return self.manifests[tag]

    def add(self, data, kind):
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        self.blobs[digest] = data
        return {"mediaType": f"{OCI}.{kind}", "digest": digest, "size": len(data)}


class Handler(BaseHTTPRequestHandler):
    default_request_version = "HTTP/1.0"  # So that a try at TLS gets a reply which says so.

    def do_GET(self):
        registry, last = self.server, self.path.rpartition("/")[2]
        registry.requests.append(self.path)
        status, body = 200, registry.blobs.get(last, b"{}")
        if registry.login and self.headers["Authorization"] != f"Basic {basic(registry.login)}":
            status, body = 401, b'{"errors": [{"code": "UNAUTHORIZED", "message": "log in"}]}'
        elif "/missing/" in self.path:
            status, body = 404, b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "unknown"}]}'
        elif "/manifests/" in self.path and registry.refusals:
            registry.refusals -= 1
            status = 429
        elif "/manifests/" in self.path:
            body = registry.manifest(last)
        self.send_response(status)
        kind = "application/json" if status == 401 else f"{OCI}.manifest.v1+json"
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Docker-Content-Digest", f"sha256:{hashlib.sha256(body).hexdigest()}")
        self.send_header("Retry-After", "1")
        if status == 401:
            self.send_header("WWW-Authenticate", 'Basic realm="tests"')
        self.end_headers()
        if self.command == "GET" and registry.stalls and registry.stalls_at in self.path:
            registry.stalls -= 1
            self.wfile.write(body[: len(body) // 2])
            registry.closing.wait()
        elif self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
