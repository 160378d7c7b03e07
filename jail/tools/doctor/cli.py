"""`jail doctor`."""

import click

from jail.terminal import console
from jail.tools.doctor.checks import Finding, findings
from jail.tools.doctor.facts import examine


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one object.")
def doctor(as_json: bool) -> int:
    """Show what this host can enforce, with the fix for each gap. It applies none of them.

    Exits 0 if jails can run here and 1 if they cannot.
    """
    facts = examine()
    checks, works = findings(facts), bool(facts.enforced)
    if as_json:
        listed = [check._asdict() for check in checks]
        console.show_json({"ok": works, "checks": listed, "enforced": facts.enforced})
    else:
        _show(checks, works)
    return 0 if works else 1


def _show(checks: list[Finding], works: bool) -> None:
    width = max(len(check.id) for check in checks)
    for check in checks:
        console.show(f"{check.status:8} {check.id:{width}}  {check.found}")
        if check.lost:
            console.show(f"{'':8} lost: {check.lost}")
        for fix in check.fixes:
            console.show_lines(f"{'':8} fix:  " + fix.replace("\n", "\n" + " " * 15))
    gaps = sum(check.status == "gap" for check in checks)
    with_gaps = "1 gap" if gaps == 1 else f"{gaps or 'no'} gaps"
    console.show()
    console.show(f"Jails can run here, with {with_gaps}." if works else "Jails cannot run here.")
