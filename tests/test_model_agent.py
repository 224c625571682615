"""The model agent on a real pool, against a scripted server."""

import json
import pickle

import pytest
from model_server import Raw, calling, completion, in_turns, model_server, turn_of
from task_sets import task, write
from typer.testing import CliRunner

from tmax_gym import SUBMIT, ModelAgent, RunError, Stop, collect, export, read_run
from tmax_gym.cli.app import app
from tmax_gym.errors import ModelError
from tmax_gym.rollout.endpoint import ContextFullError, Endpoint
from tmax_gym.wrappers import ChatMessages

pytestmark = pytest.mark.only_on("native")
SOLVE = calling("touch /done")
FULL = Raw({"error": {"message": "This model's maximum context length is 4096 tokens."}}, 400)


@pytest.fixture
def server(pool):
    with model_server() as server:
        yield server


@pytest.fixture
def tasks(tmp_path):
    return write(tmp_path / "set", task("a"))


@pytest.fixture
def play(pool, server, tasks):
    def play(*replies, options=None, **arguments):
        server.reply = replies[0] if callable(replies[0]) else in_turns(*replies)
        agent = ModelAgent("m", server.url, **{"retries": 2} | arguments)
        [record] = pool.run(tasks, agent, **options or {})
        return record

    return play


def ending(record):
    return record["reward"], record["outcome"]


def test_tool_calls_with_reasoning(play, server):
    first = calling("echo hi; false", "touch /done", reasoning="Hm.", refusal=None)
    record = play(first, calling(SUBMIT, "never"), sampling={"temperature": 0.5})
    assert ending(record) == (1, "submitted")
    assert [step["action"] for step in record["steps"]] == ["echo hi; false", "touch /done", SUBMIT]
    request = server.requests[1]
    assert (request["temperature"], request["tools"][0]["function"]["name"]) == (0.5, "bash")
    assert request["messages"][1] == {"role": "user", "content": "Create /done for a."}
    assert request["messages"][2]["reasoning"] == "Hm." and "refusal" not in request["messages"][2]
    assert request["messages"][3:] == [
        {"role": "tool", "tool_call_id": "id0", "content": "hi\n\n\n(exit_code=1)"},
        {"role": "tool", "tool_call_id": "id1", "content": "(no output)\n\n(exit_code=0)"},
    ]
    notes = record["agent_info"]
    assert notes["messages"][:5] == request["messages"] and notes["tokens"] is None
    assert [(call["prompt_tokens"], call["seconds"] > 0) for call in notes["calls"]] == [(9, 1)] * 2
    assert notes["sampling"] == {"temperature": 0.5}


def test_the_other_styles(play, server):
    record = play("```bash\ntouch /done\n```", f"```bash\n{SUBMIT}\n```", style="fenced")
    assert ending(record) == (1, "submitted") and "tools" not in server.requests[0]
    keys = json.dumps(
        {"commands": [{"keystrokes": "touch /done; echo $((6*7))\n", "duration": 60}]}
    )
    record = play(keys, '{"task_complete": true}', style="terminus")
    assert ending(record) == (1, "submitted")
    assert "\n42\n" in server.requests[-1]["messages"][-1]["content"]
    with pytest.raises(ValueError, match="needs keystrokes=False"):
        play("", options={"keystrokes": True})


def test_malformed_replies_are_bounded_and_cannot_dodge_a_zero(play, server):
    broken = {"tool_calls": [{"id": "x", "function": {"name": "bash", "arguments": "{"}}]}
    cut = Raw(completion(calling("touch /done"), "length"))
    record = play(broken, "", calling("true"), "\ud800", cut, "words", max_format_errors=2)
    assert ending(record) == (0, "format_limit") and record["final_info"]["truncated"]
    assert len(server.requests) == 6 and len(record["steps"]) == 1
    assert "JSON is not valid" in server.requests[1]["messages"][-1]["content"]
    assert ending(play(SOLVE, "words")) == (1, "format_limit")


def test_a_full_context_is_graded_unless_the_model_has_had_no_turn(play):
    assert ending(play(SOLVE, FULL)) == (1, "context_limit")
    assert ending(play(SOLVE, FULL, options={"grade_unsubmitted": False})) == (0, "context_limit")
    assert ending(play(calling("true"), max_context_tokens=11)) == (0, "context_limit")
    assert ending(record := play(FULL)) == (None, "model_error")
    assert "first prompt does not fit" in record["error"]


@pytest.mark.parametrize(
    "fault",
    [
        Raw({"error": "slow down, your context window of a minute is used up"}, 429),
        Raw({"error": {"message": "Context size has been exceeded."}}, 500),
        Raw({"error": {"message": "upstream"}}),
        Raw(completion("", "abort")),
    ],
)
def test_a_failing_server_is_waited_for_and_never_gives_a_zero(play, server, fault):
    faults = [fault]
    record = play(lambda _: faults.pop() if faults else calling(f"touch /done; {SUBMIT}"))
    assert ending(record) == (1, "submitted") and len(record["agent_info"]["calls"]) == 1
    record = play(SOLVE, fault, retries=1)
    assert ending(record) == (None, "model_error") and len(server.requests) == 2 + 3
    assert len(record["agent_info"]["messages"]) == 4  # What was played is kept.


