"""What we read of a model's replies, and of a user's prompts. No sandbox is needed."""

import json
from functools import reduce

import pytest
from hypothesis import given
from hypothesis import strategies as st
from model_server import calling, completion

from tmax_gym import SUBMIT
from tmax_gym.chat.conversation import Conversation
from tmax_gym.chat.ledger import Ledger, sequences
from tmax_gym.chat.styles import STYLES, make_style
from tmax_gym.envs.episode import Step
from tmax_gym.terminal.output import Output
from tmax_gym.terminal.terminus import parse_action

PIECES = [
    *("```", "```bash", "````", "\n", "\n", " ", "ls", "cat <<EOF", "EOF", "\ud800", "é", "\\"),
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=bash>", "</function>"),
    *("<parameter=command>", "</parameter>", "{", "}", "[", "]", '"', ":", ",", '"\\ud800"'),
    *('"name": "bash"', '"arguments"', '"command"', '"commands"', '"keystrokes"', "null", "1e999"),
]
texts = st.lists(st.sampled_from(PIECES), max_size=25).map("".join)
anything = st.recursive(
    st.none() | st.integers() | texts | st.just("bash"),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["function", "name", "arguments", "command"]), inner)
    ),
    max_leaves=6,
)
README = "cat >README.md <<'EOF'\n```\nmake\n```\nEOF"
XML = "echo '<function><parameter>a</parameter><parameter>b</parameter></function>' >x; ls"


def played(style, reply):
    """Its actions, or else what was wrong with it."""
    conversation, actions = Conversation(make_style(style), "task"), []
    error = conversation.play(reply, lambda action: actions.append(action) or Step("", {}))
    json.dumps(conversation.messages, ensure_ascii=False).encode()  # It can be sent.
    for message in conversation.messages:
        assert message["content"].strip() or message["tool_calls"]
        for call in message.get("tool_calls", ()):
            assert json.loads(call["function"]["arguments"])["command"] in actions
    assert bool(error) != bool(actions)
    return error or actions


@pytest.mark.parametrize(
    ("style", "reply", "actions"),
    [
        ("tool", calling("a", "b"), ["a", "b"]),
        (
            "tool",
            'So.<tool_call>\n{"name": "bash", "arguments": {"command": "echo </tool_call>\n"}}',
            ["echo </tool_call>\n"],
        ),
        (
            "tool",
            "<tool_call>\n<function=bash>\n<parameter=command>\n a\nb\n</parameter>\n</function>"
            * 2,
            [" a\nb"] * 2,
        ),
        (
            "tool",
            f"<tool_call><function=bash><parameter=command>{XML}</parameter></function></tool_call>",
            [XML],
        ),
        ("fenced", "Look:\r\n```Bash\r\nls\r\n```\r\n```python\r\nx\r\n```", ["ls"]),
        ("fenced", "1. Do\n   ```sh\n   if a\n     b\n   ```", ["if a\n  b"]),
        ("fenced", f"```bash\n{README}\n```", [README]),
        ("fenced", "```bash\necho $((1 << x))\n```", ["echo $((1 << x))"]),
        ("fenced", "maybe\n```bash\nrm x\n```\n</think>\n```bash\nls\n```", ["ls"]),
        (
            "fenced",
            {"reasoning": "a", "content": "```sh\necho '</think>'\n```"},
            ["echo '</think>'"],
        ),
        ("fenced", {"content": [{"type": "text", "text": "```sh\nls\n```"}]}, ["ls"]),
    ],
)
def test_a_reply_gives_its_commands(style, reply, actions):
    assert played(style, reply) == actions


@pytest.mark.parametrize(("words", "order"), [("Use {this}:", list), ("So:", reversed)])
def test_a_reply_of_keystrokes_may_have_words_around_it_and_keys_in_any_order(words, order):
    reply = {"analysis": "", "commands": [{"keystrokes": "ls\n"}], "task_complete": "true"}
    text = json.dumps(dict(order(reply.items())))
    [action] = played("terminus", f"{words}\n```json\n{text}\n```")
    assert parse_action(action) == parse_action(text)


@pytest.mark.parametrize("whole", [completion("ls"), completion("ls")["choices"][0]])
def test_what_only_holds_a_message_is_the_callers_mistake_and_not_the_models(whole):
    with pytest.raises(TypeError, match=r"choices\[0\].message"):
        played("tool", whole)


