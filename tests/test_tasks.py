import gymnasium as gym
import pytest

import tmax_gym
from tmax_gym import TaskError, UnsupportedTaskError
from tmax_gym.tasks.files import read_script_folder
from tmax_gym.tasks.harbor import load_task
from tmax_gym.tasks.model import Limits
from tmax_gym.tasks.users import second_id_sign

pytestmark = pytest.mark.usefixtures("forget_registrations")


def test_a_tmax_task_is_built_and_never_pulled(write_task):
    toml = """[task]\nname = "tmax/task_000001_0a1b2c3d"\n[agent]\ntimeout_sec = 600.0
[environment]\ndocker_image = "tmax/task_000001_0a1b2c3d:latest"
cpus = 1\nmemory_mb = 2048\nallow_internet = true # network"""
    task = load_task(folder := write_task(toml=toml, dockerfile="FROM ubuntu:22.04"))
    assert (task.id, task.environment.network, task.agent.timeout) == (
        "task_000001_0a1b2c3d",
        True,
        600,
    )
    assert (task.environment.main.image.name, task.environment.main.image.context) == (
        None,
        folder / "environment",
    )
    assert task.environment.main.limits == Limits(cpus=1, memory_mb=2048)


def test_any_other_docker_image_beats_the_dockerfile(write_task):
    task = load_task(write_task(toml='[environment]\ndocker_image = "a/b:1"', dockerfile="FROM c"))
    assert (task.environment.main.image.name, task.environment.main.image.context) == (
        "a/b:1",
        None,
    )


@pytest.mark.parametrize(
    "line",
    [
        'memory = "2G"',
        'memory = "2 GiB"',
        'memory = "2048m"',
        'memory_mb = "2048"',
        "Memory_MB = 2048",
    ],
)
def test_spellings_of_a_size(write_task, line):
    assert (
        load_task(write_task(toml=f"[environment]\n{line}")).environment.main.limits.memory_mb
        == 2048
    )