def refusal(text):
    return Raw({"error": {"message": text}}, 400)


@pytest.mark.parametrize(
    ("answer", "kind", "words"),
    [
        (Raw(b"[" * 100_000), ModelError, "recursion"),
        (Raw(completion("", None)), ModelError, "no reply"),
        (Raw(completion("Let m", "insufficient_system_resource")), ModelError, "no reply"),
        (refusal(f"Extra inputs. Given: {'text ' * 99} a context window"), ModelError, "400"),
        (refusal('"auto" tool choice requires --enable-auto-tool-choice'), ModelError, "=none"),
        (refusal("max_tokens must be at least 1, got 0."), ContextFullError, "no room"),
        (refusal("input length and `max_tokens` exceed context limit"), ContextFullError, "room"),
    ],
)
def test_a_fault_is_told_from_a_reply_and_from_a_full_context(answer, kind, words):
    with model_server(lambda _: answer) as server, pytest.raises(ModelError, match=words) as raised:
        Endpoint("m", server.url, retries=0).complete([{"role": "user", "content": "Do."}])
    assert raised.type is kind


def test_two_calls_cannot_dodge_a_zero_where_a_template_takes_one(play, server):
    def llama(request):
        if any(len(message.get("tool_calls", ())) > 1 for message in request["messages"]):
            return refusal("This model only supports single tool-calls at once!")
        return calling(SUBMIT) if turn_of(request) else calling("echo a", "echo b", content="So.")

    assert ending(play(llama)) == (0, "submitted")
    shown = [message["content"][:1] for message in server.requests[-1]["messages"][2:]]
    assert shown == ["S", "a", "", "b"]


def test_a_reply_that_the_server_cannot_parse_is_scored_if_the_server_still_works(play):
    unparsed = Raw({"error": {"message": "error parsing tool call: raw='{]', err=EOF"}}, 500)
    assert ending(play(calling("true"), unparsed)) == (0, "format_limit")
    assert ending(play(unparsed)) == (None, "model_error")
    sound = [calling("true")]
    assert ending(play(lambda _: sound.pop() if sound else unparsed)) == (None, "model_error")


def test_a_reply_that_is_parsed_at_a_later_try_counts(play):
    unparsed = Raw({"error": {"code": "tool_use_failed"}}, 400)
    replies = [calling("true"), unparsed, calling(f"touch /done; {SUBMIT}")]
    assert ending(play(lambda _: replies.pop(0))) == (1, "submitted")


def test_odd_fields_of_an_answer_do_not_cost_the_episode(play):
    odd = {"choices": [{"message": {"refusal": "No."}, "finish_reason": "stop"}]}
    assert ending(play(Raw(odd | {"usage": {"prompt_tokens": "9"}}))) == (0, "format_limit")


def test_a_server_that_is_not_there_is_named(pool, server, tasks):
    with model_server() as gone:
        pass
    for url, cause in (gone.url, "refused"), (server.url.removesuffix("/v1"), "end in /v1"):
        [record] = pool.run(tasks, ModelAgent("m", url, retries=0))
        assert record["reward"] is None and cause in record["error"]


def test_a_server_that_knows_no_token_ids_is_asked_once(play, server):
    def strict(request):
        if "return_token_ids" in request:
            return Raw({"error": {"message": "Unknown parameter"}}, 400)
        return in_turns(SOLVE, calling(SUBMIT))(request)

    assert ending(play(strict)) == (1, "submitted") and len(server.requests) == 3


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_the_servers_ids_reach_the_export_unchanged(pool, server, tasks, tmp_path, kind):
    # 5 and 6 are `he` and `llo`. The third prompt has them as 7, and drops the reasoning, 4.
    turns = [([1, 2], [4, 3]), ([1, 2, 4, 3, 9, 2], [5, 6]), ([1, 2, 3, 9, 2, 7, 9, 2], [8])]

    def reply(request):
        prompt, sampled = turns[turn := turn_of(request)]
        commands = "true", "touch /done" if request["seed"] == 7 else "true", SUBMIT
        scores = {"logprobs": {"content": [{"logprob": -each / 10} for each in sampled]}}
        if request["seed"] == 9:
            return Raw({}, 401)
        if kind == "sglang":
            ids = {"prompt_token_ids": prompt, "response_token_ids": sampled}
            return Raw(completion(calling(commands[turn]), **ids, **scores))
        answer = completion(calling(commands[turn]), token_ids=sampled, **scores)
        return Raw(answer | {"prompt_token_ids": prompt})

    server.reply, agent = reply, ModelAgent("m", server.url, sampling={"seed": 7})
    collect(tasks, agent, 3, out=tmp_path / "run", pool=pool)
    result = export(tmp_path / "run", "rl", tmp_path / "rl.jsonl")
    assert (result.kept, result.dropped) == (2, {"without a reward": 1})
    group = json.loads((tmp_path / "rl.jsonl").read_text())
    assert [each["advantage"] for each in group["episodes"]] == [0.5, -0.5]
    assert group["episodes"][0]["sequences"] == [
        {
            "token_ids": [1, 2, 4, 3, 9, 2, 5, 6],
            "loss_mask": [0, 0, 1, 1, 0, 0, 1, 1],
            "logprobs": [0, 0, -0.4, -0.3, 0, 0, -0.5, -0.6],
        },
        {"token_ids": [*turns[2][0], 8], "loss_mask": [0] * 8 + [1], "logprobs": [0] * 8 + [-0.8]},
    ]


