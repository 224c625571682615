from pathlib import Path


def test_file_holds_the_greeting():
    assert Path("/app/hello.txt").read_text().splitlines() == ["Hello, world!"]
