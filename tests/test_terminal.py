import hashlib
import json
import os
import random
import resource
import shlex
import time
import tracemalloc
from pathlib import Path

import pytest
from support import BACKEND, bash_libraries, descendants_named, wait_until

from tmax_gym import SUBMIT


@pytest.fixture(params=["starter's bash", "this machine's bash"][: 2 if BACKEND == "native" else 1])
def env(request, start, write_task):
    if request.param == "starter's bash":
        return start(command_timeout=30)
    # It brings its own libc, and a loader under a name that leaves the image's in place.
    *libraries, loader = sorted(bash_libraries(), key=lambda path: "/ld-" in path)
    renamed = loader.replace("/ld-", "/my-")
    contents = {path: Path(path).read_bytes() for path in libraries}
    beside_libc = Path(next(path for path in libraries if "/libc." in path)).with_name("my-loader")
    contents[beside_libc] = Path(loader).read_bytes()
    contents["/bin/bash"] = (
        Path("/bin/bash").read_bytes().replace(loader.encode(), renamed.encode())
    )
    files = {f"environment/{Path(path).name}": data for path, data in contents.items()}
    copies = (f"COPY --chmod=755 {Path(path).name} {path}\n" for path in contents)
    dockerfile = f"FROM tmax-gym-starter\nRUN ln -s {beside_libc} {renamed}\n" + "".join(copies)
    return start(write_task(dockerfile=dockerfile, files=files), command_timeout=30)


def run(env, command):
    output, _, ended, _, info = env.step(command)
    assert not ended and not info["timed_out"], (output, info)
    return output, info["exit_code"]


def test_folder_variables_and_functions_persist(env):
    assert run(env, 'cd /tmp; x=1; f() { echo "$x$PWD"; }; declare -a list=(a b)') == ("", 0)
    assert run(env, "f; echo ${list[1]}") == ("1/tmp\nb\n", 0)


def test_last_exit_code_persists(env):
    assert run(env, "(exit 42)") == ("", 42)
    assert run(env, "echo $?") == ("42\n", 0)


@pytest.mark.parametrize("command", ["", " \n", "# a comment"])
def test_an_empty_action_is_a_step(env, command):
    assert run(env, command) == ("", 0)


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("set -euo pipefail; false", 1),
        ("exit 7", 7),
        ("exit 148", 148),
    ],
)
def test_a_shell_that_exits_is_replaced_in_the_same_folder(env, command, code):
    output, _, _, _, info = env.step(f"mkdir '/tmp/a é'; cd '/tmp/a é'; touch k; {command}")
    assert (output, info["exit_code"], info["shell_restarted"]) == ("", code, True)
    assert run(env, "pwd; ls k; false; echo ok") == ("/tmp/a é\nk\nok\n", 0)


def test_set_e_spares_what_it_spares_in_a_script(env):
    run(env, "x=kept; set -eu")
    assert run(env, "false && true") == ("", 1)
    assert run(env, "echo $x") == ("kept\n", 0)


def test_a_long_heredoc_arrives_whole(env):
    text = "".join(f"\t{n} ! $x ∀ `id` \\n %s \x03\x04\x1e\x1f\r\n" for n in range(5000))
    output, _ = run(env, f"cat >/tmp/f <<'END'\n{text}END\nsha256sum </tmp/f")
    assert output.split()[0] == hashlib.sha256(text.encode()).hexdigest()


@pytest.mark.parametrize(
    "spoil", ["mkdir /dev/.tmax-command", "cat /dev/zero >/dev/ballast", "umask 777; IFS=x"]
)
def test_a_long_command_arrives_whatever_became_of_its_file(start, spoil):
    run(env := start(), spoil)
    assert run(env, f'y={"x" * 20_000}; echo "${{#y}}"') == ("20000\n", 0)


def test_a_long_command_leaves_no_copy(start, write_task):
    env = start(write_task(toml='[agent]\nuser = "1234"'))
    assert run(env, f"set -C; grep -rlD skip HUNTER2 /dev/.[!.]* #{'x' * 700}") == ("", 1)


def test_a_long_line_arrives_whole(env):
    assert run(env, f"set -a; y={'a' * 200_000}; echo ${{#y}}; unset y; env true") == (
        "200000\n",
        0,
    )


def test_any_text_arrives_whole(env):
    generator = random.Random(0)
    alphabet = [*map(chr, range(1, 256)), *"∀😀\\\\\\'\"%$!\n\n"]
    for _ in range(100):
        text = "".join(generator.choices(alphabet, k=generator.randrange(300)))
        # bash itself treats these two bytes specially in some versions.
        text = text.replace("\x01", "").replace("\x7f", "")
        output, _ = run(env, f"printf %s {shlex.quote(text)} | sha256sum")
        assert output.split()[0] == hashlib.sha256(text.encode()).hexdigest(), text


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("if then", "syntax error"),
        ('echo "open', "unexpected EOF"),
        ("echo $(", "unexpected EOF"),
        ("echo $(( 1 +", "unexpected EOF"),
        ("[[ a", "unexpected"),
        ("cat <<END\nno end", "here-document"),
        ("echo ${unset?gone}", "gone"),
    ],
)
def test_broken_syntax_gets_bashs_message(env, command, message):
    run(env, "x=ok")
    for _ in range(3):
        assert message in run(env, command)[0]
        assert run(env, "echo " + '"$(echo ' * 12 + "$x" + ')"' * 12) == ("ok\n", 0)
        for _ in range(10):
            assert run(env, "if [[ a == a ]]; then echo $(echo $x); fi") == ("ok\n", 0)


