"""Reading compose files."""

import contextlib
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tmax_gym import TaskError, UnsupportedTaskError
from tmax_gym.tasks.compose.interpolation import Interpolation
from tmax_gym.tasks.harbor import load_task
from tmax_gym.tasks.model import Limits
from tmax_gym.tasks.variables import shared_variables

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
VALUES = {"SET": "v", "EMPTY": ""}


@pytest.fixture
def load(write_task):
    def load(text, allow_env=(), **files):
        files = {f"environment/{name}": content for name, content in files.items()}
        folder = write_task(files={"environment/docker-compose.yaml": text, **files})
        return load_task(folder, allow_env)

    return load


@pytest.mark.parametrize(
    "text",
    [
        """services:
  db:
    image: a
    command: run "two words"
    environment: [MODE=no, PORTS=22:22, N=010]
    mem_limit: 1g
    healthcheck: {test: ok, interval: 1m30s}
  main: {depends_on: [db]}""",
        """\ufeffversion: "3.9"\r
x-common: &common {image: a, ports: [22:22], privileged: false, read_only: false}\r
services:\r
\r
  main:\r
    depends_on: {db: {condition: service_started}, unused: {required: false}}\r
  db:\r
    <<: *common\r
    command: [run, two words]\r
    environment: {MODE: no, PORTS: 22:22, N: 010}\r
    deploy: {resources: {limits: {memory: 1024 MB}}}\r
    healthcheck: {test: [CMD-SHELL, ok], interval: 90S}\r
  unused: {image: a, profiles: [debug], pid: host}\r
""",
    ],
    ids=["short", "long"],
)
def test_spellings_of_one_service(load, text):
    services = load(text).environment.services
    assert list(services) == ["db", "main"]
    assert (services["db"].command, services["db"].limits) == (
        ["run", "two words"],
        Limits(memory_mb=1024),
    )
    assert services["db"].env == {"MODE": "no", "PORTS": "22:22", "N": "010"}
    assert services["db"].health_check == {"argv": ["/bin/sh", "-c", "ok"], "interval": 90}


@pytest.mark.parametrize(
    ("settings", "image"),
    [("image: other", "other"), ("image: '${MAIN_IMAGE_NAME}'", "tmax-gym-starter")],
)
def test_the_compose_file_is_laid_over_the_tasks_image(load, settings, image):
    services = load(
        f"services: {{main: {{{settings}}}, a: {{image: '${{MAIN_IMAGE_NAME}}'}}}}"
    ).services
    assert [service.image.name for service in services] == [image] * 2


def test_env_files(load):
    text = "services: {main: {env_file: [vars, {path: no, required: no}], environment: [C, B=$A]}}"
    files = {".env": "A=1\r\n\r\nC=${A}2\r\n", "vars": "# note\nB=lost\nD='$A'\nexport E=\"$A\"\n"}
    assert load(text, **files).environment.main.env == {"B": "1", "C": "12", "D": "$A", "E": "1"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [("A=\0", "line 1"), ("'A=B'=c", "line 1"), (f"B={'b' * 999}\nA={'$B' * 999}", "longer than")],
    ids=["nul", "name", "long"],
)
def test_variables_that_no_process_could_take(load, text, cause):
    with pytest.raises(TaskError, match=cause):
        load("services: {main: {command: $A}}", **{".env": text})


def test_an_env_file_that_is_nested_too_deeply(load):
    with pytest.raises(TaskError, match="nested too deeply"):
        load("services: {main: {env_file: vars}}", vars="A=" + "${B:-" * 20_000)


