"""Real RLlib on real Ray, with a remote runner that sees none of the driver's tasks.

RLlib pins Gymnasium, so run-tests gives it a Python of its own: .venv/trainers/bin/python.
"""

import runpy
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import task_sets
from conftest import require

import tmax_gym
from tmax_gym import SUBMIT, TaskError, TmaxGymError
from tmax_gym.integrations.rllib import configure
from tmax_gym.wrappers import HashedText

pytestmark = [pytest.mark.only_on("native"), pytest.mark.usefixtures("forget_registrations")]

TASK_SET = "tmax-gym/task-set"
SOLVE = f"touch /done; {SUBMIT}"
PAYS = "echo 1 >/logs/verifier/reward.txt"
# A worker's Python. Its home has only the programs, images and Ray's token, and {tasks} is empty.
ON_ANOTHER_DISK = """set -e
cd {home}
for kept in tools-*/ scratch ray; do mkdir -p {own}/$kept; mount --bind $kept {own}/$kept; done
mount --rbind {own} {home}
mount -t tmpfs none {tasks}
cd /
exec {python} "$@"
"""


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    """A folder that the remote runner cannot see."""
    return tmp_path_factory.mktemp("tasks")


@pytest.fixture(scope="module", autouse=True)
def cluster(request):
    require(find_spec("torch") and find_spec("tree"), "RLlib: pip install '.[rllib]'")
    request.getfixturevalue("offline")
    import ray

    from tmax_gym.rollout.cluster import connect

    connect(num_cpus=1, object_store_memory=100_000_000)
    yield
    ray.shutdown()


def ppo(env, env_config, **runners):
    from ray.rllib.algorithms.ppo import PPOConfig

    return (
        configure(PPOConfig())
        .environment(env, env_config=env_config)
        .env_runners(**{"num_env_runners": 0, **runners})
        .rl_module(model_config={"fcnet_hiddens": [8]})
    )


@pytest.fixture
def runner_for():
    """A runner in this process."""
    runners = []

    def runner_for(config, **arguments):
        runners.append(config.env_runner_cls(config=config, **arguments))
        return runners[-1]

    yield runner_for
    for runner in runners:
        runner.stop()


@pytest.fixture(scope="module")
def remotely(home, tasks, tmp_path_factory):
    """Samples episodes on a remote runner. One serves for all, since each loads torch."""
    import ray

    script = (own := tmp_path_factory.mktemp("other-home")) / "python.sh"
    script.write_text(
        ON_ANOTHER_DISK.format(home=home, own=own, tasks=tasks, python=sys.executable)
    )
    actor = ray.remote(num_cpus=0, runtime_env={"py_executable": f"unshare --mount sh {script}"})
    config = ppo("tmax/hello-world", {"menu": [SUBMIT]}, num_envs_per_env_runner=2)
    runner = actor(config.env_runner_cls).remote(config=config, worker_index=1)

    def remotely(env, episodes=1, **env_config):
        def sample(runner):
            runner.config.env, runner.config.env_config = env, env_config
            runner.make_env()
            return runner.sample(num_episodes=episodes)

        configure(config)
        return ray.get(runner.__ray_call__.remote(sample))

    yield remotely
    ray.get(runner.stop.remote())
    ray.kill(runner)


def task_ids(episodes):
    return [episode.get_infos(0)["task_id"] for episode in episodes]


def test_a_starter_task_with_options(remotely):
    menu = ["echo 'Hello, world!' >hello.txt"]
    options = {"menu": menu, "max_steps": 2, "limits": {"memory_mb": 300}}
    (episode,) = remotely("tmax_gym:tmax/hello-world", **options)
    assert list(episode.get_rewards()) == [0, 1]
    assert episode.get_infos(0)["limits"]["memory_mb"] == 300
    assert episode.get_observations().dtype == np.float32


def test_a_registered_task_reaches_the_runner(remotely, tasks):
    folder = task_sets.write(tasks / "registered", task_sets.task("v1.2"))
    (env_id,) = tmax_gym.register_tasks(folder, prefix="my")

    def only_without_the_folder(env):
        assert not folder.exists()
        return env

    (episode,) = remotely(env_id, menu=[SOLVE], wrapper=only_without_the_folder)
    assert task_ids([episode]) == ["my-v1.2"] and episode.get_return() == 1


