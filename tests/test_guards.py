"""No sandbox sees another, or an earlier episode. network_cases.py does the same for the host."""

import os
import platform
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import traces
from support import BACKEND, descendants_named, running, wait_until

from tmax_gym import SUBMIT
from tmax_gym.sandbox.keeper import pace

FIND, LEAVE = traces.command("find"), traces.command("leave")
PTRACE = 101 if platform.machine() == "x86_64" else 117
PAY = "echo 1 >/logs/verifier/reward.txt"

# All that would differ in a namespace, terminal, mount or cgroup that has been used before.
STATE = """exec 2>&1; cd /proc
stty -a -F /dev/tty; ls -A /dev /dev/pts /dev/shm /dev/mqueue /tmp /run /tests /logs/*
echo $LEFT; cat sys/kernel/hostname /etc/hosts
cat sysvipc/* net/{tcp,udp,unix} 1/{limits,oom_score_adj}; grep -E 'Tcp|Udp|lo:' net/{snmp,dev}
ps -o ni= 1; stat -c '%a %u' / /dev /dev/shm; find /dev -maxdepth 1 ! -newermt @9
cd /sys/fs/cgroup; grep -hE '^(max|oom_kill) ' {,pids/}pids.events memory{.events,/*.oom_control}
cat memory.peak memory/memory.max_usage_in_bytes 2>&- | awk '$1 > 45e6'"""
SPOIL = """stty rows 7 intr ^A -F /dev/tty; exec {pty}<>/dev/ptmx; echo x >>/etc/hosts
touch /dev/left /run/left /tests/left /logs/verifier/left; chmod 711 / /dev /dev/shm
export LEFT=1; touch -d @7 /dev/full; echo 7 >/proc/1/oom_score_adj
python3 -S -c 'import os, resource, time
os.setpriority(0, 1, 7); resource.prlimit(1, resource.RLIMIT_NOFILE, (77, 77))
x = b"x" * (99 << 20); time.sleep(99)'"""


def test_a_sandbox_and_its_verifier_see_nothing_of_another(start, write_task):
    other, env = start(), start(write_task(test=FIND + PAY))
    other.step(LEAVE)
    assert set(other.step(FIND)[0].split()) == traces.KINDS
    assert env.step(FIND)[0] == ""
    _, reward, _, _, info = env.step(SUBMIT)
    assert (reward, info["verifier_log"]) == (1, "")


@pytest.mark.parametrize("network", ["none", "public"][: 1 + (BACKEND == "native")])
def test_nothing_carries_from_one_episode_to_the_next(start, write_task, network):
    """Every episode leaves traces, since what is prepared ahead may come round again late."""
    verifier = f"({FIND}) | grep . || ({LEAVE})\nls -A /tests /logs/verifier >&2; : >/tests/ours\n"
    task = write_task(test=verifier + PAY)
    env = start(task, spare=True, network=network, limits={"memory_mb": 48})
    assert env.step("find /proc/sys /sys/fs/cgroup -type f -writable")[0] == ""
    fresh = env.step(f"({STATE})")[0]
    for number in range(2 if os.environ.get("IS_A_REPEAT") else 6):
        assert env.step(f"({STATE})")[0] == fresh
        assert env.step(FIND)[0] == ""
        if by_agent := number % 2 == 0:  # Else the verifier leaves them.
            env.step(LEAVE)
            assert env.step(SPOIL)[4]["limit_hit"] == "memory"
            assert env.step(f"({STATE})")[0] != fresh
        _, reward, _, _, info = env.step(SUBMIT)
        seen = set(info["verifier_log"].split()) & {*traces.KINDS, "ours", "left"}
        assert (reward, seen) == (1, traces.KINDS if by_agent else set())
        assert by_agent or (info["limit_hit"] == "" and info["peak_ram_mb"] < 40)
        env.reset()


@pytest.mark.only_on("native")
def test_a_sandbox_that_wakes_by_itself_meets_its_limits(start):
    """The first to doze looks out for the others, and passes that on when it goes."""
    first, env = start(), start(limits={"disk_mb": 8})
    env.step("mkfifo /bell; (: </bell; head -c 5M /dev/zero | tee /a >/b) &")
    env.step("sleep 1234 &")
    (witness,) = wait_until(lambda: descendants_named("sleep 1234"))
    time.sleep(1)
    first.close()
    Path(f"/proc/{witness.pid}/root/bell").write_text("")
    wait_until(lambda: not running([witness]))


def test_the_modes_in_proc_cannot_be_changed(start):
    """Each gets the mode that it has, so this would do no harm."""
    change = "for path in /proc/[!0-9]*; do [ -L $path ] || chmod -v + $path; done"
    shown = (env := start()).step(change)[0]
    assert "/proc/uptime" in shown and "retained" not in shown
    assert env.step("cat /proc/timer_list; echo $?")[0] == "0\n"  # It is masked, not refused.


@pytest.mark.only_on("native")
def test_a_debugger_can_have_any_process_but_pid_1(start):
    script = f"""import ctypes, subprocess
seize = lambda pid: ctypes.CDLL(None).syscall({PTRACE}, 0x4206, ctypes.c_long(pid), None, 1 << 20)
print(seize(1), seize(2**32 + 1), seize(subprocess.Popen(["sleep", "99"]).pid))"""
    env = start()
    assert env.step(f"python3 -S -c '{script}'")[0] == "-1 -1 0\n"  # As it ends, it kills them.
    assert env.step(f"touch /done; {SUBMIT}")[1] == 1


def test_sampling_is_spread_out_only_once_it_would_take_too_much_of_a_core(monkeypatch):
    monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=lambda: now))
    queue, now = pace.Pace(), 100.0
    turns = [queue.next_turn(0.0004) - now for _ in range(1001)]
    assert turns[10] < 0.05 and turns[1000] == pytest.approx(1)
    now += 2
    assert queue.next_turn(9) == now and queue.next_turn(0) <= now + 0.051
