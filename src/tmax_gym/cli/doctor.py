from dataclasses import asdict

import typer

from tmax_gym.cli.options import Backend, BackendOption, Json
from tmax_gym.cli.printing import print_json, say


def doctor(backend: BackendOption = Backend.auto, as_json: Json = False) -> None:
    """Show what this machine can do, and the fix for what it cannot."""
    from tmax_gym.doctor import examine

    findings = []
    for finding in examine(backend.value):
        findings.append(finding)
        if not as_json:
            say(f"{finding.status:8}{finding.topic:12}{finding.detail}")
            if finding.fix:
                say(f"{'':8}{'  fix':12}{finding.fix}")
    if as_json:
        print_json([asdict(finding) for finding in findings])
    raise typer.Exit(findings[-1].status == "failed")
