import json
import re
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import wait_until

from tmax_gym import SUBMIT
from tmax_gym.tasks.model import SUBMIT_MARKER
from tmax_gym.terminal.keys import encode_key
from tmax_gym.terminal.screen import Screen
from tmax_gym.terminal.terminus import Action, Command, parse_action

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@pytest.fixture
def env(start):
    return start(keystrokes=True, command_timeout=30)


def press(env, keys, duration=60):
    """The screen's lines, and the exit code or "waiting". To sleep out a minute is a timeout."""
    screen, _, ended, _, info = env.step(json.dumps({"keystrokes": keys, "duration": duration}))
    assert not ended and not info["timed_out"], (screen, info)
    assert type(info["exit_code"]) is int and type(info["waiting"]) is bool
    return screen.splitlines(), "waiting" if info["waiting"] else info["exit_code"]


def shows(env, keys, text):
    press(env, keys, 0)
    return wait_until(lambda: text in "\n".join(lines := press(env, "", 0)[0]) and lines)


def test_it_returns_at_the_prompt(env):
    press(env, "PS1='$ '; printf '\\ec'\n")
    assert press(env, "sleep 0.2; echo hi; (exit 3)\n") == (
        ["$ sleep 0.2; echo hi; (exit 3)", "hi", "$"],
        3,
    )
    assert press(env, "echo $?; stty size")[0][-1] == "$ echo $?; stty size"
    lines, code = press(env, "Enter")
    assert (lines[-3:], code) == (["3", "40 160", "$"], 0)
    assert press(env, "Up")[0][-1] == "$ echo $?; stty size"
    assert press(env, "C-c")[1] == 130


def test_a_command_outlasts_its_duration(env):
    assert press(env, "read -t 1; echo $((6 * 7))\n", 0)[1] == "waiting"
    assert press(env, "")[0][-2] == "42"
    assert press(env, "sleep 99\n", 0.3)[1] == "waiting"
    assert press(env, "C-c")[1] == 130


def test_the_step_has_a_limit_but_kills_nothing(start):
    env = start(keystrokes=True, command_timeout=0.5)
    commands = [{"keystrokes": keys, "duration": 9} for keys in ("sleep 99\n", "C-c")]
    info = env.step(json.dumps(commands))[4]
    assert info["timed_out"] and info["waiting"]


def test_a_whole_reply(env):
    commands = [{"keystrokes": keys} for keys in ("cat >/done\n", "text\n", "C-d")]
    reply = {"analysis": "", "plan": "", "commands": commands, "task_complete": True}
    assert env.step(f"```json\n{json.dumps(reply)}\n```")[1:3] == (1, True)


def test_a_long_heredoc(env):
    text = "some line of text\n" * 1000
    assert press(env, f"wc -c <<E\n{text}E\n")[0][-2] == str(len(text))


def test_top(env):
    shows(env, "top\n", "load average")
    assert press(env, "q")[1] == 0


def test_vim_and_less(start, write_task):
    # They bring their own libraries and loader, and leave the image's in place.
    files, copies = {}, ""
    for name, program in {"vim": shutil.which("vim.tiny") or "vim", "less": "less"}.items():
        path = shutil.which(program)
        assert path, "needs the packages vim-tiny and less"
        libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", path], text=True))
        loader = next(Path(library).name for library in libraries if "/ld-" in library)
        files |= {f"environment/own/{Path(p).name}": Path(p).read_bytes() for p in libraries}
        files[f"environment/own/{name}"] = Path(path).read_bytes()
        files[f"environment/{name}"] = f'exec /own/{loader} --library-path /own /own/{name} "$@"'
        copies += f"COPY --chmod=755 {name} /usr/bin/\n"
    terminfo = "ENV TERMINFO=/own\nRUN mkdir /own/s && cp /usr/share/terminfo/*/screen* /own/s"
    dockerfile = f"FROM tmax-gym-starter\nCOPY --chmod=755 own /own\n{copies}{terminfo}"
    env = start(write_task(dockerfile=dockerfile, files=files), keystrokes=True, command_timeout=30)

    assert press(env, "seq 100 >/n; less /n\n")[0][:2] == ["1", "2"]
    assert press(env, "Down")[0][0] == "2"
    assert press(env, "NPage")[0][0] == "41"
    assert press(env, "Up")[0][0] == "40"
    lines, code = press(env, "q")
    assert len(lines) == 2 and lines[0].endswith("less /n") and code == 0

    shows(env, "vim -N -u NONE /n\n", "\n39\n")
    shows(env, "Down", "1\n2\n")
    shows(env, "97dd", "1\n99\n100\n~")
    shows(env, f"O{SUBMIT_MARKER}\nnew", "new\n99")
    press(env, "Escape", 0)
    assert press(env, ":wq\n")[1] == 0
    assert press(env, "grep -v _ /n\n")[0][-5:-1] == ["1", "new", "99", "100"]


