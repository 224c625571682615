import pytest

from tmax_gym import SUBMIT, UnsupportedTaskError
from tmax_gym.host.ids import available_ids

TWO_USERS = """FROM tmax-gym-starter
RUN echo worker:x:1000:1000::/home/worker:/bin/bash >>/etc/passwd \\
 && echo staff:x:50:worker >>/etc/group && mkdir /home/worker && chown 1000:1000 /home/worker
USER worker"""


def test_a_task_with_a_second_user_runs_or_is_refused(start, write_task):
    test = "id -un; stat -c %U /home/worker/mine; echo 1 >/logs/verifier/reward.txt"
    for verifier in ("root", "worker"):
        task = write_task(dockerfile=TWO_USERS, test=test, toml=f"[verifier]\nuser = '{verifier}'")
        if available_ids().mode == "single":
            with pytest.raises(UnsupportedTaskError, match="second user id"):
                start(task)
            continue
        env = start(task, command_timeout=1)
        assert env.step("id -G; touch ~/mine; touch /etc/x 2>&- || echo no")[0] == "1000 50\nno\n"
        assert env.step("sleep 9")[4]["timed_out"]
        assert env.step(SUBMIT)[4]["verifier_log"] == f"{verifier}\nworker\n"
