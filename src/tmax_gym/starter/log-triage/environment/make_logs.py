"""Write three days of seeded access logs, rotated by size rather than by day."""

import gzip
import random
from datetime import datetime, timedelta
from pathlib import Path

LOGS = Path("/app/logs")
ROTATIONS = ["access.log.4.gz", "access.log.3.gz", "access.log.2.gz", "access.log.1", "access.log"]
PATHS = ["/", "/cart", "/checkout", "/login", "/search", "/status/500"]
CLIENTS = [f"192.0.2.{number}" for number in range(10, 40)]
LINES_PER_FILE = 700
rng = random.Random(23)


def request(time):
    # Each day has its own failing path and noisy client, so the wrong day gives wrong answers.
    failing = "/checkout" if time.day == 14 else "/cart"
    noisy = CLIENTS[time.day]
    client, path = rng.choice(CLIENTS), rng.choice(PATHS)
    status = rng.choice([200, 200, 200, 200, 302, 404])
    if rng.random() < {failing: 0.3, "/cart": 0.2}.get(path, 0.03):
        status = rng.choice([500, 502, 503, 504])
    elif path == "/login" and rng.random() < 0.5:
        status = 401
        client = noisy if rng.random() < (0.2 if time.day == 14 else 0.6) else client
    method = "POST" if path in {"/checkout", "/login"} else "GET"
    query = f"?ref={rng.randrange(1000)}" if path in {"/checkout", "/search"} else ""
    return f"r{rng.getrandbits(32):08x} {client} {method} {path}{query} {status}"


LOGS.mkdir()
time = datetime(2024, 5, 13)
for name in ROTATIONS:
    lines = [f"# {time:%Y-%m-%d} log opened, limit 500 requests per second\n"]
    for _ in range(LINES_PER_FILE):
        time += timedelta(seconds=rng.randint(1, 140))
        lines.append(f"{time:%Y-%m-%dT%H:%M:%SZ} {request(time)} {rng.randint(300, 900)}\n")
    data = "".join(lines).encode()
    (LOGS / name).write_bytes(gzip.compress(data, mtime=0) if name.endswith(".gz") else data)

(LOGS / "probe.log").write_text(
    "".join(f"2024-05-14T{hour:02}:00:00Z probe 192.0.2.1 GET / 503 0\n" for hour in range(24))
)
