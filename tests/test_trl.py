"""The real TRL, with a tiny random model, on real sandboxes."""

import json
import runpy
import sys
import threading
from collections import deque
from pathlib import Path

import datasets
import gymnasium as gym
import pytest
import torch
import transformers
import trl
from support import descendants_named, sandbox_init, wait_until
from task_sets import task, write
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import tmax_gym
from tmax_gym import SUBMIT
from tmax_gym.chat.replies import fenced
from tmax_gym.envs.env import TerminalEnv
from tmax_gym.integrations.trl import TerminalGRPOTrainer, playing, task_dataset
from tmax_gym.wrappers import RecordEpisodes, ShapeReward

pytestmark = [pytest.mark.only_on("native"), pytest.mark.filterwarnings("ignore:.*rollout_func")]
EXAMPLES = Path(__file__).parents[1] / "examples"
END, PASS, FAIL, FAIL_TOO, DOOMED = "<|im_end|>", "touch /done", "echo no", "ls /", "sleep 7717 &"
torch.set_num_threads(1)


@pytest.fixture(scope="module")
def model_with(tmp_path_factory):
    """A folder with a model whose tokens are bytes, and with one of TRL's chat templates."""

    def save(template):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        core = Tokenizer(models.BPE({char: n for n, char in enumerate(alphabet)}, []))
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
        core.add_special_tokens(["<|im_start|>", "<|observation|>"])
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=core, eos_token=END, pad_token="<pad>", padding_side="left"
        )
        templates = Path(trl.__file__).with_name("chat_templates")
        tokenizer.chat_template = (templates / f"{template}.jinja").read_text()
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
        config = transformers.LlamaConfig(
            vocab_size=len(tokenizer),
            num_hidden_layers=1,
            max_position_embeddings=4096,
            eos_token_id=tokenizer.eos_token_id,
            **sizes,
        )
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp(template)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return str(folder)

    return save


@pytest.fixture(scope="module")
def model(model_with):
    return model_with("smollm2")


@pytest.fixture
def tasks(tmp_path):
    files = task("sound") | task(
        "bad-verifier", tests__test_sh="echo abc >/logs/verifier/reward.txt"
    )
    files |= task("no-start", "[agent]\nuser = 'nobody-at-all'")
    files |= task("too-long", instruction_md="word " * 1000)
    return write(tmp_path / "tasks", files)


class Scripted(TerminalGRPOTrainer):
    """Each episode of the sound task sends the next command, and then submits."""

    written = staticmethod(lambda command: fenced(command) + END)

    def reply(self, prompt):
        text = self.processing_class.decode(prompt)
        if DOOMED in text:
            sandbox_init(wait_until(lambda: descendants_named(DOOMED[:-2]))[0]).kill()
        is_first = "for sound" in text and "exit_code" not in text
        command = self.commands.popleft() if is_first else SUBMIT
        return self.processing_class.encode(self.written(command))

    def _generate_single_turn(self, prompts, images, count):
        if self.use_vllm:
            return super()._generate_single_turn(prompts, images, count)
        return list(map(self.reply, prompts)), None, None

    def compute_loss(self, model, inputs, **more):
        self.batch = inputs
        return super().compute_loss(model, inputs, **more)


class KeepGradient(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *_, model, **__):
        model.gradient = torch.cat([each.grad.flatten() for each in model.parameters()])


@pytest.fixture
def make(model, tasks, tmp_path):
    def make(commands, names=("sound",), config={}, model=model, **arguments):  # noqa: B006
        settings = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
        settings |= {"max_steps": 1, "max_grad_norm": 0, "save_strategy": "no", "logging_steps": 1}
        settings |= {"num_generations": len(commands), "disable_tqdm": True}
        settings |= {"per_device_train_batch_size": len(commands) * len(names)}
        trainer = Scripted(
            model,
            args=trl.GRPOConfig(tmp_path / "out", **settings | config),
            train_dataset=task_dataset([tasks / name for name in names]),
            callbacks=[KeepGradient()],
            **{"style": "fenced", "prompts": {"system_template": "Work."}} | arguments,
        )
        trainer.commands = deque(commands)
        return trainer

    return make


def gradient(trainer):
    torch.manual_seed(1)
    with torch.no_grad():  # Away from the reference model, so that a KL term pulls.
        for weights in trainer.model.parameters():
            weights += 0.05 * torch.randn_like(weights)
    trainer.train()
    return trainer.model.gradient


