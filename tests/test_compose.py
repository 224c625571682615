"""Side services, on real sandboxes. test_compose_files.py is about reading the file."""

import gc
import weakref

import pytest
from support import BACKEND, wait_until

from tmax_gym import SUBMIT, TaskError, UnsupportedTaskError
from tmax_gym.envs.env import TerminalEnv

PUBLIC = '[environment]\nnetwork_mode = "public"\n'
IMAGE = "image: tmax-gym-starter"
SERVER = f"""{IMAGE}
    command: sh -c 'mkdir -p /www; cat /etc/hostname >/www/name; sleep .3;
      exec python3 -m http.server -d /www 80'
    healthcheck: {{test: ": </dev/tcp/127.0.0.1/80", interval: 10s}}"""
FETCH = """fetch() { python3 -c 'import sys, urllib.request as u
print(u.urlopen(f"http://{sys.argv[1]}/name", timeout=9).read().decode(), end="")' $1 2>&- ||
echo no; }"""


@pytest.fixture
def compose(write_task):
    def compose(text, toml=PUBLIC, files=(), **settings):
        files = {"environment/docker-compose.yaml": text, **dict(files)}
        return write_task(toml=toml, files=files, **settings)

    return compose


def test_services_are_healthy_at_reset_and_reached_by_name(start, compose):
    text = f"services:\n  a:\n    {SERVER}\n  b:\n    {SERVER}\n    container_name: other"
    env = start(compose(text, test=f"{FETCH}; fetch a; echo 1 >/logs/verifier/reward.txt"))
    assert env.step(f"{FETCH}; fetch a; fetch other; fetch localhost")[0] == "a\nb\nno\n"
    assert env.step("pgrep -c python3; ls /www 2>&-")[0] == "0\n"
    info = env.step(SUBMIT)[4]
    assert info["verifier_log"] == "a\n" and info["peak_ram_mb"] > 15


def test_without_a_network_services_share_a_loopback_as_in_harbor(start, compose):
    env = start(compose(f"services:\n  a:\n    {SERVER}", toml=""))
    assert env.step(f"{FETCH}; fetch localhost; fetch a")[0] == "a\na\n"
    assert env.step("grep -c eth0 /proc/net/dev")[0] == "0\n"


def test_a_closed_env_lets_go_of_its_services_without_a_garbage_search(start, compose):
    env = start(compose(f"services:\n  a:\n    {IMAGE}\n    command: sleep 999", toml=""))
    stack = weakref.ref(env._episode._stack)
    gc.disable()  # Until it goes, its images cannot be evicted.
    try:
        env.close()
        assert stack() is None
    finally:
        gc.enable()


def test_networks_keep_services_apart(start, compose):
    text = f"""services:
  main: {{networks: [front]}}
  near:
    {SERVER}
    networks: {{front: {{aliases: [www]}}, back: }}
  far:
    {SERVER}
    networks: [back]
networks: {{front: {{internal: true}}, back: {{internal: true}}}}"""
    env = start(compose(text))
    assert env.reset()[1]["network"] is False
    addresses = "; ".join(f"fetch 10.89.0.{number}" for number in (2, 3, 4))
    assert env.step(f"{FETCH}; fetch www; fetch far; {addresses}")[0] == "near\n" + "no\n" * 4


def test_episodes_share_no_service_and_no_volume(start, compose):
    text = f"""services:
  main: {{volumes: ["www:/shared"]}}
  a:
    {SERVER}
    volumes: ["www:/www"]
volumes: {{www: }}"""
    one, two = start(task := compose(text)), start(task)
    assert one.step(f"{FETCH}; echo changed >/shared/name; fetch a")[0] == "changed\n"
    assert two.step(f"{FETCH}; fetch a")[0] == "a\n"
    one.reset()
    assert one.step(f"{FETCH}; fetch a")[0] == "a\n"


def test_mounts_of_the_tasks_own_files_are_copies(start, compose):
    text = """services:
  main:
    volumes: ["./data:/data", "./note.txt:/etc/new/note:ro", "seeded:/usr/lib/python3.12/json"]
    tmpfs: /scratch
    shm_size: 128mb
volumes: {seeded: }"""
    files = {"environment/data/sub/a": "1\n", "environment/note.txt": "2\n"}
    env = start(task := compose(text, files=files))
    look = "cat /data/sub/a /etc/new/note; stat -fc %T /scratch; python3 -c 'import json.tool'"
    assert env.step(look)[0] == "1\n2\ntmpfs\n"
    assert env.step("df -m --output=size /dev/shm")[0].split()[1] == "128"
    assert "Read-only" in env.step("echo x >/data/sub/a; echo x >/etc/new/note")[0]
    env.reset()
    assert env.step(look)[0] == "1\n2\ntmpfs\n"
    assert (task / "environment/data/sub/a").read_text() == "1\n"


