"""Seeded property tests for what we parse: the terminal's stream, rewards and task.toml."""

import math
from contextlib import suppress

from hypothesis import example, given, settings
from hypothesis import strategies as st

from tmax_gym import TaskError
from tmax_gym.grading.reward import (
    REWARD_JSON,
    REWARD_TEXT,
    NoRewardError,
    choose_reward,
    read_rewards,
)
from tmax_gym.tasks.config import read_config
from tmax_gym.terminal.framing import Report, Splitter, escape
from tmax_gym.terminal.output import Output

PIECES = [
    b"\r",
    b"\n",
    b"\r\n",
    b"\x1b[31m",
    b"\x1b]0;t\x07",
    b"\x1b",
    b"\x1e",
    b"END",
    "∀".encode(),
]
streams = st.lists(st.sampled_from(PIECES) | st.binary(max_size=5), max_size=40).map(b"".join)
sizes = st.integers(1, 20)


def read_reward(files):
    return choose_reward(read_rewards(files), None)


def chunks(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def shown(pieces, max_chars=10**6):
    output = Output(max_chars, "END")
    for piece in pieces:
        output.feed(piece)
    return output.text(), output.saw_marker


@given(streams, sizes, sizes)
def test_output_does_not_depend_on_how_it_is_read(data, size, max_chars):
    assert shown(chunks(data, size), max_chars) == shown([data], max_chars)


@given(streams)
def test_output_is_plain_and_the_marker_is_a_whole_line(data):
    text, saw_marker = shown([data])
    assert all(char >= " " or char in "\t\n" for char in text) and text.encode() is not None
    assert saw_marker == ("END" in text.split("\n"))


@given(st.text("ab\n∀", max_size=60), sizes)
def test_output_keeps_head_and_tail_and_counts_the_rest(text, max_chars):
    head, tail = (max_chars + 1) // 2, max_chars // 2
    note = f"\n[... {len(text) - max_chars} characters left out ...]\n"
    expected = text if len(text) <= max_chars else text[:head] + note + text[len(text) - tail :]
    assert shown([text.encode()], max_chars)[0] == expected


def test_very_long_lines():
    assert shown(chunks(b"\x1b[1m50%\r" * 100_000 + b"done\n", 4095)) == ("done\n", False)
    assert shown(chunks(b"\x1b[1mab" * 100_000 + b"END\n", 4095)) == (
        "ab" * 100_000 + "END\n",
        False,
    )


folders = st.text(st.characters(codec="utf-8", exclude_characters="\x1e\x1f"), max_size=9)
reports = st.builds(Report, st.just("A1"), st.integers(0, 255), st.integers(0, 99999), folders)


@given(st.lists(st.tuples(streams, reports), max_size=4), sizes)
def test_reports_are_found_wherever_the_stream_is_cut(pairs, size):
    data = b"".join(
        before + f"\x1etmax;{r.tag};{r.status};{r.pid};{r.folder}\x1f".encode()
        for before, r in pairs
    )
    splitter, found, pending = Splitter(), [], b""
    for part in (part for piece in chunks(data, size) for part in splitter.feed(piece)):
        if isinstance(part, Report):
            found.append((pending, part))
            pending = b""
        else:
            pending += part
    assert found == pairs


@given(st.binary())
def test_a_frame_is_printable_and_loses_only_nul(data):
    payload = escape(data)
    assert all(32 <= byte < 127 for byte in payload)
    assert payload.decode("unicode_escape").encode("latin-1") == data.replace(b"\0", b"")


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_written_reward_is_read_back(reward):
    assert read_reward({REWARD_TEXT: f"\ufeff {reward}\r\n".encode()}) == reward
    assert read_reward({REWARD_JSON: b'{"score": %a}' % reward, REWARD_TEXT: b"7"}) == reward


@given(
    st.sampled_from([REWARD_JSON, REWARD_TEXT]),
    st.binary() | st.floats().map(ascii).map(str.encode),
)
@example(REWARD_JSON, b'{"reward": 1e999}')
@example(REWARD_JSON, b'{"reward": 1' + b"0" * 400 + b"}")
@example(REWARD_JSON, b"[" * 100_000)
def test_a_reward_is_finite_or_refused(name, data):
    with suppress(NoRewardError):
        assert math.isfinite(read_reward({name: data}))


KEYS = ["cpus", "memory", "memory_mb", "env", "user", "timeout_sec", "os", "name", "workdir"]
VALUES = ["1", "-1", "inf", "1e400", "true", "''", "'2G'", "'9e9G'", "[]", "{a = 1}", "2020-01-01"]
lines = st.sampled_from(
    ["[environment]", "[agent]", "[verifier]", "[task]", "[[task]]"]
) | st.builds("{} = {}".format, st.sampled_from(KEYS), st.sampled_from(VALUES))


@given(text=st.lists(lines, max_size=5).map("\n".join))
@settings(max_examples=500)
def test_a_config_is_read_or_refused_with_its_path(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "task.toml"
    path.write_text(text)
    try:
        assert read_config(path).verifier.timeout_sec > 0
    except TaskError as error:
        assert str(path) in str(error)