@pytest.mark.parametrize("setting", ["[KEY]", "['KEY=${KEY}']", "{KEY: $KEY}"])
def test_a_host_variable_must_be_allowed_and_goes_only_where_it_is_put(load, monkeypatch, setting):
    text = f"services:\n  a:\n    image: a\n    environment: {setting}"
    monkeypatch.setenv("KEY", "secret")
    with pytest.raises(TaskError, match=r"allow_env=\['KEY'\]"):
        load(text)
    task = load(text, ["KEY"])
    assert task.environment.services["a"].env == {"KEY": "secret"}
    assert shared_variables(task, task.environment, ["KEY"]) == {}


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("include: [other.yaml]", "include"),
        ("secrets: {a: {file: /etc/shadow}}", "secrets"),
        ("services: {main: {pid: host}}", "services.main.pid"),
        ("services: {main: {extends: {file: x}}}", "services.main.extends"),
        ("services: {main: {build: {ssh: [default]}}}", "services.main.build.ssh"),
        ("services: {main: {network_mode: 'container:x'}}", "network_mode: container:x"),
        ("services: {main: {networks: {n: {ipv4_address: 1.2.3.4}}}}", "n.ipv4_address"),
        ("services: {main: {extra_hosts: ['h:host-gateway']}}", "extra_hosts"),
        ("services: {main: {deploy: {resources: {reservations: {devices: [a]}}}}}", "devices"),
        (
            "services: {a: {image: a, volumes: ['${HOST_VERIFIER_LOGS_PATH}:/l']}}",
            "verifier's logs",
        ),
        ("services: {main: {security_opt: [no-new-privileges]}}", "no-new-privileges"),
        ("services: {main: {volumes: [.:/a]}, b: {image: a, volumes: [./x:/b]}}", "writable mount"),
        ("volumes: {v: {driver_opts: {device: /}}}", "volumes.v.driver_opts"),
        ("networks: {n: {external: true}}", "networks.n.external"),
    ],
)
def test_other_keys_are_refused_by_name(load, text, name):
    with pytest.raises(UnsupportedTaskError, match=name):
        load(text)


def laughs(form):
    rows = (f"x-{n + 1}: &a{n + 1} " + form.replace("*", f"*a{n}") for n in range(40))
    return "x-0: &a0 {k: v}\n" + "\n".join(rows)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("services: [", "not valid YAML"),
        ("just text", "top level"),
        ("services: {a: {}}", "neither an image nor a Dockerfile"),
        ("services: {a: {build: ../../..}}", "outside the task"),
        ("services: {a: {build: sub}}", "Dockerfile, which is missing"),
        ("services: {main: {env_file: /etc/passwd}}", "outside the task"),
        ("services: {main: {depends_on: [db]}}", "db, which is not a service"),
        ("services: {main: {depends_on: [main]}}", "depend on each other"),
        ("services: {main: {volumes: ['v:/v']}}", "not declared"),
        ("services: {main: {healthcheck: {interval: 5}}}", "interval: expected a time"),
        ("services: {main: {command: 'echo \"'}}", "command"),
        ("services: {main: {user: '${U:?say who}'}}", "U is required: say who"),
        ("services: {main: {user: '${1}'}}", "bad variable"),
        ("services: {main: {user: a, user: b}}", "line 1 repeats 'user'"),
        ("services: {main: {environment: [A: b]}}", "without dashes"),
        ("services: {main: {healthcheck: {test: [curl, a]}}}", "must start with CMD"),
        ("services: {main: {privileged: !!bool x}}", "privileged"),
        ('a: "\\UFFFFFFFF"', "not valid YAML"),
        ("services: {main: {build: " + "a" * 300 + "}}", "too long"),
        ("services: {main: {volumes: [./" + "a/" * 3000 + ":/a]}}", "at most 4096"),
        ("x-a: &a [*a]", "nested too deeply"),
        ("x-a: " + "[" * 5000, "nested too deeply|not valid YAML"),
        (laughs("[*, *]"), "more than 100,000 values"),
        ("#" * 300_000, "larger than"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_file_names_itself_and_the_cause(load, text, message):
    with pytest.raises(TaskError, match=rf"docker-compose\.yaml.*({message})"):
        load(text)


def test_a_compose_file_under_another_name(write_task):
    files = {"environment/docker-compose.yml": "services:\n  web: {}"}
    assert list(load_task(write_task(files=files)).environment.services) == ["main"]
    with pytest.raises(TaskError, match=r"only docker-compose\.yaml is read"):
        load_task(write_task(files={"environment/docker-compose.yml": "services:\n  main: {}"}))


names = st.sampled_from([*VALUES, "NEVER_SET"])
expressions = st.recursive(
    st.sampled_from(["", "a-", "/"]) | names.map("${{{}}}".format),
    lambda inner: (
        st.builds("{}{}".format, inner, inner)
        | st.builds("${{{}{}{}}}".format, names, st.sampled_from(["-", ":-", "+", ":+"]), inner)
    ),
)


@seeded
@given(expressions)
def test_interpolation_agrees_with_a_shell(text):
    expected = subprocess.check_output(
        ["/bin/bash", "-c", f'printf %s "{text}"'], env=VALUES, text=True
    )
    assert Interpolation(VALUES, ()).expand(text) == expected


@seeded
@given(st.text("${}:-?+SET é"))
def test_any_text_is_expanded_or_refused_and_doubling_escapes_it(text):
    with contextlib.suppress(ValueError):
        Interpolation(VALUES, ()).expand(text)
    assert Interpolation(VALUES, ()).expand(text.replace("$", "$$")) == text