@pytest.mark.parametrize(
    ("style", "reply", "complaint"),
    [
        ("tool", "", "no tool call"),
        ("tool", {"tool_calls": [{"function": {"name": "python"}}]}, "only tool"),
        ("tool", {"tool_calls": [{"function": {"name": "bash", "arguments": '{"c'}}]}, "not valid"),
        ("tool", "<tool_call>" + "[" * 100_000, "too deeply"),
        ("tool", "<tool_call><function=bash><parameter=command>rm -r /", "not closed"),
        ("tool", calling("ls", "x" * 2**20 + "x"), "1,048,576"),
        ("fenced", "```bash\nrm -r /", "not closed"),
        ("fenced", "```bash\na\n```\n```bash\nb\n```", "2 bash blocks"),
        ("fenced", "<think>\n```bash\nrm x\n```", "no bash blocks"),
        ("terminus", "ls", "no JSON"),
        ("terminus", '{"commands": ["ls"]}', "keystrokes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_malformed_reply_runs_nothing(style, reply, complaint):
    assert complaint in played(style, reply)


def test_parsed_arguments_that_are_nested_too_deeply_are_the_models_mistake():
    arguments = reduce(lambda inner, _: [inner], range(20_000), [])
    assert "tool call" in played("tool", {"tool_calls": [{"function": {"arguments": arguments}}]})


@given(st.sampled_from(list(STYLES)), texts, anything)
def test_any_reply_is_run_or_complained_of_and_can_be_sent_back(style, text, calls):
    assert played(style, {"content": text, "tool_calls": calls})


@given(st.sampled_from(["tool", "fenced"]), texts.filter(str.strip))
def test_what_a_style_writes_it_reads(style, command):
    command = command.replace("\ud800", "?").replace("think>", "")
    assert played(style, make_style(style).write(command, 2)) == [command]


def test_a_submission_can_be_written_as_keystrokes():
    [action] = played("terminus", make_style("terminus").write(SUBMIT, 2))
    assert parse_action(action).task_complete


@pytest.mark.parametrize("unit", ["`", "```a\n", "```sh\n<<a\n", "<tool_call>", "{", " ", "<<"])
def test_a_long_reply_is_read_without_backtracking(unit):
    for style in STYLES:
        assert played(style, unit * (300_000 // len(unit)))


def test_an_observation_is_in_tmaxs_format():
    observation = make_style("tool", {"too_long_hint": "Long."}).observation
    assert observation("", {"exit_code": 0}) == "(no output)\n\n(exit_code=0)"
    assert observation("a\n", {"exit_code": 2}) == "a\n\n\n(exit_code=2)"
    (output := Output(7)).feed(b"0123456789")
    assert observation(output.text(), {"exit_code": 0}) == (
        "Long.\n\n---- HEAD (4 chars) ----\n0123\n---- 3 chars elided ----\n"
        "---- TAIL (3 chars) ----\n789\n\n(exit_code=0)"
    )


@pytest.mark.parametrize(
    ("name", "text", "opening"),
    [
        ("p.YAML", "system_template: |\n  S\ninstance_template: 'Do {{ task }}'", ["S\n", "Do T"]),
        ("p.yml", "agent:\n  System-Template:\n  instance_template: '{{task}}'\n  steps: 3", ["T"]),
        ("p.json", '{"system_template": "S"}', ["S", "T"]),
        ("p.txt", "S\nS", ["S\nS", "T"]),
        ("p.md", "Do {{task}} {x}", ["Do T {x}"]),
        ("terminus.txt", '{{"a": {{}}}}\n{instruction}\n{terminal_state}', ['{"a": {}}\nT\n']),
    ],
)
@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_prompt_file(tmp_path, name, text, opening, saved):
    (tmp_path / name).write_bytes(saved(text).encode())
    messages = make_style("tool", tmp_path / name).prompts.opening("T\n")
    assert [message["content"] for message in messages] == opening


def test_an_instruction_stays_text():
    instruction = r"{{error}} \1 {{task}} {% if %}"
    assert make_style("tool").prompts.opening(instruction)[1]["content"] == instruction


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("instance_template: Do it", "never see the task"),
        ("instance_template: '{{task}} {{cwd}}'", "{{cwd}}"),
        ("instance_template: '{{task}} {{ task | upper }}'", "{{task | upper}}"),
        ("instance_template: '{% include a %}{{task}}'", "Jinja"),
        ("instance_template: '{% if a %}{{task}}'", "Jinja"),
        ("instance_template: [a]", "not text"),
        ("sytem_template: S\ninstance_template: '{{task}}'", "sytem_template is none of"),
        ("a: [", "p.yaml"),
        ("", "expected a table"),
        ("#" * 2**21, "limit"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_prompt_file_names_the_cause(tmp_path, text, cause):
    (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(ValueError) as raised:
        make_style("tool", tmp_path / "p.yaml")
    assert cause in str(raised.value)


ids = st.lists(st.integers(0, 2), max_size=4)


@given(st.lists(st.tuples(st.integers(0, 3), ids, ids), min_size=1, max_size=5))
def test_each_sampled_token_is_trained_once_behind_what_the_model_saw(turns):
    ledger, latest, expected = Ledger(), [], []
    for dropped, added, sampled in turns:
        prompt = latest[: max(0, len(latest) - dropped)] + added
        scores = [-1.0 - len(expected) - n for n in range(len(sampled))]
        ledger.add(prompt, sampled, scores)
        expected += [(prompt + sampled[: n + 1], score) for n, score in enumerate(scores)]
        latest = prompt + sampled
    trained = []
    for each in sequences(json.loads(json.dumps(ledger.turns))):
        rows = enumerate(zip(each["token_ids"], each["loss_mask"], each["logprobs"], strict=True))
        trained += [(each["token_ids"][: n + 1], score) for n, (_, mask, score) in rows if mask]
    assert trained == expected
