"""The audit report: one HTML page that needs nothing else, made in bounded memory."""

import base64
import collections
import datetime
import hashlib
import html
import os
import string
from collections.abc import Iterator

from jail.features.audit.storage.reading import Chain, Filter, Reader, Record
from jail.text import printable

MOST_ROWS, MOST_ALERTS, MOST_BARS = 3000, 1000, 120
_LANES = {"command": "Commands", "request": "Requests", "alert": "Alerts"}
_DETAILS = ("rule", "hint", "exit_code", "duration", "cwd", "stdout", "stderr", "id", "stage")
_LEFT, _WIDTH, _LANE = 90, 1000, 46


def _text(value: object) -> str:
    return html.escape(printable(str(value), keep="\n\t"))


def _clock(seconds: int) -> str:
    return f"{datetime.datetime.fromtimestamp(seconds, datetime.UTC):%Y-%m-%d %H:%M:%S}"


class _Timeline:
    """Counts by lane and span of time. The span doubles whenever there would be too many."""

    def __init__(self) -> None:
        self.span, self.counts = 1, collections.Counter[tuple[str, int]]()
        self._first = self._last = 0

    def add(self, lane: str, record: Record) -> None:
        try:
            at = int(datetime.datetime.fromisoformat(str(record.get("time"))).timestamp())
        except (ValueError, OverflowError):
            return
        self._first, self._last = min(at, self._first or at), max(at, self._last)
        while (self._last - self._first) // self.span >= MOST_BARS:
            merged = collections.Counter[tuple[str, int]]()
            for (name, bar), count in self.counts.items():
                merged[name, bar // 2] += count
            self.span, self.counts = self.span * 2, merged
        self.counts[lane, at // self.span] += 1

    def svg(self) -> Iterator[str]:
        start = self._first // self.span
        bars = max(self._last // self.span - start + 1, 30)
        width = (_WIDTH - _LEFT) / bars
        for row, (lane, label) in enumerate(_LANES.items(), 1):
            own = {bar: n for (name, bar), n in self.counts.items() if name == lane}
            floor = row * _LANE
            yield f'<text y="{floor - 4}">{label}</text><path d="M{_LEFT} {floor}H{_WIDTH}"/>'
            for bar, count in own.items():
                height = max(3, (_LANE - 10) * count / max(own.values()))
                place = f'x="{_LEFT + (bar - start) * width:.1f}" y="{floor - height:.1f}"'
                size = f'width="{max(1, width - 1):.1f}" height="{height:.1f}"'
                title = f"<title>{count} in {self.span} s from {_clock(bar * self.span)}</title>"
                yield f'<rect class="{lane}" {place} {size}>{title}</rect>'
        if self.counts:
            base, end = len(_LANES) * _LANE + 18, _clock((start + bars) * self.span)
            yield f'<text x="{_LEFT}" y="{base}">{_clock(start * self.span)}</text>'
            yield f'<text x="{_WIDTH}" y="{base}" text-anchor="end">{end} UTC</text>'


def _row(record: Record) -> str:
    cells = [str(record.get("time"))[:19].replace("T", " ")]
    cells += (record.get(key) or "" for key in ("agent_id", "task_id", "action", "risk", "outcome"))
    target = f"<code>{_text(str(record.get('target'))[:2000])}</code>"
    details = (
        f"{key}: {str(record[key])[:1000]}" for key in _DETAILS if record.get(key) not in (None, "")
    )
    if more := _text("\n".join(details)):
        target = f"<details><summary>{target}</summary><pre>{more}</pre></details>"
    columns = "".join(f"<td>{_text(str(cell)[:200])}</td>" for cell in cells)
    return f'<tr data-risk="{_text(record.get("risk"))}">{columns}<td>{target}</td></tr>'


def _shortened(record: Record) -> Record:
    return {key: value[:2000] if isinstance(value, str) else value for key, value in record.items()}


def _lanes_of(record: Record) -> Iterator[str]:
    if record.get("action") == "command":
        yield "command"
    if record.get("action") == "network":
        yield "request"
    if record.get("risk") == "high":
        yield "alert"


def render(reader: Reader, wanted: Filter) -> str:
    chain, timeline, totals = Chain(reader.head), _Timeline(), collections.Counter[str]()
    latest = collections.deque[Record](maxlen=MOST_ROWS)
    alerts = collections.deque[Record](maxlen=MOST_ALERTS)
    for line in reader.lines():
        chain.feed(line)
        if (record := line.record) and wanted.accepts(record):
            for lane in _lanes_of(record):
                timeline.add(lane, record)
                totals[lane] += 1
            totals["records"] += 1
            if record.get("outcome") == "refused":
                totals["refusals"] += 1
            kept = alerts if record.get("risk") == "high" else latest
            kept.append(_shortened(record) if len(line.raw) > 4096 else record)
    chain.finish()
    rows = sorted([*latest, *alerts], key=lambda record: record["seq"], reverse=True)
    with open(os.path.join(os.path.dirname(__file__), "page.html"), encoding="utf-8") as file:
        template = file.read()
    script = template.partition("<script>")[2].partition("</script>")[0]
    left_out = ""
    if len(rows) < totals["records"]:
        left_out = (
            f"Of {totals['records']:,} records, these are the latest; narrow the report with "
            "--since, --agent-id or --task-id."
        )
    return string.Template(template).substitute(
        {name: f"{totals[name]:,}" for name in (*_LANES, "records", "refusals")},
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        chain_class="broken" if chain.problems else "intact",
        chain=_text("; ".join(chain.problems[:5]) or "The hash chain is intact."),
        timeline="".join(timeline.svg()),
        left_out=left_out,
        rows="\n".join(map(_row, rows)),
    )