def test_only_the_catalogues_tasks_that_are_drawn_reach_the_runner(remotely, tasks, home):
    files = {}
    for n in range(60):
        files |= task_sets.task(f"t{n}", f"[metadata]\nodd = {n % 2}")
    added = tmax_gym.add_tasks(task_sets.saved(tasks / "set.tar.gz", task_sets.tar(files)))

    def only_without_the_catalogue(env):
        assert not (home / "catalogue.sqlite").exists()
        return env

    options = {"menu": [SOLVE], "wrapper": only_without_the_catalogue}
    assert task_ids(remotely("tmax/t8", **options)) == ["t8"]
    episodes = remotely(TASK_SET, 4, where="odd=1", **options)
    assert [episode.get_return() for episode in episodes] == [1] * 4
    assert all(int(task_id[1:]) % 2 for task_id in task_ids(episodes))
    assert len(list(home.glob(f"packs/{added[0].pack}/tasks/*"))) < 15


def test_the_driver_decides_whether_proved_leaks_are_drawn(remotely, tasks):
    files = task_sets.task("leaky", "[metadata]\nproved_leak = true")
    source = str(task_sets.saved(tasks / "leaky.tar.gz", task_sets.tar(files)))
    episodes = remotely(TASK_SET, tasks=source, where="proved_leak=*", menu=[SOLVE])
    assert task_ids(episodes) == ["leaky"]


def test_a_task_set_from_a_relative_path(remotely, tasks, monkeypatch):
    task_sets.write(tasks / "near", task_sets.task("a") | task_sets.task("b"))
    monkeypatch.chdir(tasks)
    assert (
        task_ids(remotely(TASK_SET, 2, tasks="near", weights={"b": 1}, menu=[SOLVE])) == ["b"] * 2
    )


@pytest.mark.parametrize(
    ("env", "options", "error", "words"),
    [
        ("tmax/bughunt", {"menu": ["ls"]}, TaskError, "Did you mean bug-hunt"),
        ("tmax/bug-hunt", {"menu": ["ls"], "steps": 1}, ValueError, "bad option"),
        ("tmax/bug-hunt", {}, ValueError, "cannot write commands"),
    ],
)
def test_mistakes_are_named(remotely, env, options, error, words):
    with pytest.raises(error, match=words):
        remotely(env, **options)


def test_a_mistake_is_raised_in_the_driver():
    with pytest.raises(ValueError, match="bad option"):
        ppo("tmax/bug-hunt", {"menu": ["ls"], "steps": 1}, num_env_runners=1).build_algo()


def test_each_env_of_each_runner_has_an_order_of_its_own(runner_for, tmp_path):
    for n in range(30):
        task_sets.write(tmp_path, task_sets.task(f"t{n}"))
    options = {"tasks": str(tmp_path), "menu": ["true"], "max_steps": 1, "grade_unsubmitted": False}
    config = ppo(TASK_SET, options, num_envs_per_env_runner=2, batch_mode="complete_episodes")

    def orders(worker_index):
        runner = runner_for(config.debugging(seed=0), worker_index=worker_index)
        return list(zip(*(task_ids(runner.sample()) for _ in range(2)), strict=True))

    first, second = orders(1), orders(2)
    assert len({*first, *second}) == 4 and all(one != other for one, other in first + second)
    assert orders(1) == first


def test_a_runners_envs_step_at_once_and_may_take_long(runner_for, write_task):
    all_in_a_step = threading.Barrier(3, timeout=100)

    def meet(action):
        all_in_a_step.wait()
        return action

    def wrapper(env):
        return gym.wrappers.TransformAction(env, meet, None)

    (env_id,) = tmax_gym.register_tasks(write_task())
    config = ppo(env_id, {"menu": [SOLVE], "wrapper": wrapper}, num_envs_per_env_runner=3)
    assert [e.get_return() for e in runner_for(config).sample(num_timesteps=3)] == [1] * 3
    assert min(config.sample_timeout_s, config.evaluation_sample_timeout_s) > 24 * 3600
    assert configure(config.env_runners(sample_timeout_s=5)).sample_timeout_s == 5