def test_files_saved_on_windows(write_task):
    files = {
        "task.toml": '\ufeff[environment]\r\ndocker_image = "a"\r\nallow_internet = false\r\n',
        "instruction.md": "\ufeff<!-- canary GUID 1 -->\r\n# Canary\r\n\r\nDo it.\r\n# canary\r\n",
    }
    task = load_task(write_task(files=files))
    assert (task.instruction, task.environment.network) == ("Do it.\n# canary\n", False)


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("[environment]\ncpus = 'many'", "environment.cpus"),
        ("[environment]\nmemory_mb = -1", "environment.memory_mb"),
        ("[environment]\nmemory_mb = true", "environment.memory_mb"),
        ("[environment]\nmemory = 2048", "environment.memory: expected a size with its unit"),
        ("[environment]\nmemory = '1G'\nmemory_mb = 50", "disagree"),
        ("[environment]\nworkdir = 'app'", "environment.workdir"),
        ("[environment]\ndocker_image = '--help'", "environment.docker_image"),
        ("[environment]\nnetwork_mode = 'host'", "environment.network_mode"),
        ("verifier = 3", "verifier"),
        ("artifacts = ['/a/../b']", "artifacts.0.source"),
        ("artifacts = ['/']", "artifacts.0.source"),
        ("[environment.healthcheck]\nretries = 1", "healthcheck.command"),
        ("[verifier]\nenvironment_mode = 'shared'\n[verifier.environment]", "of its own"),
        ("[agent\n", "line 1"),
        (f"[environment]\nmemory = '{'9' * 400}G'", "expected a size"),
        ("a = " + "9" * 5000, "digits"),
        ("[metadata]\na = 0x" + "f" * 5000, "digits"),
        (f"artifacts = {[1] * 99}", "and 89 more"),
        ("a = " + "[" * 5000, "nested|TOML"),
        ("#" * 2_000_000, "larger than"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_config_names_the_file_and_key(write_task, toml, message):
    with pytest.raises(TaskError, match=rf"task\.toml.*({message})"):
        tmax_gym.register_tasks(write_task(toml=toml))


@pytest.mark.parametrize(
    ("toml", "feature"),
    [
        ("[[steps]]\nname = 'a'", "multi-step"),
        ("[environment]\ngpus = 1", "GPUs"),
        ("[environment]\nos = 'Windows'", "Windows"),
        ("[environment]\nnetwork_mode = 'allowlist'", "allow-lists"),
        ("[environment]\nmcp_servers = [{name = 'a'}]", "MCP"),
        ("[agent]\nnetwork_mode = 'allowlist'", "allow-lists"),
        ("[verifier.environment]\ngpus = 1", "GPUs"),
    ],
)
def test_an_unsupported_feature_is_refused_by_name(write_task, toml, feature):
    (env_id,) = tmax_gym.register_tasks(write_task(toml=toml))
    with pytest.raises(UnsupportedTaskError, match=feature):
        gym.make(env_id)


@pytest.mark.parametrize("missing", ["instruction.md", "tests/test.sh", "environment/Dockerfile"])
def test_a_missing_file_is_named(write_task, missing):
    with pytest.raises(TaskError, match=missing):
        load_task(write_task(dockerfile="FROM a", files={missing: None}))


def test_a_long_first_line_is_read_without_backtracking(write_task):
    text = "<!--" + "canary" * 150_000
    assert load_task(write_task(files={"instruction.md": text})).instruction == text


def test_an_empty_instruction_is_an_error(write_task):
    with pytest.raises(TaskError, match=r"instruction\.md is empty"):
        load_task(write_task(files={"instruction.md": "<!-- canary -->\n \n"}))


def test_broken_and_clashing_tasks_are_left_out_aloud(write_task, tmp_path):
    write_task("set/a/one")
    write_task("set/b/one")
    write_task("set/broken", toml="[agent")
    write_task("set/my task!")
    (tmp_path / "set/a/loop").symlink_to(".")
    with pytest.warns(UserWarning) as warnings:
        assert tmax_gym.register_tasks(tmp_path / "set") == ["tmax/one", "tmax/my_task_"]
    first, second = (str(warning.message) for warning in warnings)
    assert "b/one has the id tmax/one" in first and "broken/task.toml" in second
    assert tmax_gym.register_tasks(tmp_path / "set/a") == ["tmax/one"]
    with pytest.raises(TaskError, match="has already"):
        tmax_gym.register_tasks(tmp_path / "set/b")


def test_a_folder_without_tasks_says_what_it_holds(tmp_path):
    (tmp_path / "data.csv").touch()
    with pytest.raises(TaskError, match=r"data\.csv"):
        tmax_gym.register_tasks(tmp_path)


def test_no_link_brings_a_host_file_into_a_task(write_task, tmp_path):
    (tmp_path / "secret").write_text("key")
    folder = write_task(files={"data": "shared"})
    (folder / "tests/inside").symlink_to("../data")
    assert read_script_folder(folder / "tests/test.sh")[0].data == b"shared"
    (folder / "tests/outside").symlink_to(tmp_path / "secret")
    with pytest.raises(TaskError, match="leaves the task"):
        read_script_folder(folder / "tests/test.sh")
    (folder / "instruction.md").unlink()
    (folder / "instruction.md").symlink_to(tmp_path / "secret")
    with pytest.raises(TaskError, match="leaves the task"):
        load_task(folder)


@pytest.mark.parametrize("name", ["task.toml", "tests/loop"])
def test_a_loop_of_links_is_the_tasks_fault(write_task, name):
    folder = write_task(files={name: None})
    (folder / name).symlink_to(folder / name)
    with pytest.raises(TaskError, match=name):
        read_script_folder(load_task(folder).test_script)


def test_harborignore_keeps_files_out_of_the_sandbox(write_task):
    files = dict.fromkeys(("tests/old.py", "tests/sub/kept.py", "tests/cache/x", "tests/a"), "")
    files |= {"tests/.harborignore": "*.py\r\ncache/", "tests/sub/.harborignore": "!kept.py"}
    sent = read_script_folder(write_task(files=files) / "tests/test.sh")
    assert [file.path for file in sent] == ["a", "sub", "sub/kept.py", "test.sh"]
    with pytest.raises(TaskError, match="left out by"):
        read_script_folder(write_task(files={"tests/.harborignore": "*"}) / "tests/test.sh")


def test_signs_of_a_second_user(write_task):
    assert second_id_sign(load_task(write_task("plain"))) is None
    task = write_task(
        dockerfile="FROM a", files={"environment/setup.sh": "useradd -m user || true"}
    )
    assert second_id_sign(load_task(task)) == "environment/setup.sh has `useradd`"
