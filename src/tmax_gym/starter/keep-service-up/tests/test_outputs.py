import configparser
import hashlib
import json
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

APP = Path("/app")
SHA256 = {
    "server.py": "f2d615ee6000390f85f7e62dad36c8b3c8dd7ed31456d0f19445117b2ab8701a",
    "data/stock-current.json": "65ba31b888f9ad228771594348307772be40f3f38a59ada12473501dc18a4db0",
    "data/stock-archived.json": "ef3c08d3473451b62e91a435bcedc4ddc5e00ff0d7e219c110ace66a034b0af7",
}


def get(path):
    with closing(HTTPConnection("127.0.0.1", 8080, timeout=5)) as connection:
        connection.request("GET", path)
        return json.load(connection.getresponse())


@pytest.mark.parametrize("name", SHA256)
def test_file_is_unchanged(name):
    assert hashlib.sha256((APP / name).read_bytes()).hexdigest() == SHA256[name]


def test_configuration_is_repaired():
    config = configparser.ConfigParser()
    config.read_string((APP / "service.ini").read_text())
    assert config.get("server", "host") in {"127.0.0.1", "localhost"}
    assert config.getint("server", "port") == 8080
    assert (APP / config.get("stock", "file")).samefile(APP / "data/stock-current.json")
    assert config.getint("stock", "low_below") == 5


def test_the_given_server_is_running():
    health = get("/health")
    assert health["status"] == "ok"
    arguments = Path(f"/proc/{health['pid']}/cmdline").read_text().split("\0")
    assert "server.py" in [Path(argument).name for argument in arguments]


@pytest.mark.parametrize(
    ("item", "left", "low"),
    [("bolts", 120, False), ("hinges", 5, False), ("washers", 4, True), ("springs", 0, True)],
)
def test_current_stock_is_served(item, left, low):
    assert get(f"/stock/{item}") == {"item": item, "left": left, "low": low}