def trained_texts(trainer):
    batch = trainer.batch
    masks = (batch["completion_mask"] * batch["tool_mask"]).bool()
    kept = (ids[mask] for ids, mask in zip(batch["completion_ids"], masks, strict=True))
    return sorted(map(trainer.processing_class.decode, kept))


def brevity(completions, **_):
    return [-len(messages[0]["content"]) / 10 for messages in completions]


@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
def test_an_episode_without_a_reward_changes_no_gradient(make, aggregation):
    config = {"beta": 0.5, "entropy_coef": 0.1, "multi_objective_aggregation": aggregation}

    def gradient_of(*given):
        return gradient(make(*given, config=config, reward_funcs=brevity))

    scored = [PASS, FAIL, FAIL_TOO]
    expected = gradient_of(scored)
    with_a_lost_group = gradient_of([*scored, DOOMED], ("sound", "bad-verifier"))
    with_a_zero = gradient_of([*scored, "true"])
    assert (with_a_lost_group - expected).norm() < 1e-4 * expected.norm()
    assert (with_a_zero - expected).norm() > 1e-2 * expected.norm()


def test_batches_without_any_reward_give_no_gradient_and_end_the_training(make, capsys):
    config = {"beta": 0.5, "max_steps": 20}
    trainer = make([PASS] * 2, ("no-start", "too-long"), config, reward_funcs=[brevity])
    with pytest.raises(tmax_gym.TmaxGymError, match="10 batches in a row had no reward"):
        gradient(trainer)
    assert trainer.state.global_step == 9 and not trainer.model.gradient.any()
    assert trainer.state.log_history[0]["sandbox/no_reward_share"] == 1
    assert "nobody-at-all" in (log := capsys.readouterr().err) and "first prompt of too-long" in log


def hermes(command):
    call = json.dumps({"name": "bash", "arguments": {"command": command}})
    return f"<tool_call>\n{call}\n</tool_call>{END}"


def glm(command):
    call = f"bash\n<arg_key>command</arg_key>\n<arg_value>{command}</arg_value>"
    return f"\n<think></think>\n<tool_call>{call}\n</tool_call><|observation|>"


@pytest.mark.parametrize(
    ("template", "style", "written"),
    [("smollm2", "fenced", Scripted.written), ("qwen3", "tool", hermes), ("glm4moe", "tool", glm)],
)
def test_only_sampled_tokens_are_trained(make, model_with, template, style, written, tmp_path):
    def wrapper(env):
        return RecordEpisodes(ShapeReward(env, step_penalty=0.125), tmp_path / "run")

    trainer = make([PASS, FAIL], model=model_with(template), style=style, wrapper=wrapper)
    trainer.written = written
    trainer.train()
    assert trained_texts(trainer) == [written(each) + written(SUBMIT) for each in (FAIL, PASS)]
    rows = map(trainer.processing_class.decode, trainer.batch["completion_ids"])
    advantages = dict(zip(rows, trainer.batch["advantages"].sign().tolist(), strict=True))
    assert {"no\n\n\n(exit_code=0)" in text: a for text, a in advantages.items()} == {
        True: -1,
        False: 1,
    }
    assert trainer.state.log_history[0]["rewards/sandbox/mean"] == 0.25
    assert sorted(each["reward"] for each in tmax_gym.read_run(tmp_path / "run")) == [0, 1]


def test_brackets_without_end_are_only_a_malformed_reply(make, model_with):
    trainer = make([PASS, FAIL], model=model_with("qwen3"), style="tool", max_format_errors=0)
    trl.chat_template_utils.add_response_schema(trainer.processing_class)  # Some come with one.
    endless = f"<tool_call>\n{'[' * 1100}\n</tool_call>{END}"
    trainer.written = lambda command: endless if command == FAIL else hermes(command)
    batch = trainer._generate_and_score_completions(list(trainer.train_dataset) * 2)
    assert sorted(batch["advantages"].sign().tolist()) == [-1, 1]


def test_a_full_context_is_graded(make):
    config = {"max_completion_length": 100}
    trainer = make([f"{PASS}; seq 200", "seq 200"], config=config, max_context_tokens=500)
    trainer.train()
    assert trained_texts(trainer) == [fenced(c) + END for c in ("seq 200", f"{PASS}; seq 200")]
    assert trainer.state.log_history[0]["reward"] == 0.5


