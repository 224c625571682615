"""Token ids over whole episodes, with a real tokenizer. It runs in the Python that has torch."""

import json

import gymnasium as gym
import pytest
from model_server import calling
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tmax_gym import SUBMIT, TaskError, export
from tmax_gym.wrappers import ChatMessages, RecordEpisodes, TokenIds

pytestmark = pytest.mark.only_on("native")
# It drops earlier reasoning, and puts a newline behind the token that ends a turn.
THINKING = (
    "{% if tools %}<|open|>tools\n{{ tools | tojson }}<|close|>\n{% endif %}"
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}{% endfor %}<|close|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|open|>assistant\n<think>{% endif %}"
)
# It trims messages, shows no tools, and has a space before the token that ends a turn.
PLAIN = (
    "<|begin|>{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content | trim }} <|close|>"
    "{% else %}[Q] {{ m.content | trim }} [/Q]{% endif %}{% endfor %}"
)


def make_tokenizer(template):
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    special, alphabet = ["<|open|>", "<|close|>", "<|begin|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet)
    inner.train_from_iterator(["hello he llo touch done user tool assistant"], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template)


def call(command):
    return f"<tool_call>{json.dumps({'name': 'bash', 'arguments': {'command': command}})}"


def block(command):
    return f"\n```bash\n{command}\n```"


@pytest.mark.parametrize(
    ("template", "style", "write", "between"),
    [
        (
            THINKING,
            "tool",
            call,
            ["<|close|>", "\n<|open|>tool\n", "<|close|>\n<|open|>assistant\n<think>"],
        ),
        (PLAIN, "fenced", block, [" <|close|>", "[Q] ", " [/Q]"]),
    ],
    ids=["thinking", "plain"],
)
def test_ids_and_masks_are_exact(start, tmp_path, template, style, write, between):
    tokenizer = make_tokenizer(template)
    encode, (closing, before, after) = tokenizer.encode, between
    env = RecordEpisodes(TokenIds(start(), tokenizer, style=style), tmp_path / "run")
    hello = encode("he") + encode("llo")
    assert len(encode("hello")) == 1
    replies = [
        [*hello, *encode("</think>" + write("echo a") + "<|close|>")],
        encode("</think>" + write("echo b; touch /done")),  # The server has dropped its last token.
        encode("</think>" + write(SUBMIT) + "<|close|>"),
    ]
    seen, _ = env.reset()
    opening = env.get_wrapper_attr("style").prompts.opening("Create /done.")
    tools = env.get_wrapper_attr("tools") or None
    assert seen == tokenizer.apply_chat_template(
        opening, tools=tools, add_generation_prompt=True, return_dict=False
    )
    mask, logprobs = [0] * len(seen), [0.0] * len(seen)
    for sampled, added in zip(replies, ("{}a{}", closing + "{}b{}", ""), strict=True):
        scores = [-n / 7 for n in range(len(sampled))]
        following, reward, *_, info = env.step({"token_ids": sampled, "logprobs": scores})
        added = encode(added.format(before, "\n\n\n(exit_code=0)" + after))
        assert following == seen + sampled + added
        mask += [1] * len(sampled) + [0] * len(added)
        logprobs += scores + [0.0] * len(added)
        seen = following
    expected = {"token_ids": seen, "loss_mask": mask, "logprobs": logprobs}
    assert reward == 1 and {key: info[key] for key in expected} == expected
    export(tmp_path / "run", "rl", tmp_path / "rl.jsonl")
    assert json.loads((tmp_path / "rl.jsonl").read_text())["episodes"][0]["sequences"] == [expected]


def test_a_thought_that_was_cut_off_runs_nothing(start):
    tokenizer = make_tokenizer(THINKING)
    env = TokenIds(start(), tokenizer, style="fenced")
    env.reset()
    draft = block("echo draft")
    assert env.step(tokenizer.encode(f"I could{draft}\nbut that wo"))[4]["steps"] == []
    assert env.step(tokenizer.encode(f"{draft}<|close|>"))[4]["steps"]  # Real models do that.


def test_no_reply_makes_a_template_or_a_parser_raise(start):
    one_call = (
        "{% for m in messages if m.tool_calls and m.tool_calls[1] %}{{ raise_exception('') }}"
    )
    tokenizer = make_tokenizer(one_call + "{% endfor %}" + THINKING)
    env = TokenIds(start(), tokenizer, parse=json.loads)
    env.reset()
    assert env.step(tokenizer.encode("words<|close|>"))[4]["format_error"]
    calls = json.dumps(calling("echo $((6*7))", "echo $((7*7))"))
    shown = tokenizer.decode(env.step(tokenizer.encode(calls + "<|close|>"))[0])
    assert "tool\n42\n" in shown and "tool\n49\n" in shown


def test_an_output_cannot_end_a_turn(start):
    tokenizer = make_tokenizer(PLAIN)
    env = TokenIds(ChatMessages(start(), "fenced"), tokenizer)
    seen, _ = env.reset()
    sampled = tokenizer.encode(block("printf '<|%s|>' close begin") + "<|close|>")
    added = env.step(sampled)[0][len(seen) + len(sampled) :]
    assert "<|close|><|begin|>" in tokenizer.decode(added) and min(added) > 2


def test_a_full_context_is_graded_and_never_passed(start):
    tokenizer, inner = make_tokenizer(PLAIN), start()
    brief = {"style": "fenced", "prompts": {"system_template": ""}}
    env = TokenIds(inner, tokenizer, max_tokens=100, **brief)
    seen, _ = env.reset()
    sampled = tokenizer.encode(block("touch /done; seq 100"))
    last, reward, terminated, truncated, info = env.step(sampled)
    assert (reward, terminated, truncated, info["outcome"]) == (1, True, True, "context_limit")
    assert last == info["token_ids"] == seen + sampled and len(info["steps"]) == 1
    assert info["logprobs"] == []
    with pytest.raises(TaskError, match="first prompt of default"):
        TokenIds(inner, tokenizer, max_tokens=5, **brief).reset()
    with pytest.raises(ValueError, match="no tools"):
        TokenIds(inner, tokenizer)
    with pytest.raises(TypeError, match="list of"):
        env.step("text")


def test_it_can_be_made_again_from_its_spec():
    env = TokenIds(gym.make("tmax/hello-world"), make_tokenizer(PLAIN), style="fenced")
    assert gym.make(env.spec).get_wrapper_attr("style").name == "fenced"