def test_a_volume_can_hold_the_working_folder_and_the_program(start, compose):
    text = f"""services:
  main: {{volumes: ["./app:/app"],
    depends_on: {{a: {{condition: service_completed_successfully}}}}}}
  a: {{{IMAGE}, volumes: ["./app:/srv"], working_dir: /srv, entrypoint: /srv/run}}"""
    files = {"environment/app/run": "#!/bin/sh\necho made >note"}
    task = compose(
        text, f'{PUBLIC}workdir = "/app"', files, test="cat note >/logs/verifier/reward.txt"
    )
    (task / "environment/app/run").chmod(0o755)
    (task / "environment/app").chmod(0o777)
    env = start(task)
    assert env.step("cat note; stat -c %a .; echo 1 >note")[0] == "made\n777\n"
    assert env.step(SUBMIT)[1] == 1


def test_a_health_check_is_laid_over_the_images(start, compose):
    dockerfile = """FROM tmax-gym-starter\nHEALTHCHECK --interval=10ms --retries=1 CMD test -e /up
CMD sleep 1; touch /up; sleep 99"""
    files = {"environment/a/Dockerfile": dockerfile}
    with pytest.raises(TaskError, match="never passed"):
        start(compose("services: {a: {build: a}}", files=files))
    start(compose("services: {a: {build: a, healthcheck: {start_period: 30s}}}", files=files))


def test_a_service_restarts_during_grading_unless_the_agent_has_broken_it(start, compose):
    text = f"""services:
  main: {{volumes: ["v:/v"]}}
  a:
    {IMAGE}
    command: sh -c 'exec >/log 2>&1 </dev/null; echo >>/v/starts;
      until rm /v/crash; do sleep .02; done'
    restart: always
    volumes: ["v:/v", "./conf:/v/conf"]
volumes: {{v: }}"""
    test = """touch /v/crash; for _ in {1..40}; do [[ $(wc -l </v/starts) == 2 ]] && break; sleep .1
done; wc -l </v/starts >/logs/verifier/reward.txt"""
    env = start(compose(text, "", test=test))
    assert env.step(f"sleep 1; wc -l </v/starts; {SUBMIT}")[:2] == (f"1\n{SUBMIT[5:]}\n", 2)
    env.reset()
    assert env.step(f"sleep .5; rmdir /v/conf; touch /v/conf; {SUBMIT}")[1] == 1


def test_a_volume_counts_against_the_disk_limit(start, compose):
    env = start(compose("services: {main: {volumes: [/v]}}"), limits={"disk_mb": 30})
    info = env.step("while :; do head -c 1M /dev/zero >/v/$RANDOM; done")[4]
    assert info["outcome"] == "disk_limit"


def test_the_main_service_takes_its_settings_and_waits_for_a_job(start, compose):
    text = """services:
  main:
    command: sh -c 'cp /logs/artifacts/made /seen; exec sleep infinity'
    working_dir: /work
    hostname: box
    environment: [A=compose, B=compose]
    extra_hosts: ["mirror:10.1.2.3"]
    depends_on: {job: {condition: service_completed_successfully}}
  job:
    build: {context: job, args: {WORD: built}}
    environment: {FROM_TASK: "${B}"}
    volumes: ["${HOST_ARTIFACTS_PATH}:${ENV_ARTIFACTS_PATH}"]"""
    job = """FROM tmax-gym-starter\nARG WORD\nENV WORD=$WORD
CMD sleep .3; echo $WORD $FROM_TASK >/logs/artifacts/made"""
    toml, files = f"{PUBLIC}env = {{B = 'table'}}", {"environment/job/Dockerfile": job}
    env = start(compose(text, toml, files))
    shown = env.step("echo $PWD $HOSTNAME $A $B; cat /seen; grep mirror /etc/hosts")[0]
    assert shown == "/work box compose table\nbuilt table\n10.1.2.3\tmirror\n"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            "command: sh -c 'echo no config; exit 3', healthcheck: {test: 'false'}",
            "code 3. no config",
        ),
        (
            "command: sleep 99, healthcheck: {test: echo sick; false, interval: 10ms}",
            "of the service a.*sick",
        ),
        ("command: nowhere", "nowhere"),
        ("command: sh -c 'echo bad; exit 1', restart: always, healthcheck: {test: 'false'}", "bad"),
        ("entrypoint: []", "no command"),
    ],
)
def test_a_broken_service_is_the_tasks_fault(start, compose, settings, message):
    with pytest.raises(TaskError, match=message):
        start(compose(f"services:\n  a: {{{IMAGE}, {settings}}}"))