def test_from_a_model_to_a_training_file_with_no_key_in_sight(
    pool, server, tasks, tmp_path, monkeypatch
):
    def cli(*arguments, code=0):
        result = CliRunner().invoke(app, list(map(str, arguments)))
        assert result.exit_code == code, (result.output, result.exception)
        return result.output

    def reply(request):
        if request["seed"] == 1:
            return Raw({"error": f"Incorrect key: {request['authorization']}"}, 401)
        look = calling("env; cat /proc/*/environ | tr '\\0' '\\n'; touch /done")
        return in_turns("oops", look, calling(SUBMIT))(request)

    server.reply, run = reply, tmp_path / "run"
    (tmp_path / "prompt.txt").write_text("Be brief.")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-hush\n")
    rollout = ["rollout", tasks, "--agent=llm", "--model=m", "-k2", "--out", run, "--max-tokens=5"]
    rollout += ["--prompts", tmp_path / "prompt.txt", "--sampling=seed=0"]
    shown = cli(*rollout, "--base-url", server.url)
    assert server.requests[0]["authorization"] == "Bearer sk-hush" and "[hidden]" in shown
    assert "hush" not in shown + "".join(file.read_text() for file in run.iterdir())
    with model_server(in_turns(calling(SUBMIT))) as moved:
        same = {"prompts": tmp_path / "prompt.txt", "sampling": {"max_tokens": 5, "seed": 0}}
        agent = ModelAgent("m", moved.url, api_key="new", **same)
        assert collect(tasks, agent, 2, out=run, pool=pool, retry_failed=True).scored == 2
    assert [record["attempts"] for record in read_run(run)] == [1, 2]
    with pytest.raises(RunError, match="agent_args was"):
        collect(tasks, ModelAgent("other"), 2, out=run)

    shown = cli("export", run, "--format=sft", "--out", tmp_path / "sft.jsonl")
    assert "kept 1 of 2 episodes. Dropped: 1 not passing" in shown
    messages = json.loads((tmp_path / "sft.jsonl").read_text())["messages"]
    assert [m["role"] for m in messages] == ["system", "user", "assistant", "tool", "assistant"]
    assert messages[0]["content"] == "Be brief."
    assert messages[-1]["tool_calls"][0]["function"]["arguments"] == {"command": SUBMIT}
    assert "never made from text" in cli("export", run, "-f", "rl", "-o", run / "rl.jsonl", code=1)
    assert not (run / "rl.jsonl").exists()
    assert "model" in cli("rollout", tasks, "--agent=llm", "--out", tmp_path / "other", code=2)


def test_the_oracles_transcripts_work_for_a_model_that_copies_them(pool, play, tmp_path):
    files = task("a", solution__solve_sh="#!/bin/bash -e\ntouch /done\nfalse\nrm /done\n")
    files |= task("b", solution__solve_sh="cp /solution/x.y /done", solution__x_y="")
    collect(write(tmp_path / "own", files), "oracle", 2, out=tmp_path / "run", pool=pool)
    assert [record["reward"] for record in read_run(tmp_path / "run")] == [1] * 4
    result = export(tmp_path / "run", "sft", tmp_path / "sft.jsonl")
    assert result.dropped == {"duplicates": 1, "in need of uploaded files": 2}
    messages = json.loads((tmp_path / "sft.jsonl").read_text())["messages"]
    calls = [m["tool_calls"][0]["function"] for m in messages if m["role"] == "assistant"]
    copied = play(*(calling(call["arguments"]["command"]) for call in calls))
    assert ending(copied) == (1, "submitted")


def test_a_lease_can_be_wrapped_and_stopped(pool, tasks):
    with ChatMessages(pool.lease(tasks / "a")) as env:
        env.reset()
        env.step(SOLVE)
        _, reward, terminated, truncated, info = env.step(Stop("context_limit"))
    assert (reward, terminated, truncated, info["outcome"]) == (1, True, True, "context_limit")


@pytest.mark.parametrize(
    "arguments",
    [
        {"base_url": "localhost:8000"},
        {"base_url": "http://localhost:8000v1"},
        {"style": "xml"},
        {"sampling": {"api_key": "would be recorded"}},
        {"sampling": {"extra_body": {"top_k": 20}}},
        {"sampling": {"n": 4}},
        {"api_key": "a\nb"},
        {"retries": -1},
    ],
)
def test_a_mistake_is_raised_before_any_episode(arguments):
    assert pickle.loads(pickle.dumps(ModelAgent("m"))).settings["model"] == "m"
    with pytest.raises(ValueError):
        ModelAgent("m", **arguments)