def test_a_lone_surrogate_can_be_sent_and_recorded(start, tmp_path):
    env = start(render_mode="ansi")
    result = env.step("echo a\ud800b")
    assert result[0].startswith("a\ufffd") and result[0].endswith("b\n")
    record = [*result, env.render()]
    (tmp_path / "record").write_text(json.dumps(record, ensure_ascii=False), "utf-8")
    assert json.loads((tmp_path / "record").read_text("utf-8")) == record


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("true", ""),
        (r"printf 'é\t∀\n'", "é\t∀\n"),
        (r"printf '\xff\0ok'", "\ufffdok"),
        (r"printf '\xe2\x88'; sleep .1; printf '\x80'", "∀"),
        (r"printf '\e[1;31mred\e[0m\e]0;title\a\r\n'", "red\n"),
        (r"printf '10%%\r50%%\r100%%\n'", "100%\n"),
        ("echo out; echo err >&2; echo tty >/dev/tty", "out\nerr\ntty\n"),
        ("echo a!b '!!'", "a!b !!\n"),
        ("echo a\0b", "ab\n"),
        ("set -x; : one; set +x", "+++ : one\n+++ set +x\n"),
    ],
)
def test_observations_are_plain_text(env, command, expected):
    output, _ = run(env, command)
    assert output == expected
    assert output in env.observation_space


def test_exit_codes_survive_a_noisy_background_job(env):
    run(env, "(while :; do echo x; sleep .001; done) &")
    for _ in range(200):
        output, code = run(env, "(exit 3)")
        assert code == 3 and set(output) <= {"x", "\n"}


def test_background_jobs_run_on_between_steps(env):
    run(env, "(sleep .2; seq 100000; touch /tmp/finished) &")
    time.sleep(1)
    wait_until(lambda: not descendants_named("seq 100000"))
    output, code = run(env, "wait; ls /tmp/finished")
    assert code == 0 and output.startswith("1\n2\n") and "\n100000\n" in output


def test_submit_works_amid_background_output(env):
    run(env, "while :; do printf .; done &")
    assert env.step(SUBMIT)[4]["outcome"] == "submitted"


def test_a_timeout_spares_a_server_started_in_a_substitution(start):
    env = start(command_timeout=1)
    run(env, "pid=$(sleep 777 >/dev/null & echo $!)")
    assert env.step("y=$(sleep 999)")[4]["timed_out"]
    assert run(env, "kill -0 $pid") == ("", 0)
    assert env.step("y=$(sleep 999 &)")[4]["timed_out"]
    assert run(env, "echo ${pid:+kept}") == ("kept\n", 0)


def test_a_timeout_works_with_bash_on_the_images_own_path(start, write_task):
    dockerfile = "FROM tmax-gym-starter\nRUN mv /usr/bin/bash /opt\nENV PATH=/opt:$PATH"
    env = start(write_task(dockerfile=dockerfile), command_timeout=1)
    assert env.step("sleep 9")[4]["timed_out"]
    assert run(env, "echo ok") == ("ok\n", 0)


def test_a_long_command_gets_past_a_flood(env):
    run(env, "yes &")
    assert run(env, f"y={'a' * 100_000}; kill %1; wait; exit_code=${{#y}}")[1] == 0
    assert run(env, "echo $exit_code")[0].endswith("100000\n")


@pytest.mark.parametrize(
    "command",
    [
        "PS1=; unset PROMPT_COMMAND; PATH=",
        "PS1='$ '; PS0=zero; PROMPT_COMMAND='echo prompt'",
        "exec >/dev/null",
        "exec 2>&- <&-",
        "exec 3>/tmp/a 9>/tmp/b 10>/tmp/c",
        "stty raw </dev/tty",
        "stty -icanon min 0 </dev/tty",
        "stty sane </dev/tty",
        "python3 -c 'import os; os.set_blocking(1, False)'",
        "IFS=x; TMOUT=1; sleep 1.2",
        "read() { :; }; eval() { :; }; printf() { :; }; alias source=false",
        "set -o vi",
        "set -o posix -o noclobber -o nounset",
        "trap 'echo bye' EXIT; trap '' INT",
        "rm /dev/null /dev/tty",
        "mkdir /tmp/gone; cd /tmp/gone; rmdir /tmp/gone; unset PWD",
        "exec bash",
        "kill -STOP $$",
        "kill -INT $$",
        "kill -INT 1; kill -TERM 1; kill -HUP 1; kill -QUIT 1",
        "pkill bash",
        "pkill -9 bash",
        "pkill python",
        "kill -9 -1",
        "kill -9 0",
    ],
)
def test_later_steps_work_after(env, command):
    run(env, command)
    for _ in range(3):
        assert run(env, "echo ok; (exit 5)") == ("ok\n", 5)


