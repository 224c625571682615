"""Accept any valid schedule. The requests come from a copy that the agent cannot edit."""

import json
import re
from itertools import pairwise
from pathlib import Path

import pytest

REQUESTS = json.loads(Path(__file__).with_name("requests.json").read_text())
ROOMS, TEAMS, MEETINGS = REQUESTS["rooms"], REQUESTS["teams"], REQUESTS["meetings"]


@pytest.fixture
def schedule():
    return json.loads(Path("/app/schedule.json").read_text())


def minute(clock):
    return int(clock[:2]) * 60 + int(clock[3:])


def span(schedule, name):
    start = minute(schedule[name]["start"])
    return start, start + MEETINGS[name]["minutes"]


def test_exactly_the_requested_meetings_are_scheduled(schedule):
    assert schedule.keys() == MEETINGS.keys()


@pytest.mark.parametrize("name", MEETINGS)
def test_meeting_is_at_an_allowed_time(schedule, name):
    assert re.fullmatch(r"[0-2][0-9]:[03]0", schedule[name]["start"])
    start, end = span(schedule, name)
    opens, closes = REQUESTS["day"]
    assert minute(opens) <= start
    assert end <= minute(closes)
    assert end <= minute(MEETINGS[name].get("ends_by", closes))
    for earlier in MEETINGS[name].get("after", []):
        assert span(schedule, earlier)[1] <= start


@pytest.mark.parametrize("name", MEETINGS)
def test_room_seats_everyone(schedule, name):
    people = sum(TEAMS[team]["people"] for team in MEETINGS[name]["teams"])
    assert ROOMS[schedule[name]["room"]]["seats"] >= people


@pytest.mark.parametrize("who", [*ROOMS, *TEAMS])
def test_no_double_booking(schedule, who):
    spans = [(minute(start), minute(end)) for start, end in (ROOMS | TEAMS)[who]["busy"]]
    for name, meeting in MEETINGS.items():
        if who in [schedule[name]["room"], *meeting["teams"]]:
            spans.append(span(schedule, name))
    for (_, end), (next_start, _) in pairwise(sorted(spans)):
        assert end <= next_start