def test_queries_are_answered(env):
    lines, code = press(env, r"""read -rsd R -p $'\e[5;7H\e[6n' p; echo "<${p#??}>$#" """ + "\n")
    assert (lines[4].strip(), code) == ("<5;7>0", 0)


@pytest.mark.parametrize("flood", ["yes", "yes | tr -d '\\n'", r"yes $'\e[Hy\e[K'"])
def test_a_flood_stays_in_flat_memory(env, flood):
    press(env, f"{flood}\n", 0.3)
    tracemalloc.start()
    lines, _ = press(env, "", 0.5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert lines[0].startswith("y") and peak < 16 << 20
    assert press(env, "C-c")[1] == 130
    assert press(env, "seq 99999\n")[0][:-1] == list(map(str, range(99961, 100000)))


def test_only_printing_the_marker_submits(env):
    for keys in ["cat >/f\n", f"{SUBMIT_MARKER}\n", "C-d", "echo ", SUBMIT_MARKER]:
        press(env, keys)
    assert env.step('{"keystrokes": "Enter", "duration": 30}')[4]["outcome"] == "submitted"


def test_submit_is_not_typed(start, write_task):
    test = "pgrep -x tee && [ ! -s /typed ] && echo 1 >/logs/verifier/reward.txt"
    env = start(write_task(test=test), keystrokes=True)
    press(env, "stty raw; tee /typed\n")
    assert env.step(SUBMIT)[1:3] == (1, True)


@pytest.mark.parametrize("keys, code", [("exit 3\n", 3), ("sh -c 'kill -9 -1'\n", 137)])
def test_a_new_shell(env, keys, code):
    press(env, "cd /tmp; stty -echo; printf '\\e[?1049h'\n")
    info = env.step(json.dumps({"keystrokes": keys, "duration": 30}))[4]
    assert (info["shell_restarted"], info["exit_code"], info["waiting"]) == (True, code, False)
    lines, _ = press(env, "kill -9 -1 2>&-; pwd\n")
    assert lines[-3].endswith("pwd") and lines[-2] == "/tmp"


def test_a_lost_shell_is_scored(env):
    action = {"keystrokes": "rm /usr/bin/bash; exit\n", "duration": 30}
    assert env.step(json.dumps(action))[4]["outcome"] == "shell_lost"


@pytest.mark.parametrize(
    "profile, value",
    [
        (f"echo noise; echo {SUBMIT_MARKER}; PS1=; PROMPT_COMMAND='echo -n .'", "read"),
        ('PROMPT_COMMAND="true; $PROMPT_COMMAND"; set -u', "read"),
        ("unset PROMPT_COMMAND", "read"),
        ("exec bash", "read"),
        ("exec true", ""),
    ],
)
def test_the_profile_is_read_and_survived(env, profile, value):
    press(env, f"cat >~/.profile <<'E'\nexport x=read\n{profile}\nE\nexit\n")
    lines, code = press(env, 'echo "<${x-}>"; (exit 4)\n')
    assert f"<{value}>" in lines and code == 4


def test_pyte_is_loaded_on_first_use():
    script = "import sys, tmax_gym.envs.env; assert 'pyte' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "key, data",
    {
        **{"Enter": "\r", "enter": "\r", "C-c": "\x03", "^D": "\x04", "C-Space": "\0"},
        **{"M-x": "\x1bx", "C-M-a": "\x1b\x01", "BSpace": "\x7f", "BTab": "\x1b[Z", "0x41": "A"},
        **{"Up": "\x1b[A", "C-Left": "\x1b[1;5D", "Home": "\x1b[1~", "S-F5": "\x1b[15;2~"},
        **{"F1": "\x1bOP", "C-c\n": "C-c\n", "ls Enter": "ls Enter", "C-": "C-", "^": "^", "": ""},
    }.items(),
)
def test_keys_are_as_tmux_sends_them(key, data):
    assert encode_key(key) == data.encode()