def test_a_shell_killed_between_steps_still_runs_the_next(env):
    run(env, "cd /tmp; (sleep .1; kill -9 $$) &")
    time.sleep(1)
    assert run(env, "pwd") == ("/tmp\n", 0)


@pytest.mark.parametrize(("command", "code"), [("cat", 0), ("python3", 0), ("read x", 1)])
def test_input_ends_at_once(env, command, code):
    assert run(env, command) == ("", code)


def test_there_is_no_pager(env):
    run(env, "cd /tmp; git init -q; git config user.name a; git config user.email a@b")
    run(env, "for n in {1..60}; do git commit -qm change-$n --allow-empty; done")
    output, code = run(env, "git log")
    assert code == 0 and output.count("change-") == 60


def test_a_silent_minute_is_no_timeout(start):
    assert run(start(), "sleep 70; echo ok") == ("ok\n", 0)


def test_a_background_job_does_not_hold_the_step(env):
    assert run(env, "sleep 600 & echo started") == ("started\n", 0)


@pytest.mark.parametrize(
    "command",
    [
        """sh -c 'trap "" INT TERM; echo hi; sleep 999'""",
        "echo hi; while :; do :; done",
        "echo hi; while :; do sleep 999; done",
        "echo hi; y=$(sleep 999)",
        "echo hi; timeout 999 sleep 999 | cat",
        "echo hi; sh -mc 'sleep 999 & wait'",
        "echo hi; wait",
        "echo hi; read y </dev/tty",
        "echo hi; f() { trap '' INT; sleep 999; }; f",
    ],
)
def test_a_timeout_ends_only_that_command(start, command):
    env = start(command_timeout=1)
    run(env, "cd /tmp; x=kept; sleep 777 &")
    output, _, ended, _, info = env.step(f"{command}; touch /rest\ntouch /rest")
    assert (output, ended, info["timed_out"], info["exit_code"]) == ("hi\n", False, True, 124)
    check = "pgrep -af '^sleep' | cut -d' ' -f2-; ls /rest 2>&-; echo $x$PWD"
    assert run(env, check) == ("sleep 777\nkept/tmp\n", 0)


@pytest.mark.parametrize("command", ["exec sleep 999", "trap '' {1..64}; while :; do :; done"])
def test_a_shell_that_ignores_the_timeout_is_replaced(start, command):
    env = start(command_timeout=1)
    info = env.step(command)[4]
    assert info["timed_out"] and info["shell_restarted"]
    assert run(env, "echo ok") == ("ok\n", 0)


@pytest.mark.parametrize("command", ["yes", "yes | tr -d '\\n'"])
def test_endless_output_is_cut_in_flat_memory(start, command):
    env = start(command_timeout=2, max_output_chars=100)
    tracemalloc.start()
    output, _, _, _, info = env.step(command)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert info["timed_out"] and peak < 2 << 20
    assert output.startswith("y") and "characters left out" in output and len(output) < 150
    assert run(env, "echo ok") == ("ok\n", 0)


@pytest.mark.parametrize("command", ["rm /usr/bin/bash; exit", "rm /usr/bin/bash; sleep 999"])
def test_destroying_the_shell_ends_the_episode_with_a_score(start, command):
    _, reward, terminated, truncated, info = start(command_timeout=1).step(command)
    assert (reward, terminated, truncated, info["outcome"]) == (0, True, False, "shell_lost")


def test_showing_the_submit_command_does_not_submit(env):
    assert run(env, f"echo '{SUBMIT}' >/tmp/s; cat /tmp/s") == (f"{SUBMIT}\n", 0)
    assert env.step("seq 9999; bash /tmp/s; seq 9999")[4]["outcome"] == "submitted"


def test_many_open_files_in_the_caller(start):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    descriptors = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
    try:
        env = start(command_timeout=1)
        assert run(env, f"y={'a' * 100_000}; echo ok") == ("ok\n", 0)
        assert env.step("sleep 9")[4]["timed_out"]
        assert env.step(f"touch /done; {SUBMIT}")[1] == 1
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


@pytest.mark.only_on("native")
def test_envs_get_more_descriptors_than_the_soft_limit_allows(python, write_task):
    script = """import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (24, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
from tmax_gym.envs.env import TerminalEnv
envs = [TerminalEnv(sys.argv[1]) for _ in range(12)]
print(*(env.reset() and env.step("printf x")[0] for env in envs), sep="")"""
    assert python(script, write_task()).communicate()[0] == "x" * 12 + "\n"
