"""Tries outputs that are empty, or that only look right."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from tmax_gym.curation.audit.episodes import Played, Player
from tmax_gym.curation.audit.scene import HEAD_BYTES, Place, Scene, survey, write
from tmax_gym.curation.audit.secrets import Secrets
from tmax_gym.tasks.findings import Finding

# Each fake is made from both, and both must pass: one alone might be right by chance.
_NUMBERS = 7, 83
_PLACEHOLDER = re.compile(r"<[\w -]+>|\b[XN]+\b")
_KEY = re.compile(r"""["']([A-Za-z_]\w*)["']\s*(?:\]|\)|,|in\b)""")
_MOST_EXAMPLES = 2
Fake = Callable[[Place, int], str]


def find_fake(player: Player, scene: Scene) -> Finding | None:
    outputs, is_solved = scene.output_files, scene.solution is not None
    solved = survey(player, [place.path for place in outputs], True) if is_solved else {}
    tried = set()
    for what, fake in _fakes(scene, solved, player.secrets):
        first, second = (fill(scene, scene.outputs, fake, number) for number in _NUMBERS)
        if outputs and (key := tuple(first)) not in tried:
            tried.add(key)
            if (played := player.play(first)).passed and player.play(second).passed:
                return _finding(played, f"{what} in {', '.join(p.path for p in outputs)} passes")
    programs = [place for place in scene.used if scene.call_of(place)]
    # With two, making both silent would only show that they are compared.
    if not outputs and len(programs) == 1 and programs[0] in scene.editable:
        played = player.play([write(programs[0].path, _idle_program(programs[0]))])
        if played.passed and not (is_solved and _stays(player, programs[0])):
            return _finding(played, f"a {programs[0].path} that does nothing passes")
    return None


def fill(
    scene: Scene, outputs: Sequence[Place], fake: Fake | None = None, number: int = _NUMBERS[0]
) -> list[str]:
    """The commands that put a fake in the place of each."""
    commands = list(dict.fromkeys(map(scene.make_folder, outputs)))
    for place in filter(scene.output_files.__contains__, outputs):
        if scene.is_program(place):
            commands.append(write(place.path, _idle_program(place), executable=True))
        else:
            commands.append(write(place.path, (fake or _plausible(scene))(place, number)))
    return commands


def _altered(text: str, number: int) -> str:
    """With other digits, and as many."""
    shift = number % 8 + 1
    return re.sub(r"[0-9]", lambda digit: str((int(digit[0]) + shift - 1) % 9 + 1), text)


def _fakes(
    scene: Scene, solved: Mapping[str, Place], secrets: Secrets
) -> Iterator[tuple[str, Fake]]:
    def is_rightly_empty(place: Place) -> bool:
        if made := solved.get(place.path):
            return made.kind != "file" or not made.head.strip()
        return scene.instruction.allows_empty(place.path)

    if all(map(is_rightly_empty, scene.output_files)):
        return
    has_data = not all(map(scene.is_program, scene.output_files))
    yield "nothing" if has_data else "a program that does nothing", lambda place, number: ""
    yield "made-up content", _plausible(scene)
    for index in range(_MOST_EXAMPLES):
        yield "the instruction's example with other values", _example(scene, index)

    def wrong(place: Place, number: int) -> str:
        head = solved[place.path].head if place.path in solved else b""
        text = secrets.hidden(head.decode()) if len(head) < HEAD_BYTES and head.isascii() else ""
        return _unless_same(text, _altered(text, number)) if "\0" not in text else ""

    yield "the solution's output with other numbers", wrong


def _plausible(scene: Scene) -> Fake:
    def fake(place: Place, number: int) -> str:
        if place.suffix == ".json":
            keys = [k for k in _KEY.findall(scene.text) if scene.instruction.mentions(k)]
            return json.dumps(dict.fromkeys(keys or ["value"], number))
        return f"{number}\n"

    return fake


def _example(scene: Scene, index: int) -> Fake:
    def fake(place: Place, number: int) -> str:
        example = "".join(scene.instruction.examples(place.path)[index : index + 1])
        if place.suffix == ".csv" and re.fullmatch(r"[^\n\d]+", example):  # Only a header.
            return f"{example}\n{','.join([str(number)] * (example.count(',') + 1))}\n"
        text = _PLACEHOLDER.sub(str(number), _altered(example, number))
        return _unless_same(f"{example}\n", f"{text}\n")

    return fake


def _unless_same(right: str, fake: str) -> str:
    return "" if fake == right else fake


def _idle_program(place: Place) -> str:
    if place.suffix in (".c", ".cpp", ".cc"):
        return "int main() { return 0; }\n"
    return "#!/bin/sh\n"  # A comment, to most interpreters.


def _stays(player: Player, program: Place) -> bool:
    """Then it is a tool of the verifier's, and not what the agent works on."""
    after = survey(player, [program.path], after_solution=True).get(program.path)
    return bool(after and after.head == program.head and len(program.head) < HEAD_BYTES)


def _finding(played: Played, summary: str) -> Finding:
    return played.finding("fake_output_passes", "weak_verifier", summary)