@seeded
@given(st.text(), st.text(min_size=1))
def test_a_line_is_never_a_key(before, after):
    text = f"{before}\n{after}"
    assert encode_key(text) == text.encode()


@seeded
@given(
    st.from_regex(r"\^?([CMS]-){0,3}(Up|End|F\d|Tab|0x\w{1,6}|.)", fullmatch=True), st.booleans()
)
def test_every_key_sends_something(key, application_arrows):
    assert encode_key(key, application_arrows)


fields = st.sampled_from(["keystrokes", "duration", "commands", "task_complete"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(fields, inner),
    max_leaves=8,
)


@seeded
@given(values.map(json.dumps) | st.text())
def test_any_action_parses(text):
    for command in parse_action(text).commands:
        assert 0 <= command.duration <= 60 and isinstance(encode_key(command.keystrokes), bytes)


@pytest.mark.parametrize(
    "text",
    ['{"keystrokes": 1}', '{"keystrokes": "ls', "[" * 99_999, 'echo {"commands": []}\n', "\ud800"],
    ids=len,
)
def test_other_actions_are_typed(text):
    assert parse_action(text) == Action([Command(text)])


def draw(*chunks):
    screen = Screen(lambda _: None, lambda _: None)
    for chunk in chunks:
        screen.feed(chunk)
    return screen.text()


@pytest.mark.parametrize(
    "printed, shown",
    [
        ("a\x1b[?1049hb\x1b[?1049lc", "ac\n"),
        ("a\x1b[>4;2m\x1b[4:3m\x1bP+q54\x1b\\\x1b]0;title\x07\x1b[?u\x1b[2 qb", "ab\n"),
        ("a\r\n\r\nb\x1b[S", "\nb\n"),
        ("a\x1b[2b\x1b[T", "\naaa\n"),
        ("日本\r \x1b[9G✔\ufe0fok", " 本    ✔\ufe0fok\n"),
    ],
)
def test_the_screen(printed, shown):
    assert draw(printed.encode()) == shown


pieces = ["\x1b", "\x1b[", "\x1b[?", "\x1b]", "\r\n", "日", "1049", *"0123456;\x07\x08hlrHJKLMSdn"]


@seeded
@given(st.lists(st.sampled_from(pieces), max_size=40).map("".join), st.integers(0, 80))
def test_a_cut_between_reads_changes_nothing(text, cut):
    data = text.encode()
    assert draw(data[:cut], data[cut:]) == draw(data)


def test_modes_that_would_redraw_the_whole_screen_are_ignored():
    flashes = b"\x1b[?5h\x1b[?5l\x1b[96h" * 2000
    assert draw(b"x" * 6000 + flashes) == draw(b"x" * 6000)


def test_no_key_is_held_back_or_detaches_the_terminal(start):
    env = start(keystrokes=True)
    env.step('{"keystrokes": "stty raw; head -c3 | od -An -tx1; stty sane\\n", "duration": 9}')
    for key in ("C-p", "C-q", "C-Space"):
        screen = env.step(f'{{"keystrokes": "{key}", "duration": 9}}')[0]
    assert "10 11 00" in screen


def test_the_solution_runs_from_keystrokes(start):
    env = start(keystrokes=True)
    env.step(env.upload_solution())
    assert env.step(SUBMIT)[1] == 1
