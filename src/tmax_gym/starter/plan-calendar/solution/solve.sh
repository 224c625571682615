#!/bin/bash
python3 - > schedule.json <<'EOF'
import json
from graphlib import TopologicalSorter

with open("requests.json") as file:
    requests = json.load(file)
rooms, teams, meetings = requests["rooms"], requests["teams"], requests["meetings"]


def minute(clock):
    return int(clock[:2]) * 60 + int(clock[3:])


def search(names, taken, ends):
    """Place the first meeting wherever it fits, and backtrack if the others then do not."""
    if not names:
        return {}
    name, meeting = names[0], meetings[names[0]]
    opens, closes = map(minute, requests["day"])
    earliest = max([opens] + [ends[other] for other in meeting.get("after", [])])
    latest = min(closes, minute(meeting.get("ends_by", "24:00"))) - meeting["minutes"]
    people = sum(teams[team]["people"] for team in meeting["teams"])
    for start in range(earliest, latest + 1, 30):
        end = start + meeting["minutes"]
        for room in rooms:
            needed = {(who, t) for who in [room, *meeting["teams"]] for t in range(start, end, 30)}
            if rooms[room]["seats"] < people or needed & taken:
                continue
            rest = search(names[1:], taken | needed, ends | {name: end})
            if rest is not None:
                return {name: {"start": f"{start // 60:02}:{start % 60:02}", "room": room}} | rest
    return None


busy = {
    (who, t)
    for who, details in (rooms | teams).items()
    for start, end in details["busy"]
    for t in range(minute(start), minute(end), 30)
}
order = TopologicalSorter({name: meeting.get("after", []) for name, meeting in meetings.items()})
print(json.dumps(search(list(order.static_order()), busy, {}), indent=2))
EOF
