"""Training files and pass rates, of runs that the tests write."""

import json

import pyarrow.parquet as pq
import pytest

from tmax_gym import SUBMIT, RunError, export, pass_rates, unsettled
from tmax_gym.runs.folder import Run
from tmax_gym.runs.records import new_record
from tmax_gym.tasks.entries import Entry
from tmax_gym.tasks.filters import matching

TURN = {"kept": 0, "prompt_ids": [1], "sampled_ids": [2], "logprobs": None}


def episode(task_id="a", command="ls", reward=1.0, **more):
    steps = [{"action": each, "observation": "", "exit_code": 0} for each in (command, SUBMIT)]
    given = {"reward": reward, "instruction": "Do.", "steps": steps, "outcome": "submitted"}
    return new_record(Entry(task_id, ""), 0) | given | {"agent_info": {"tokens": [TURN]}} | more


@pytest.fixture
def run(tmp_path):
    def run(*records, name="run"):
        with Run.open(tmp_path / name, {}, []) as opened:
            list(opened.records())
            opened.resume(drop_failed=False)
            for place, record in enumerate(records):
                opened.add(record | {"sample": len(records) - place})
        return tmp_path / name

    return run


def exported(run, kind="sft", **options):
    out = (run[0] if isinstance(run, list) else run).with_name("out.jsonl")
    result = export(run, kind, out, **options)
    rows = list(map(json.loads, out.read_bytes().splitlines())) if result.kept else []
    assert result.rows == len(rows)
    return rows, result.dropped


def commands(rows):
    return [row["messages"][2]["tool_calls"][0]["function"]["arguments"]["command"] for row in rows]


@pytest.mark.parametrize("odd", [{"reward": float("nan")}, {"reward": "1"}, {"outcome": {}}])
def test_an_odd_value_is_refused_by_every_reader_also_in_the_last_line(run, odd):
    folder = run(episode(**odd))
    for read in exported, pass_rates:
        with pytest.raises(RunError, match=f"has the {min(odd)}"):
            read(folder)


def test_only_sound_passes_are_kept_unless_asked_for(run):
    folder = run(
        episode(),
        episode("é"),
        episode(),
        episode(command="part", reward=0.5),
        episode(reward=None),
        episode(command="trick", final_info={"interference": ["ignored conftest.py"]}),
        episode(command="upload", uploaded_solution=True),
        episode(command="\ud800"),
        episode("b", benchmark=True),
    )
    rows, dropped = exported(folder)
    assert [(row["task_id"], row["benchmark"]) for row in rows] == [("a", False), ("é", False)]
    assert list(dropped.values()) == [1] * 7
    wide = {"min_reward": 0.5, "interference": True, "duplicates": True, "benchmarks": True}
    rows, dropped = exported(folder, **wide)
    assert commands(rows) == ["ls", "ls", "part", "trick", "ls", "ls"] and rows[4]["benchmark"]


def test_a_cap_takes_the_first_samples_or_the_shortest(run):
    folder = run(*(episode(command=each) for each in ("22", "1", "4444", "333")))
    assert commands(exported(folder, max_per_task=2)[0]) == ["333", "4444"]
    assert commands(exported(folder, max_per_task=2, shortest=True)[0]) == ["1", "22"]
    rows, dropped = exported(folder, shortest=True)
    assert commands(rows) == ["1"] and dropped == {"over the cap for their task": 3}


def test_commands_are_written_in_the_style_that_is_asked_for(run):
    [row], _ = exported(folder := run(episode()), style="fenced", prompts={"system_template": ""})
    contents = [
        "Do.",
        "```bash\nls\n```",
        "(no output)\n\n(exit_code=0)",
        f"```bash\n{SUBMIT}\n```",
    ]
    assert [message["content"] for message in row["messages"]] == contents and not row["tools"]
    with pytest.raises(ValueError, match="has sent commands"):
        exported(folder, style="terminus")
    [row], _ = exported(run(episode(reset_info={"mode": "keystrokes"}), name="keys"))
    assert json.loads(row["messages"][2]["content"])["commands"][0]["keystrokes"] == "ls"


