"""What `jail audit show --since` and `--until` read, also if the clock has stepped backwards."""

import json
import os
from pathlib import Path
from unittest import mock

import pytest

from jail import places
from jail.features.audit.cli.commands import show
from jail.features.audit.storage import log, reading


def write_log(*files):
    """Each file is a list of its records' years. The last is the current file."""
    os.makedirs(folder := log.directory(places.state_dir()))
    seq = 0
    for number, years in enumerate(files, 1):
        lines = []
        for year in years:
            fields = log.fields(
                version=1, seq=(seq := seq + 1), time=f"{year}-06-01T00:00:00.000000Z"
            )
            lines.append(f'{{{fields},"target":"{"x" * 4000}"}}\n')
        name = log.CURRENT if number == len(files) else f"audit-{seq:012}.jsonl"
        Path(folder, name).write_text("".join(lines))


def years_in(output):
    return [int(json.loads(line)["time"][:4]) for line in output.splitlines()]


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.parametrize("follow", [False, True])
def test_old_files_are_not_read(follow, capfd):
    write_log([2001] * 1000, [2002] * 1000, [2003] * 1000, [2003, 2004], [2005])
    before = bytes_read()
    show.callback(as_json=True, follow=follow, since="2004", until="2006")
    assert bytes_read() - before < 2_000_000  # Of 12 MB.
    assert years_in(capfd.readouterr().out) == [2004, 2005]


def test_only_lines_of_the_right_time_are_parsed(monkeypatch, capfd):
    write_log([2001] * 100 + [2002])
    monkeypatch.setattr(reading, "parsed", mock.Mock(wraps=reading.parsed))
    show.callback(as_json=True, follow=False, since="2002")
    assert years_in(capfd.readouterr().out) == [2002] and reading.parsed.call_count == 1


@pytest.mark.parametrize("follow", [[], ["--follow"]])
@pytest.mark.parametrize(
    "files",
    [
        [[2001, 2005], [2002, 2003], [2003]],
        [[2001, 2005, *[1999] * 100], [2002]],
        [[2001, *[2002] * 100, 2005, 2003], [2003]],
        [[2001, 2005, *[2002] * 100]],
        [[2008, 2005, *[2007] * 100], [2009]],
    ],
    ids=["between files", "far back", "near the end", "in the current file", "from after --until"],
)
def test_a_step_backwards_hides_no_record(cli, files, follow):
    write_log(*files)
    done = cli("audit", "show", "--json", "--since", "2004-01-01", "--until", "2006-01-01", *follow)
    assert years_in(done.stdout) == [2005] and not done.stderr
