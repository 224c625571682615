"""Fuzzes our parsers, guided by coverage. It needs `pip install atheris`.

python benchmarks/fuzz.py TARGET [SECONDS]   # Prints each kind of failure, with its input.
python benchmarks/fuzz.py TARGET slow        # Repeats each word, to find time that is not linear.

A target asserts what must hold for any input, and lets only our own errors pass.
"""

import copy
import functools
import itertools
import json
import math
import os
import sys
import tempfile
import time
import traceback
from contextlib import nullcontext, suppress
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace

import atheris

PARSERS = ["tmax_gym", "dotenv", "pyte"]
with nullcontext() if "slow" in sys.argv else atheris.instrument_imports(include=PARSERS):
    from tmax_gym.chat.conversation import Conversation, for_templates
    from tmax_gym.chat.styles import STYLES, make_style
    from tmax_gym.envs.episode import Step
    from tmax_gym.errors import ModelError, RunError, TaskError
    from tmax_gym.grading import attempt, reward
    from tmax_gym.grading.script import Script
    from tmax_gym.results.exporting import export
    from tmax_gym.results.rates import pass_rates
    from tmax_gym.results.report import report
    from tmax_gym.rollout.collecting import Summary
    from tmax_gym.rollout.endpoint import Endpoint
    from tmax_gym.rollout.model_agent import ModelAgent
    from tmax_gym.runs import folder, index, records
    from tmax_gym.sandbox.protocol import Result
    from tmax_gym.tasks.compose import services  # noqa: F401 (It would load later, unseen.)
    from tmax_gym.tasks.entries import Entry
    from tmax_gym.tasks.files import File
    from tmax_gym.tasks.harbor import load_task
    from tmax_gym.tasks.solutions import as_commands
    from tmax_gym.terminal import framing, keys, terminus
    from tmax_gym.terminal.output import Output
    from tmax_gym.terminal.screen import Screen

TARGETS = {}
ODD = [None, True, -1, 0.5, 10**30, 1e308, math.nan, math.inf, "", "1", "\ud800", [], [[]], {}]
ODD += [[None], {"role": 1}, functools.reduce(lambda inner, _: [inner], range(300), [])]
CALL = {"id": "a", "function": {"name": "bash", "arguments": '{"command": "ls"}'}}


def target(seed, words):
    """`words` are what the format is made of, with | between them."""

    def add(check):
        TARGETS[check.__name__] = check, seed.encode(), words.encode().split(b"|")
        return check

    return add


def in_pieces(data):
    size = 1 + sum(data[:4]) % 7 + len(data) // 50
    return [data[start : start + size] for start in range(0, len(data), size)]


def spoilt(value, data):
    """A copy in which the bytes have chosen up to three parts, and removed or replaced them."""
    value, choices = copy.deepcopy(value), atheris.FuzzedDataProvider(data)

    def places(parent):
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            yield parent, key
            if isinstance(parent[key], dict | list) and parent[key] not in ODD:
                yield from places(parent[key])

    for _ in range(choices.ConsumeIntInRange(1, 3)):
        parent, key = choices.PickValueInList(list(places(value)) or [([0], 0)])
        parent[key] = choices.PickValueInList([*ODD, ...])
        if parent[key] is ...:
            del parent[key]
    return value


@target('{"reward": 1.0, "a": 2}', 'nan|inf|1e999|-|9|_|true|"reward"|{|[|:|,|\\ud800|\ufeff| ')
def rewards(data):
    for name in reward.REWARD_JSON, reward.REWARD_TEXT:
        with suppress(reward.NoRewardError):
            found = reward.read_rewards({name: data})
            json.dumps(found, allow_nan=False)
            assert math.isfinite(reward.choose_reward(found, None))