@pytest.mark.parametrize(("restart", "starts"), [("no", 1), ("always", 2)])
def test_a_service_that_the_agent_crashes(start, compose, restart, starts):
    text = f"""services:
  main: {{volumes: ["v:/v"], depends_on: {{a: {{condition: service_healthy}}}}}}
  a:
    {IMAGE}
    command: sh -c 'echo >>/v/starts;
      until rm /v/crash 2>&-; do yes | head -999; sleep .02; done; false'
    healthcheck: {{test: [CMD, test, -e, /v/starts]}}
    restart: {restart}
    volumes: ["v:/v"]
volumes: {{v: }}"""
    env = start(compose(text))
    env.step("touch /v/crash; sleep .5")
    wait_until(lambda: env.step("wc -l </v/starts")[0] == f"{starts}\n")
    assert env.step(f"touch /done; {SUBMIT}")[1] == 1


def test_overlapping_artifacts_cost_no_score(start, compose, tmp_path):
    toml = f"""artifacts = ["/app/out.log", {{source = "/app", exclude = ["*.log"]}},
    {{source = "/logs/artifacts/db", service = "a"}}]
[verifier]
environment_mode = "separate"
collect = [{{service = "a", command = "echo db >/logs/artifacts/db"}}]
{PUBLIC}"""
    text = (
        f"services: {{main: {{volumes: ['./in:/app/in:ro']}}, a: {{{IMAGE}, command: sleep 99}}}}"
    )
    test = "cat /app/out.log /app/in/x /logs/artifacts/db; stat -c %a /app/private"
    task = compose(
        text, toml, {"environment/in/x": "in\n"}, test=f"{test}; echo 1 >/logs/verifier/reward.txt"
    )
    env = start(task, artifacts_dir=tmp_path / "saved")
    env.step("echo out >/app/out.log; mkdir -m 700 /app/private /logs/artifacts/db")
    note, *lines = env.step(SUBMIT)[4]["verifier_log"].splitlines()
    assert "not saved in full" in note and lines == ["out", "in", "db", "755"]


def test_evidence_from_a_service_reaches_a_separate_verifier(start, compose):
    toml = f"""artifacts = [
    {{source = "/www/name", service = "a"}}, {{source = "/tmp/n", service = "a"}}, "/www"]
[verifier]
environment_mode = "separate"
collect = [{{service = "a", command = "sleep .5; rm /v/*; sleep .2; ls /v | wc -l >/tmp/n"}}]
{PUBLIC}"""
    text = f"""services:
  main: {{volumes: ["v:/v"]}}
  a:
    {SERVER}
    volumes: ["v:/v"]
volumes: {{v: }}"""
    test = "cat /www/name /tmp/n; echo 1 >/logs/verifier/reward.txt"
    env = start(compose(text, toml, test=test))
    env.step("mkdir /www; echo forged >/www/name; while :; do touch /v/x; done &")
    assert env.step(SUBMIT)[4]["verifier_log"] == "a\n0\n"


@pytest.mark.parametrize(
    ("setting", "kind"),
    [
        ("volumes: ['/etc:/host']", "mounts"),
        ("volumes: ['../../..:/host']", "mounts"),
        ("volumes: ['~/.ssh:/host']", "mounts"),
        ("volumes: ['/var/run/docker.sock:/var/run/docker.sock']", "docker-socket"),
        ("network_mode: host", "network"),
        ("privileged: true", "privileged"),
        ("cap_add: [SYS_ADMIN]", "privileged"),
        ("devices: [/dev/kvm]", "privileged"),
        ("security_opt: ['seccomp:unconfined']", "privileged"),
    ],
)
def test_access_to_the_host_must_be_allowed(compose, setting, kind):
    task = compose(f"services:\n  a:\n    {IMAGE}\n    {setting}")
    others = list({"mounts", "docker-socket", "network", "privileged"} - {kind})
    with pytest.raises(UnsupportedTaskError, match=f"allow_host_access=.'{kind}'"):
        TerminalEnv(task, allow_host_access=others)
    with pytest.raises(UnsupportedTaskError, match=r"(?s)needs the Docker backend.*cannot reach"):
        TerminalEnv(task, allow_host_access=[kind]).reset()


@pytest.mark.only_on("docker")
def test_allowed_access_takes_the_task_to_docker(start, compose, tmp_path):
    (tmp_path / "note").write_text("from the host\n")
    text = f"""services:
  main: {{volumes: ["{tmp_path}:/host:ro"], network_mode: host, cap_add: [SYS_ADMIN]}}"""
    look = "cat /host/note /dev/stdin </dev/tcp/127.0.0.1/80; python3 -c"
    look += """ 'import ctypes; print(ctypes.CDLL(None).mount(b"x", b"/opt", b"tmpfs", 0, None))'"""
    task = compose(text, test=f"{look}; echo 1 >/logs/verifier/reward.txt")
    env = start(task, backend="auto", allow_host_access=["mounts", "network", "privileged"])
    assert env.reset()[1]["backend"] == BACKEND
    assert env.step(look.replace("/dev/stdin", "-"))[0] == "from the host\nhello0\n"
    assert env.step(SUBMIT)[4]["verifier_log"].endswith("0\n")
