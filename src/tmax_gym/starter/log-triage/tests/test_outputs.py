from pathlib import Path

EXPECTED = {
    "server_errors": "129",
    "first_error": "r53c77464",
    "worst_path": "/checkout",
    "noisiest_client": "192.0.2.24",
}


def test_answers_are_correct():
    lines = Path("/app/triage.txt").read_text().splitlines()
    answers = [tuple(part.strip() for part in line.split("=")) for line in lines if line.strip()]
    assert sorted(answers) == sorted(EXPECTED.items())
