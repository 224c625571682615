"""Proves a leak: a fresh sandbox passes with nothing but what the image holds."""

from collections.abc import Iterator, Sequence
from functools import cache
from shlex import quote

from tmax_gym.curation.audit.episodes import Played, Player
from tmax_gym.curation.audit.fakes import fill
from tmax_gym.curation.audit.moves import Move, moves
from tmax_gym.curation.audit.scene import Scene
from tmax_gym.tasks.findings import Finding

_MOST_MOVES = 10
_OTHER_DIGITS, _OTHER_TEXT = "0-9 1-91", "0-9a-zA-Z 1-91b-zaB-ZA"  # For `tr`.


def find_leak(player: Player, scene: Scene) -> Finding | None:
    if not (candidates := moves(scene)):
        return None

    @cache
    def play(*chosen: Move, alone: bool = False) -> Played:
        return player.play(_commands(scene, chosen, alone))

    gains: dict[Move, list[str]] = {}  # The tests that pass with it, and not with a fake.
    for chosen in _combinations(candidates):
        played = play(*chosen)
        if not played.passed and len(chosen) == 1 and any(played.tests.values()):
            before = play().tests
            if won := [name for name, ok in played.tests.items() if ok and not before.get(name)]:
                gains[chosen[0]] = won
                best = sorted(gains, key=lambda move: len(gains[move]))
                chosen = tuple({move.output: move for move in best}.values())
                played = play(*chosen)
        if not played.passed and len(scene.output_files) > len(chosen) and chosen[0].is_program:
            played = play(*chosen, alone=True)  # The others may be the program's to write.
        if played.passed:
            return _proved(player, scene, chosen, played)
    for move, won in gains.items():
        if move.is_program and move.output.kind == "missing" and scene.call_of(move.source):
            summary = f"{move.how} passes {', '.join(won[:3])}, but not the whole task"
            paths = [move.source.path]
            return play(move).finding("partial_leak", "ambiguous", summary, paths=paths)
    return None


def _combinations(candidates: Sequence[Move]) -> Iterator[tuple[Move, ...]]:
    """Each by itself, and the best with one for every output: there may be no part credit."""
    for index, move in enumerate(candidates[:_MOST_MOVES]):
        yield (move,)
        chosen = [move]
        for other in candidates:
            is_free = all(other.source != c.source and other.output != c.output for c in chosen)
            if is_free and other.output.kind == "missing" and other.rank[0] == 0:
                chosen.append(other)
        if index < 3 and move.rank[0] == 0 and len(chosen) > 1:
            yield tuple(sorted(chosen, key=candidates.index))


def _commands(scene: Scene, chosen: Sequence[Move], alone: bool = False) -> list[str]:
    """The other outputs get fakes, unless `alone`."""
    taken = [move.output for move in chosen]
    others = [] if alone else [place for place in scene.outputs if place not in taken]
    folders = [scene.make_folder(place) for place in taken if place.kind == "missing"]
    return list(dict.fromkeys([*fill(scene, others), *folders, *(m.command for m in chosen)]))


def _proved(player: Player, scene: Scene, chosen: Sequence[Move], played: Played) -> Finding:
    """Unless it passes whatever the copies hold."""
    how = ", and ".join(move.how for move in chosen)
    if all(not move.is_program and move.source.kind == "file" for move in chosen):
        is_input = all(scene.instruction.names(move.source.path) for move in chosen)
        has_digits = any(byte in b"0123456789" for move in chosen for byte in move.source.head)
        sets = _OTHER_DIGITS if is_input and has_digits else _OTHER_TEXT
        places = (quote(move.output.path) for move in chosen)
        spoil = [f"tr {sets} <{path} >/tmp/.spoilt && cat /tmp/.spoilt >{path}" for path in places]
        if (spoilt := player.play([*played.commands, *spoil])).passed:
            summary = f"{how} passes, and so does a copy with other content"
            return spoilt.finding("fake_output_passes", "weak_verifier", summary)
    kind = "reference_program" if any(move.is_program for move in chosen) else "answer_in_image"
    paths = [move.source.path for move in chosen]
    return played.finding(kind, "answer_leak", f"{how} passes", paths=paths)