@target(
    "reward.txt 1\n1",
    "session|finished|forged|withheld|broken|passed|error| |\n|a|1|#|pytest|install|PATH=|exec"
    "|No module named |: not found|1 passed|Failed to fetch|\r|\x1b[",
)
def witness(data):
    script = Script.read([File("test.sh", data)])
    seen = attempt.Attempt(
        Result(0, data, collected=dict.fromkeys(attempt.COLLECTED, data)), script
    )
    for name in dir(seen):
        getattr(seen, name)
    json.dumps([seen.tests, seen.interference, seen.obstacle], ensure_ascii=False).encode()


def played(style, reply):
    conversation, actions = Conversation(make_style(style), "task"), []
    error = conversation.play(reply, lambda action: actions.append(action) or Step("", {}))
    assert bool(error) != bool(actions)
    json.dumps(conversation.messages, ensure_ascii=False).encode()
    for message in map(for_templates, conversation.messages):
        assert message["content"].strip() or message["tool_calls"]
    return actions


@target(
    '```bash\nls\n```<tool_call>{"name":"bash","arguments":{"command":"ls"}}{"commands":[]}',
    "```|```bash\n|\n| |<<|EOF|<think>|</think>|<tool_call>|</tool_call>|<function=bash>"
    '|</function>|<parameter=command>|</parameter>|{|[|"|\\ud800|"keystrokes":|"duration":|NaN',
)
def replies(data):
    text = data.decode(errors="surrogateescape")
    for style in STYLES:
        for action in played(style, text):
            again = played(style, make_style(style).write(action, 2))
            assert again == [action] or "\r" in action or style == "terminus", again


@target("", "")
def answers(data):
    choice = {"message": {"content": "a", "tool_calls": [CALL]}, "finish_reason": "stop"}
    choice |= {"token_ids": [1], "logprobs": {"content": [{"logprob": -1.0}]}}
    usage = {"prompt_tokens": 1, "completion_tokens": 1}
    answer = spoilt({"choices": [choice], "usage": usage, "prompt_token_ids": [1]}, data)
    Endpoint._ask = lambda *_: answer  # Nothing is sent.
    session = SimpleNamespace(instruction="a", sample=0, notes={}, done=False, steps=0)

    def step(_):
        session.steps += 1
        session.done = session.steps > 1
        return Step("", {})

    session.step = step
    with suppress(ModelError):
        ModelAgent("m", "http://unused.invalid", retries=0)(session)


def a_record(sample):
    talk = Conversation(make_style("tool"), "task")
    talk.play({"tool_calls": [CALL]}, lambda _: Step("a", {}))
    turn = {"kept": 0, "prompt_ids": [1], "sampled_ids": [2], "logprobs": [-1.0]}
    notes = talk.notes | {"tools": [], "tokens": [turn], "calls": [{"prompt_tokens": 1}]}
    step = records.step_entry("ls", Step("a", {"exit_code": 1}), 1.0)
    given = {"reward": 1.0, "outcome": "submitted", "steps": [step], "seconds": {"total": 1}}
    record = records.new_record(Entry("a", ""), sample) | given
    return record | {"agent_info": notes if sample else {}}


def use_run(lines):
    """Each reader gives finite figures or refuses it, and resuming loses no record."""
    run, settings = Path("run"), {"samples": 2, "options": {}}
    with folder.Run.open(run, settings, [Entry("a", "")]):
        (run / folder.EPISODES).write_bytes(lines)

    def rate():
        assert all(math.isfinite(each.mean_reward) for each in pass_rates(run).values())

    for use in (
        lambda: export(run, "sft", "sft.jsonl"),
        lambda: export(run, "rl", "rl.parquet"),
        lambda: json.dumps(report(run, html="a.html", csv="a.csv"), allow_nan=False),
        rate,
    ):
        with suppress(RunError):
            use()
    with suppress(RunError), folder.Run.open(run, settings, [Entry("a", "")]) as opened:
        found, summary = list(opened.records()), Summary(2)
        for record in found:
            summary.add(record)
        assert math.isfinite(summary.mean_reward or 0)
        opened.resume(drop_failed=False)
        opened.add(a_record(9))
        assert len(list(folder.read_run(run))) == len(found) + 1
        assert sum(len(list(each)) for each in index.by_task(run)) == len(found) + 1


