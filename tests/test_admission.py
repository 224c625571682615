"""Which node takes an episode, if any."""

import threading
from contextlib import ExitStack
from dataclasses import replace

import pytest

from tmax_gym.rollout import admission, load
from tmax_gym.rollout.admission import Needs, Node, Request, Size, Sizes, choose
from tmax_gym.rollout.load import Gate, Load
from tmax_gym.rollout.peaks import measured

IDLE = Load("here", 64_000, 60_000, 500_000, 0)
REQUEST = Request("", "run", ("set", "a"), Size(2048, 10240))
UNPACKED = replace(REQUEST, unpacked=True)


def peaks(ram, hit=""):
    return measured({"peak_ram_mb": ram, "peak_disk_mb": 10, "limit_hit": hit}, 2, 0)


def node(name="one", observed=IDLE):
    made = Node(name, 4, 8300)
    for _ in range(9):
        made.observe(observed)
    return made


def admitted(node, known=(), request=REQUEST, is_stuck=False):
    sizes = Sizes(dict(known))
    while len(node.admitted) < 500 and choose([node], request, sizes, is_stuck):
        node.admit(replace(request, ticket=str(len(node.admitted))), sizes)
    return len(node.admitted)


SMALL = {REQUEST.task: peaks(100)}


@pytest.mark.parametrize(
    ("known", "changes", "count"),
    [
        ({}, {}, 4),
        (SMALL, {}, 60),
        (SMALL, {"in_full": True}, 4),
        ({REQUEST.task: peaks(100, "memory")}, {}, 4),
        ({REQUEST.task: peaks(1900)}, {}, 4),
        ({}, {"published": Size(100, 10)}, 60),
        ({("set", str(n)): peaks(100) for n in range(8)}, {}, 60),
        ({("set", str(n)): peaks(100) for n in range(2)}, {}, 12),
        ({("other", str(n)): peaks(100) for n in range(8)}, {}, 4),
        ({}, {"declared": Size(99_000, 1)}, 1),
        (SMALL, {"kind": "lease"}, 60),
        (SMALL, {"kind": "vector"}, 397),
    ],
)
def test_by_measured_peak_and_else_by_declared_limit(known, changes, count):
    assert admitted(node(), known, replace(REQUEST, **changes)) == count


def test_leases_that_wait_for_each_other_are_let_in_while_memory_is_free():
    assert admitted(node(), SMALL, replace(REQUEST, kind="lease"), is_stuck=True) == 397
    assert admitted(node(), SMALL, is_stuck=True) == 60
    admitted(full := node(), SMALL, replace(REQUEST, kind="lease"))
    assert admitted(full, SMALL, is_stuck=True) == 61


@pytest.mark.parametrize(
    ("shortage", "count", "reason"),
    [
        ({"available_mb": 5000}, 0, "memory"),
        ({"available_mb": 5600}, 3, "memory"),
        ({"free_disk_mb": 900}, 0, "disk"),
        ({"free_disk_mb": 1100}, 5, "disk"),
        ({"crowding": 9}, 8, "CPU"),
    ],
)
def test_a_node_that_runs_short_holds_back(monkeypatch, shortage, count, reason):
    monkeypatch.setattr(admission.time, "monotonic", lambda: 100)
    assert admitted(short := node(observed=replace(IDLE, **shortage)), SMALL) == count
    assert reason in short.obstacle(REQUEST, Sizes(SMALL), False)


def test_on_crowded_cpus_an_episode_that_ends_is_replaced_at_once(monkeypatch):
    monkeypatch.setattr(admission.time, "monotonic", lambda: 100)
    admitted(crowded := node(), SMALL)
    crowded.observe(replace(IDLE, crowding=99))
    for ticket in ("59", "58"):
        crowded.release(ticket, "")
    assert admitted(crowded, SMALL) == 59


def test_a_fault_of_our_packing_halves_a_nodes_share():
    admitted(full := node(), SMALL)
    for ticket in range(59, 9, -1):
        full.release(str(ticket), "the machine is short of CPU" if ticket > 50 else None)
    assert admitted(full, SMALL) == 29


def test_a_node_with_the_image_is_preferred_until_it_is_much_fuller():
    nodes, sizes, request = (
        [node("without"), node("with")],
        Sizes(SMALL),
        replace(REQUEST, image="x"),
    )
    nodes[1].images.add("x")
    assert choose(nodes, replace(request, avoid="with"), sizes, False).id == "without"
    order = []
    for ticket in range(7):
        (chosen := choose(nodes, request, sizes, False)).admit(
            replace(request, ticket=ticket), sizes
        )
        order.append(chosen.id)
    assert order == ["with"] * 6 + ["without"]


def test_a_gate_opens_wider_only_while_the_cpus_have_time(monkeypatch):
    gate, passed = Gate(1, 10**6), threading.Event()

    def enter():
        with gate.turn():
            passed.set()

    monkeypatch.setattr(load, "crowding", lambda: 5)
    with ExitStack() as inside:
        for _ in range(3):
            inside.enter_context(gate.turn())
        threading.Thread(target=enter).start()
        assert not passed.wait(0.5)
        monkeypatch.setattr(load, "crowding", lambda: 0)
        assert passed.wait(30)


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        ({"declared": replace(REQUEST.declared, memory_mb=100)}, 4),
        ({"needs": Needs(2)}, 2),
        ({"needs": Needs(9)}, 1),
        ({"declared": replace(REQUEST.declared, memory_mb=4000)}, 2),
    ],
)
def test_what_a_task_declares_is_kept_for_it(changes, count):
    assert admitted(full := node(), SMALL, replace(UNPACKED, **changes)) == count
    if "needs" in changes:
        assert not choose([full], REQUEST, Sizes(SMALL), False)


def test_a_task_waits_for_a_node_that_is_large_enough():
    small, large, sizes = node(), Node("large", 8, 8300), Sizes({})
    large.observe(small.load)
    request = replace(UNPACKED, needs=Needs(8))
    large.admit(replace(REQUEST, ticket="first"), sizes)
    assert choose([small, large], request, sizes, False) is None
    large.release("first", "")
    assert choose([small, large], request, sizes, False) is large
    assert small.shortfall(replace(request, needs=Needs(8, 99_000))) == "CPU and memory"