class Engine:
    """With the interface of TRL's VLLMGeneration."""

    def __init__(self, reply):
        self._reply = reply

    def generate(self, prompts, images, num_generations, profiler):
        assert num_generations == 1  # Or a server would be asked only for every nth prompt.
        replies = list(map(self._reply, prompts))
        logprobs = [[[None], *([-n / 1024] for n in ids[1:])] for ids in replies]
        return prompts, replies, logprobs, None, None

    def sleep(self):
        pass


def test_log_probs_from_vllm_stay_with_their_tokens(make):
    trainer = make([PASS, FAIL, DOOMED])
    trainer.use_vllm, trainer.vllm_generation = True, Engine(trainer.reply)
    trainer._last_loaded_step = 0
    assert gradient(trainer).isfinite().all()
    batch = trainer.batch
    logprobs = batch["sampling_per_token_logps"]
    expected = -batch["completion_ids"] / 1024 * batch["tool_mask"] * batch["completion_mask"]
    assert logprobs.isnan().sum() == 4 and (logprobs == expected)[~logprobs.isnan()].all()


def test_episodes_on_a_pool(make, offline):
    with tmax_gym.Pool() as pool:
        trainer = make([PASS, FAIL, FAIL, PASS], pool=pool)
        running = []
        trainer.written = lambda c: running.append(pool.status()["running"]) or fenced(c) + END
        trainer.train()
    assert trainer.state.log_history[0]["reward"] == 0.5 and running[0] > 0


def test_an_episode_may_wait_for_the_seat_of_another(make, monkeypatch):
    monkeypatch.setattr(playing, "_PATIENCE_SECONDS", 0.1)
    seat = threading.Semaphore()

    class Seated(gym.Wrapper):
        def reset(self, **given):
            seat.acquire()
            return self.env.reset(**given)

        def step(self, action):
            if (result := self.env.step(action))[2]:
                seat.release()
            return result

    trainer = make([PASS, FAIL], wrapper=Seated)
    trainer.train()
    assert trainer.state.log_history[0]["reward"] == 0.5


def test_benchmark_tasks_stay_out_unless_asked_for(tasks, forget_registrations):
    tmax_gym.add_tasks(tasks / "too-long", benchmark=True)
    both = ["too-long", tasks / "sound"]
    assert task_dataset(both)["task_id"] == ["sound"]
    assert task_dataset(both, benchmarks=True)["benchmark"] == [False, True]
    with pytest.raises(tmax_gym.TaskError, match="benchmarks=True"):
        task_dataset("too-long")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"style": "tool"}, 'use style="fenced"'),
        ({"env_options": {"max_step": 1}}, "bad option"),
        ({"max_context_tokens": 512}, "limit of one reply"),
        ({"config": {"remove_unused_columns": True}}, "keep its columns"),
    ],
)
def test_mistakes_are_refused_before_training(make, arguments, message):
    with pytest.raises(ValueError, match=message):
        make([PASS, FAIL], **arguments)


def run_example(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    return runpy.run_path(str(EXAMPLES / name))


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_the_sft_example_reads_an_export(model_with, tasks, tmp_path, monkeypatch, ending):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    command = f"{PASS}; echo \"é\" 'printed'"
    with RecordEpisodes(TerminalEnv(tasks / "sound"), tmp_path / "run") as env:
        env.reset()
        env.step(command)
        env.step(SUBMIT)
    tmax_gym.export(tmp_path / "run", "sft", file := tmp_path / f"sft.{ending}")
    arguments = file, "--model", model_with("qwen2_5"), "--out", tmp_path / "out"
    trainer = run_example(monkeypatch, "sft.py", *arguments)["trainer"]
    [row], decode = trainer.train_dataset, trainer.processing_class.decode
    seen, learnt = decode(row["input_ids"]), decode([n for n in row["labels"] if n != -100])
    assert '"required": ["command"]' in seen and "<tool_response>\né printed\n" in seen
    assert (
        learnt.split() == (hermes(command) + "\n" + hermes(SUBMIT)).replace("\\u00e9", "é").split()
    )
    assert trainer.state.global_step == 1 and (tmp_path / "out/model.safetensors").exists()


def test_the_grpo_example_samples_and_steps(model, tmp_path, monkeypatch):
    run_example(monkeypatch, "easy_tasks.py", tmp_path)
    arguments = tmp_path / "new-kinds", "--model", model, "--out", tmp_path / "out", "--steps", 1
    log = run_example(monkeypatch, "grpo.py", *arguments)["trainer"].state.log_history[0]
    assert log["reward"] == log["sandbox/no_reward_share"] == 0
    assert 1 < log["completions/mean_length"] <= 40