def test_an_episode_without_a_reward_gives_no_training_signal(write_task, tmp_path):
    """Episodes have 3 steps and a sample has 2, so each spans the cut between two."""
    from ray.rllib.connectors.env_to_module import FlattenObservations, PrevActionsPrevRewards

    def connectors(*_):  # These show the module each reward.
        return [PrevActionsPrevRewards(n_prev_rewards=1, n_prev_actions=1), FlattenObservations()]

    write_task("set/pays", test=PAYS)
    write_task("set/broken", test="true")
    options = {"tasks": str(tmp_path / "set"), "menu": ["true", ":"], "max_steps": 3}
    config = ppo(TASK_SET, options | {"wrapper": HashedText}, rollout_fragment_length=2)
    config.env_runners(env_to_module_connector=connectors)
    config.training(train_batch_size_per_learner=12, minibatch_size=12, num_epochs=1)
    config.callbacks(on_episode_end=lambda episode, **_: ended.append(episode))
    algorithm, ended, learnt = config.build_algo(), [], []
    update = algorithm.learner_group.update

    def spy(*, episodes, **others):
        learnt.extend((task_ids([e])[0], list(e.get_rewards()), e.is_terminated) for e in episodes)
        return update(episodes=episodes, **others)

    algorithm.learner_group.update = spy
    try:
        result, weights = algorithm.train()["env_runners"], algorithm.get_module().get_state()
    finally:
        algorithm.stop()
    paid = task_ids(ended).count("pays")
    assert task_ids(e for e in ended if np.isnan(e.get_return())) == ["broken"] and paid >= 3
    assert learnt == [("pays", [0, 0, 1], True)] * paid
    assert all(np.isfinite(each).all() for each in weights.values())
    assert (result["episode_return_mean"], result["episode_len_mean"]) == (1, 3)
    ours, lost = result["tmax_gym"], 1 / (paid + 1)
    assert ours["no_reward_share"] == pytest.approx(lost)
    assert ours["outcome_share"]["step_limit"] == pytest.approx(1 - lost)
    assert ours["outcome_share"]["submitted"] == 0
    assert ours["peak_ram_mb_max"] >= ours["peak_ram_mb_mean"] > 0 <= ours["peak_disk_mb_max"]


def test_an_episode_under_way_stays_in_the_runner_until_it_ends(runner_for, write_task):
    (env_id,) = tmax_gym.register_tasks(write_task(test=PAYS))
    lengths = iter([1, 5])

    def wrapper(env):
        env.unwrapped.options = env.unwrapped.options.model_copy(
            update={"max_steps": next(lengths)}
        )
        return env

    config = ppo(env_id, {"menu": ["true"], "wrapper": wrapper}, num_envs_per_env_runner=2)
    runner = runner_for(config)
    samples = [runner.sample(num_timesteps=1) for _ in range(3)]
    assert [list(map(len, sample)) for sample in samples] == [[1], [1], [1, 5]]
    assert runner.get_metrics()["episode_len_mean"].peek() == 2


def test_a_runner_that_gets_no_reward_at_all_gives_up(runner_for, write_task, monkeypatch):
    monkeypatch.setattr("tmax_gym.integrations.rllib.runner._MOST_LOST_IN_A_ROW", 1)
    (env_id,) = tmax_gym.register_tasks(write_task("mute", test="true"))
    with pytest.raises(TmaxGymError, match=r"3 episodes in a row .* mute: TaskError"):
        runner_for(ppo(env_id, {"menu": [SUBMIT]})).sample(num_timesteps=1)


def test_a_module_that_reads_and_writes_text(runner_for, write_task):
    from ray.rllib.core.rl_module import RLModuleSpec
    from rllib_modules import Obedient

    from tmax_gym.integrations.rllib.connectors import TRANSCRIPT, AddTranscripts

    command = "touch /done; echo é"
    (env_id,) = tmax_gym.register_tasks(write_task(files={"instruction.md": command}))
    config = ppo(env_id, {}, num_envs_per_env_runner=2)
    config.env_runners(env_to_module_connector=lambda *_: AddTranscripts())
    config.learners(learner_connector=lambda *_: AddTranscripts(as_learner_connector=True))
    runner = runner_for(config.rl_module(rl_module_spec=RLModuleSpec(Obedient)))
    episodes = runner.sample(num_timesteps=4)
    assert [episode.get_return() for episode in episodes] == [1, 1]
    spaces = runner.env.single_observation_space, runner.env.single_action_space
    pipeline = config.build_learner_connector(*spaces)
    modules = runner.module.as_multi_rl_module()
    batch = pipeline(rl_module=modules, batch={}, episodes=episodes)["default_policy"]
    assert list(batch["actions"]) == [command, SUBMIT] * 2
    assert list(batch[TRANSCRIPT]) == [f"{command}\n", f"{command}\n$ {command}\né\n"] * 2


def test_the_example_trains_on_a_remote_runner(monkeypatch, capsys):
    example = Path(__file__).parents[1] / "examples/rllib_ppo.py"
    monkeypatch.setattr(sys, "argv", [str(example), "--iterations=1", "--steps=8"])
    assert runpy.run_path(str(example))["result"]["num_episodes"] > 0
    assert "mean reward" in capsys.readouterr().out