@target("", "")
def run_values(data):
    given = spoilt([a_record(0), a_record(1)], data)
    use_run("".join(json.dumps(record) + "\n" for record in given).encode())


@target('{"task_id": "a", "sample": 0, "reward": 1}\n' * 2, '\n|\r\n|\0|\ufeff|{|[|"|9|NaN| ')
def run_bytes(data):
    use_run(data)


@functools.cache
def write_task(with_compose):
    files = {"task.toml": "", "instruction.md": "a", "tests/test.sh": ""}
    files |= {"environment/Dockerfile": "", "environment/a": ""}
    if with_compose:
        files["environment/docker-compose.yaml"] = "services: {main: {env_file: a}}"
    for path, text in files.items():
        Path("task", path).parent.mkdir(parents=True, exist_ok=True)
        Path("task", path).write_text(text)


def load(name, data):
    write_task(with_compose="/" in name)
    Path("task", name).write_bytes(data)
    try:
        task = load_task(Path("task").absolute())
    except TaskError as error:
        assert len(str(error)) < 10_000, "the message is too long to read"
        return
    Entry(task.id, "", metadata=task.metadata).to_json()
    for service in task.services:  # These go to execve.
        for name, value in service.env.items():
            assert name and "=" not in name and b"\0" not in os.fsencode(name + value)


@target(
    'artifacts = ["/a"]\n[metadata]\na = 1\n[environment]\nmemory = "2G"\nenv = {A = "${B:-c}"}',
    'memory = "|G"|9|0xf|a.|a|=|[|{|"|,|1,|\n|inf|[verifier.environment]\n|cpus|2020-01-01|\\u0000',
)
def config(data):
    load("task.toml", data)


@target("<!-- canary -->\n# canary\n\nDo.", "<!--|canary|-->|#| |\n")
def instruction(data):
    load("instruction.md", data)


@target(
    """services:
  db: &a
    image: a
    command: a "b" ${C:-d}
    environment: [A=b]
    mem_limit: 1g
    volumes: [./a:/a:ro]
    healthcheck: {test: a, interval: 1s}
  main: {<<: *a, depends_on: [db], build: ., env_file: a}
""",
    '!!bool |!!int |!!float |!!timestamp |!!set |!!binary |*a|<<: |${A:-|}|$|"\\0"|"\\ud800"|[|{|9'
    "|a|a,| |\n|- |? |'|/|~|networks: |extra_hosts: |tmpfs: ",
)
def compose(data):
    load("environment/docker-compose.yaml", data)


@target("A=b\nexport C='d' # e\nF=\"${A:-g}\"", "A|=|'|\"|\\|\n| |#|$A|${A:-|}|\0|export ")
def env_file(data):
    load("environment/a", data)


@target(
    "#!/bin/bash\nset -e\ncat <<'A'\n$0\nA\n",
    "#!|/|<<A|A|\n| |'|\"|\\|#|;|. |source|kill|$|set -e|(|then|\t",
)
def solutions(data):
    sent = as_commands([File("solve.sh", data)], 10**9)
    assert sent is None or data.partition(b"\n")[2].strip(b"\n") in sent.encode()


ESCAPES = "\x1b|\x1b[|\x1b]|\x07|\x1b\\|m|;|9|\r|\n|\r\n|\b|\t|a|∀|語|\u0301|END|\x1e|\x1f"


@target("a\x1etmax;A1;0;7;/\x1fb", "\x1etmax;|A1;|0;|\x1e|\x1f|a")
def frames(data):
    def split(pieces):
        splitter = framing.Splitter()
        parts = [part for piece in (*pieces, b"\x1e") for part in splitter.feed(piece)]
        runs = itertools.groupby(parts, type)
        return [b"".join(run) if kind is bytes else list(run) for kind, run in runs]

    assert list(filter(None, split(in_pieces(data)))) == list(filter(None, split([data])))