def test_reasoning_in_a_replys_text_is_set_apart(run):
    replies = "Hm.\n</think>\n\nSo.", "<think>Hm.</think>So."
    messages = [{"role": "user", "content": "a </think> b"}]
    messages += [{"role": "assistant", "content": each} for each in replies]
    [row], _ = exported(
        run(episode(agent_info={"messages": messages, "tools": [], "malformed": []}))
    )
    apart = {"role": "assistant", "content": "So.", "reasoning_content": "Hm."}
    assert row["messages"] == [messages[0], apart, apart]


def test_groups_span_runs_and_leave_out_what_has_no_reward(run):
    first = run(episode(reward=0.1), episode("b"), episode(reward=None), episode(reward=0.1))
    second = run(episode("b", reward=0, agent_info={}), episode(reward=0.1), name="second")
    (a, b), dropped = exported([first, second, first], "rl")
    assert [each["advantage"] for each in a["episodes"]] == [0, 0, 0] and a["std_reward"] == 0
    assert (b["mean_reward"], b["std_reward"], len(b["episodes"])) == (0.5, 0.5, 1)
    assert b["episodes"][0]["sequences"][0]["logprobs"] is None
    assert dropped == {"without a reward": 1, "without token ids": 1}


@pytest.mark.parametrize("kind", ["sft", "rl"])
def test_parquet_holds_the_same(run, tmp_path, kind):
    export(folder := run(episode(), episode("b", "é")), kind, tmp_path / "new" / "out.PARQUET")
    rows = pq.read_table(tmp_path / "new" / "out.PARQUET").to_pylist()
    for row in rows:
        row |= {key: list(map(json.loads, row[key])) for key in row.keys() & {"messages", "tools"}}
    assert rows == exported(folder, kind)[0]


def test_a_run_that_was_edited_or_is_being_written(run):
    folder = run(episode(), episode("b"))
    expected, file = exported(folder), folder / "episodes.jsonl"
    records = [
        json.dumps(json.loads(line), sort_keys=True) for line in file.read_text().splitlines()
    ]
    file.write_text("\ufeff" + "\r\n\r\n".join([*records, json.dumps(episode("c"))[:99]]))
    assert exported(folder) == expected


def test_a_failed_export_loses_nothing(run, tmp_path):
    folder, out = run(episode(), episode("b"), episode("c")), tmp_path / "out.jsonl"
    out.write_text("earlier")
    with pytest.raises(ValueError, match="belongs to a run"):
        export(folder, "sft", folder / "episodes.jsonl")
    with pytest.raises(ValueError, match="no option shortest"):
        export(folder, "rl", out, shortest=True)
    with pytest.raises(ValueError, match="must end in"):
        export(folder, "rl", tmp_path / "out.csv")
    with pytest.raises(RunError, match="cannot write"):
        export(folder, "rl", out / "below.jsonl")
    a, b, c = (folder / "episodes.jsonl").read_text().splitlines(keepends=True)
    (folder / "episodes.jsonl").write_text(f"{a}{b[:99]}\n{c}")
    with pytest.raises(RunError, match="is damaged"):
        export(folder, "sft", out)
    assert out.read_text() == "earlier" and {p.name for p in tmp_path.iterdir()} == {
        "run",
        out.name,
    }


def test_settled_tasks_can_be_skipped(run):
    rewards = {"always": [1] * 4, "never": [0] * 4, "mixed": [0, 1, 0, 0], "few": [0, *[None] * 3]}
    folder = run(*(episode(name, reward=each) for name, some in rewards.items() for each in some))
    rates = pass_rates(folder)
    assert (rates["mixed"].pass_rate, rates["few"].scored) == (0.25, 1)
    entries = [Entry(name, "") for name in (*rewards, "new")]
    assert [entry.id for entry in matching(entries, unsettled(folder))] == ["mixed", "few", "new"]
