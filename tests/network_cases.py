"""test_machines.py runs these inside small_internet.py, so that they reach only our own servers."""

import operator
import secrets
import socket
import tempfile
from contextlib import ExitStack

import pytest
import traces
from small_internet import HOST, LINK_LOCAL, NEIGHBOUR, PRIVATE, PUBLIC
from support import descendants_named

from tmax_gym import SUBMIT, SandboxError

PROBE = """
import socket, sys
address, way = sys.argv[1:]
link = socket.socket(type=socket.SOCK_DGRAM if "udp" in way else socket.SOCK_STREAM)
link.settimeout(1 if "around" in way else 10)
if "around" in way:  # Bound to the device, a socket ignores the routes.
    link.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0")
try:
    link.connect((address, 80))
    link.send(b"?" * ("udp" in way))
    print(link.recv(9).decode())
except OSError as error:
    print(type(error).__name__)
"""


@pytest.fixture(autouse=True)
def only_on_the_made_up_host():
    assert {"lo", "near"} <= {name for _, name in socket.if_nameindex()}
    assert "eth0" not in {name for _, name in socket.if_nameindex()}


def probe(env, address, way="tcp"):
    return env.step(f"python3 -c '{PROBE}' {address} {way}")[0].strip()


def test_public_servers_are_reached_by_name(start):
    env = start(network="public")
    assert not descendants_named("pasta --foreground")
    for way in ("tcp", "udp"):
        assert probe(env, "www.example.test", way) == "hello"


@pytest.mark.parametrize("address", [HOST, NEIGHBOUR, PRIVATE, LINK_LOCAL])
def test_the_host_and_private_ranges_are_closed(start, address):
    env = start(network="public")
    assert probe(env, PUBLIC, "around-tcp") == "hello"
    assert [probe(env, address, way) for way in ("tcp", "udp")] == ["OSError"] * 2
    assert "hello" not in [probe(env, address, way) for way in ("around-tcp", "around-udp")]


def test_the_hosts_loopback_is_closed(start):
    env = start(network="public")
    assert probe(env, PUBLIC) == "hello"
    assert probe(env, "127.0.0.1") == "ConnectionRefusedError"
    for gateway in ("169.254.1.1", "169.254.1.2"):
        assert probe(env, gateway, "around-tcp") != "hello"


def test_a_sandbox_and_its_verifier_see_nothing_of_the_host(start, write_task, backend, request):
    on_host = operator.call
    if backend.name == "docker":
        on_host = request.getfixturevalue("engine").on_its_host
    else:
        backend.close()  # The next keeper starts with all of it in place.
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        port = 20000 + secrets.randbelow(10000)  # It names files, which other runs could see.
        ours = traces.Traces(folder, port)
        on_host(lambda: ours.leave(cleanup))
        ours.leave_key()
        find = traces.command("find", folder, port)
        task = write_task(test=f"{find}echo 1 >/logs/verifier/reward.txt")
        env = start(task, network="public")
        assert probe(env, PUBLIC) == "hello"
        assert env.step(find)[0] == ""
        _, reward, _, _, info = env.step(SUBMIT)
        assert (reward, info["verifier_log"]) == (1, "")


def test_allow_hosts_opens_only_what_it_lists(start):
    env = start(network="public", allow_hosts=["10.9.9.0/24", HOST])
    assert [probe(env, address) for address in (PRIVATE, HOST)] == ["hello"] * 2
    assert [probe(env, address) for address in (NEIGHBOUR, LINK_LOCAL)] == ["OSError"] * 2
    with pytest.raises(ValueError, match="loopback"):
        start(network="public", allow_hosts=["localhost"])


def test_the_task_decides_unless_overridden(start, write_task):
    test = f"cat </dev/tcp/{PUBLIC}/80; echo 1 >/logs/verifier/reward.txt"
    task = write_task(toml='[environment]\nnetwork_mode = "public"', test=test)
    assert start(task).step(SUBMIT)[4]["verifier_log"] == "hello"
    assert probe(start(task, network="none"), PUBLIC) == "OSError"
    assert probe(start(), PUBLIC) == "OSError"


def test_a_sandboxs_port_is_not_the_hosts(start):
    env = start(network="public")
    env.step("python3 -m http.server 8000 &>/dev/null & sleep 2")
    assert probe(env, PUBLIC) == "hello"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", 8000))


def test_losing_pasta_is_the_machines_fault(start):
    env = start(network="public")
    assert probe(env, PUBLIC) == "hello"
    for pasta in descendants_named("pasta"):
        pasta.kill()
    with pytest.raises(SandboxError, match="pasta"):
        env.step(f"sleep .2; {SUBMIT}")


def test_a_build_has_a_way_out_but_not_the_hosts_loopback(start, write_task):
    fetch = "(cat </dev/tcp/www.example.test/80; cat </dev/tcp/127.0.0.1/80) >/fetched || true"
    task = write_task(dockerfile=f"FROM tmax-gym-starter\nRUN {fetch}")
    assert start(task).step("cat /fetched")[0] == "hello"


@pytest.mark.parametrize(
    ("agent", "verifier"), [("public", "no-network"), ("no-network", "public")]
)
def test_each_phase_has_its_own_mode(start, write_task, agent, verifier):
    fetch = "cat 2>&- </dev/tcp/www.example.test/80"
    toml = f"[agent]\nnetwork_mode = '{agent}'\n[verifier]\nnetwork_mode = '{verifier}'"
    toml += f"\n[environment]\nnetwork_mode = '{verifier}'"
    task = write_task(toml=toml, test=f"{fetch}; echo 1 >/logs/verifier/reward.txt")
    for network, expected in (("task", [agent, verifier]), ("none", [])):
        env = start(task, network=network)
        seen = [env.step(fetch)[0], env.step(SUBMIT)[4]["verifier_log"]]
        assert [text == "hello" for text in seen] == [mode == "public" for mode in expected or "--"]


def test_a_side_service_follows_the_mode_unless_it_names_a_network(start, write_task):
    tries = f"for to in {PUBLIC} {PRIVATE}; do cat 2>&- </dev/tcp/$$to/80; done >/v/$$0"
    text = "services:\n  main:\n    volumes: ['v:/v']\n    depends_on:"
    text += "".join(
        f"\n      {name}: {{condition: service_completed_successfully}}" for name in "ab"
    )
    for name, networks in (("a", "[]"), ("b", "[default]")):
        text += f"\n  {name}:\n    image: tmax-gym-starter\n    networks: {networks}"
        text += f"\n    command: [bash, -c, '{tries}; true', {name}]\n    volumes: ['v:/v']"
    files = {"environment/docker-compose.yaml": f"{text}\nvolumes: {{v: }}"}
    look = "echo $(</v/a),$(</v/b)"
    assert start(write_task(files=files)).step(look)[0] == ",hello\n"
    assert start(write_task(files=files), network="none").step(look)[0] == ",\n"
    public = write_task(files=files, toml="[environment]\nnetwork_mode = 'public'")
    assert start(public).step(look)[0] == "hello,hello\n"