@target("\x1b[1ma\rb\r\nEND\n", ESCAPES)
def output(data):
    def shown(pieces):
        sink = Output(40, "END")
        for piece in pieces:
            sink.feed(piece)
        return sink.text(), sink.saw_marker

    text, _ = whole = shown([data])
    assert all(char >= " " or char in "\t\n" for char in text)
    assert shown(in_pieces(data)) == whole or len(data) > 2**16


@target("\x1b[?1049h\x1b[2;5ra\x1b[3b\x1b[6n", ESCAPES + "|?|H|r|@|L|M|P|X|J|K|h|l|b|S|T|7|8|c")
def screen(data):
    def shown(pieces):
        answers, primary = [], []
        terminal = Screen(answers.append, primary.append)
        for piece in pieces:
            terminal.feed(piece)
        return terminal.text(), b"".join(answers), b"".join(primary)

    whole = shown([data])
    assert whole[0].count("\n") <= 40 and whole[0].encode() is not None
    assert len(data) > 4000 or shown(in_pieces(data)) == whole


@target('[{"keystrokes": "C-Up", "duration": 1}]', 'C-|M-|^|0x|d800|F1|{|[|"commands":|NaN|9|\\u')
def keystrokes(data):
    text = data.decode(errors="replace")
    for command in [terminus.Command(text), *terminus.parse_action(text).commands]:
        assert 0 <= command.duration <= 60
        assert bool(keys.encode_key(command.keystrokes)) == bool(command.keystrokes)


def reporting(check):
    """Goes on after a failure, and prints only the first of each kind."""
    kinds = set()

    def run(data):
        try:
            check(data)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            place = [f for f in frames if "tmax_gym" in f.filename or f.filename == __file__][-1]
            if (kind := (type(error), place.filename, place.lineno)) not in kinds:
                kinds.add(kind)
                where = f"{Path(place.filename).name}:{place.lineno}"
                print(f"FAILED at {where}: {error!r:.150}\n  on {data!r:.500}", flush=True)

    return run


def find_slow(run, seed, words):
    """Each word is repeated behind each word, and in the middle of each line of the seed."""
    ends = [place for place, byte in enumerate(seed + b"\n") if byte == 10]
    around = [(word, b"!") for word in words]
    around += [(seed[: end - back], seed[end - back :]) for end in ends for back in (0, 2)]

    def seconds(size):
        started = time.process_time()
        run(before + word * (size // len(word)) + after)
        return time.process_time() - started

    for word in words:
        for before, after in around:  # noqa: B007
            if (short := seconds(6_000)) > 0.002 and (long := seconds(24_000)) > 9 * short:
                print(f"SLOW, {short:.2f} s and then {long:.2f} s: {before[-40:]} + {word} * n")
                break


def main(name, seconds="60"):
    check, seed, words = TARGETS[name]
    if seconds == "slow":
        return find_slow(reporting(check), seed, list(filter(None, words)))
    Path("corpus").mkdir()
    Path("corpus/seed").write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in words if word)
    Path("words").write_text("".join(f'"{word}"\n' for word in escaped) or '"a"\n')
    options = [f"-max_total_time={seconds}", "-max_len=1000", "-len_control=0", "-dict=words"]
    options += ["-verbosity=0", "-print_funcs=0", "-print_final_stats=1", "-timeout=60"]
    atheris.Setup([sys.argv[0], "corpus", *options], reporting(check))
    atheris.Fuzz()


if __name__ == "__main__":
    if not (sys.argv[1:] and sys.argv[1] in TARGETS):
        sys.exit(f"{__doc__}\nThe targets: {', '.join(TARGETS)}")
    with tempfile.TemporaryDirectory(prefix="tmax-gym-fuzz-") as scratch:
        os.chdir(scratch)
        # In a child, since libFuzzer ends its process without cleaning up.
        (child := get_context("fork").Process(target=main, args=sys.argv[1:])).start()
        child.join()
    sys.exit(child.exitcode)
