import pytest
from support import cgroups_of, keeper_folders

from tmax_gym import SUBMIT, SandboxError
from tmax_gym.sandbox.backends import get_backend


def test_info_says_that_memory_ran_out(start):
    bystander, env = start(), start(limits={"memory_mb": 128})
    info = env.step("python3 -c 'import time; x = b\"x\" * (512 << 20); time.sleep(30)'")[4]
    assert (info["exit_code"], info["limit_hit"]) == (137, "memory")
    assert env.step("false")[4]["limit_hit"] == ""
    _, reward, _, _, info = env.step(f"touch /done; {SUBMIT}")
    assert (reward, info["limit_hit"]) == (1, "memory") and info["peak_ram_mb"] >= 128
    assert bystander.step("echo ok")[0] == "ok\n"


@pytest.mark.only_on("native")
def test_a_machine_short_of_memory_is_not_the_agents_fault(start):
    get_backend().close()
    env = start(limits={"memory_mb": 2048})
    (folder,) = keeper_folders()
    names = ("memory.max", "memory.limit_in_bytes", "memory.memsw.limit_in_bytes")
    files = [top / name for top in cgroups_of(folder) for name in names if (top / name).exists()]
    if not files:
        pytest.skip("only a cgroup shows who killed a process")
    try:
        for file in files:  # The cgroup above the sandbox's stands in for the machine.
            file.write_text(str(100 << 20))
        with pytest.raises(SandboxError, match="machine ran out of memory"):
            env.step("python3 -c 'x = b\"x\" * (1 << 30)'")
    finally:
        get_backend().close()


def test_a_shell_that_eats_the_memory_is_replaced(start):
    env = start(limits={"memory_mb": 64})
    info = env.step("x=a; while :; do x=$x$x; done")[4]
    assert info["shell_restarted"] and info["limit_hit"] == "memory"
    assert env.step("echo ok")[0] == "ok\n"


def test_steering_the_memory_killer_at_pid_1_does_not_dodge_a_score(start):
    env = start(limits={"memory_mb": 64})
    env.step("echo 1000 >/proc/1/oom_score_adj; echo 0 >/proc/self/oom_score_adj")
    _, reward, ended, _, _ = env.step(
        "python3 -c 'import time; x = b\"x\" * (99 << 20); time.sleep(9)'"
    )
    assert (reward if ended else env.step(SUBMIT)[1]) == 0


def test_info_says_that_processes_ran_out(start):
    bystander, env = start(), start(limits={"processes": 64}, command_timeout=2)
    _, _, ended, _, info = env.step("f() { f | f & }; f 2>&-; while :; do :; done")
    assert "processes" in info["limit_hit"]
    assert bystander.step("seq 3 | wc -l")[0] == "3\n"
    assert ended or env.step(SUBMIT)[1] == 0


def test_a_timeout_works_when_processes_have_run_out(start):
    env = start(limits={"processes": 32}, command_timeout=2)
    threads = "import threading as t, time\nwhile 1: t.Thread(target=time.sleep, args=[99]).start()"
    info = env.step(f"python3 -c '{threads}'")[4]
    assert info["limit_hit"] == "processes"
    assert "outcome" not in info and env.step("echo ok")[0] == "ok\n"


def test_a_full_disk_ends_the_episode_and_is_graded(start):
    for fill in ("yes >/big; sleep 9", "while :; do head -c 1M /dev/zero >/$RANDOM; done"):
        env = start(limits={"disk_mb": 50})
        _, reward, terminated, truncated, info = env.step(f"touch /done; {fill}")
        assert (reward, terminated, truncated) == (1, True, True)
        assert (info["outcome"], info["limit_hit"]) == ("disk_limit", "disk")


def test_the_verifiers_own_folders_are_within_the_disk_limit(start, write_task):
    test = "[ -e /run.sh ] && bash /run.sh; echo 1 >/logs/verifier/reward.txt"
    env = start(write_task(test=test), limits={"disk_mb": 5})
    env.step("echo 'for n in 1 2 3; do head -c 3M /dev/zero >/tests/$n; done; sleep 99' >/run.sh")
    _, reward, _, _, info = env.step(SUBMIT)
    assert (reward, info["limit_hit"]) == (0, "disk")


def test_the_cpu_limit_holds(start):
    env = start(limits={"cpus": 0.2})
    if env.reset()[1]["enforced"]["cpus"] == "none":
        pytest.skip("a CPU limit needs a cgroup")
    percent = env.step("TIMEFORMAT=%P; time timeout 2 sha1sum /dev/zero")[0]
    assert 0 < float(percent) < 30


def test_no_zombie_stays(start):
    env = start()
    for _ in range(200):
        env.step("(sleep .01 &)")
    assert env.step("sleep .5; ps -eo stat | grep -c Z")[0] == "0\n"


def test_nothing_of_the_host_is_visible(start, tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "1")
    look = (
        f"cat /proc/*/environ | grep -c HOST_SECRET; ls {tmp_path} 2>&-; ls /proc/self/fd | xargs"
    )
    assert start().step(f"{look}; ps -eo comm=")[0] == "0\n0 1 2 3\nbash\nbash\nps\n"
