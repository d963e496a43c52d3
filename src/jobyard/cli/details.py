"""One job, as `jobyard jobs show` prints it."""

from collections.abc import Iterator
from typing import Any

from msgspec import json, to_builtins

from jobyard.cli.output import print_json, print_listing, print_table, text_of
from jobyard.client import results
from jobyard.client.reasons import why_not_running
from jobyard.client.steps import signals_of, steps_of
from jobyard.model.fields import StoredJob
from jobyard.model.info import info_of
from jobyard.model.names import storable
from jobyard.model.states import Kind, State
from jobyard.model.steps import SignalInfo, StepInfo, StepKind
from jobyard.model.values.text import plain_json
from jobyard.stores.contract import Store

_ROWS_SHOWN = 50
_CHARACTERS_SHOWN = 100
_MEMBERS_SHOWN = 50
_LEVELS_SHOWN = 30


def print_job(store: Store, record: StoredJob, *, as_json: bool) -> None:
    job, result = info_of(record), results.result_json(store, record)
    steps, signals = steps_of(store, record), signals_of(store, record)
    awaited = steps[-1] if steps and record.is_waiting else None
    reasons = why_not_running(store, record)
    if as_json:
        children = [member.id for member in results.members(store, record)]
        more = {"result": json.decode(result), "children": children}
        more |= {"steps": steps, "waits_in": awaited, "signals": signals, "reasons": reasons}
        print_json(to_builtins(job) | more)
        return
    fields: dict[str, Any] = {name: getattr(job, name) for name in job.__struct_fields__}
    fields |= {"params": plain_json(record.args), "errors": None}
    if progress := job.progress:
        count = " of ".join(str(n) for n in progress[:2] if n is not None)
        fields["progress"] = f"{count}: {progress.message}" if progress.message else count
    fields["result"] = result if job.state is State.COMPLETED else None
    print_table([name, value] for name, value in fields.items() if value)
    for reason in reasons:
        until = f", until {text_of(reason.until)}" if reason.until else ""
        other = f" ({reason.job})" if reason.job else ""
        print(text_of(f"Not running: {reason.text}{other}{until}"))
    for number, error in enumerate(job.errors, 1):
        print(f"\nError {number}, {text_of(error.at)}: {text_of(f'{error.type}: {error.message}')}")
        for line in error.traceback.rstrip().split("\n"):
            print(f"  {text_of(line)}".rstrip())
    _print_steps(steps, awaited)
    _print_signals(signals)
    if record.size:
        print(f"\n{_node(record)}", *_tree(store, record, ""), sep="\n")


def _node(record: StoredJob) -> str:
    return text_of(f"{record.task}  {record.state}  {record.id}")


def _tree(store: Store, flow: StoredJob, indent: str) -> Iterator[str]:
    """Draw a flow's members. A wide flow shows its first ones, and as many again that failed."""
    shown: list[StoredJob] = []
    for member in results.members(store, flow) if len(indent) < 4 * _LEVELS_SHOWN else ():
        room = _MEMBERS_SHOWN * (2 if member.state is State.FAILED else 1)
        is_awaited = flow.kind is Kind.CALLER and member.position == flow.first_member
        if len(shown) < room or is_awaited:
            shown.append(member)
    for member in shown:
        last = member is shown[-1] and len(shown) == flow.size
        yield f"{indent}{'└── ' if last else '├── '}{_node(member)}"
        yield from _tree(store, member, indent + ("    " if last else "│   "))
    if len(shown) < flow.size:
        yield f"{indent}└── and {flow.size - len(shown):,} more"


def _print_steps(steps: list[StepInfo], awaited: StepInfo | None) -> None:
    def row(step: StepInfo) -> dict[str, object]:
        finished = "waiting" if step is awaited else step.finished_at
        shown = {"name": step.name, "kind": step.kind, "started": step.started_at}
        return dict(shown, finished=finished, result=_outcome(step))

    if steps:
        _print_heading("Steps", len(steps), "last")
        print_listing(steps[-_ROWS_SHOWN:], False, row, "")


def _print_signals(signals: list[SignalInfo]) -> None:
    def row(signal: SignalInfo) -> dict[str, object]:
        return {"topic": signal.topic, "sent": signal.sent_at, "value": _short_json(signal.value)}

    if signals:
        _print_heading("Unread signals", len(signals), "first")
        print_listing(signals[:_ROWS_SHOWN], False, row, "")


def _print_heading(title: str, count: int, end: str) -> None:
    cut = f" (the {end} {_ROWS_SHOWN} of {count:,}; --json has all)" if count > _ROWS_SHOWN else ""
    print(f"\n{title}{cut}:")


def _outcome(step: StepInfo) -> str:
    """How the step ended, or else what would end it."""
    if step.error:
        return storable(f"{step.error.type}: {step.error.message}", _CHARACTERS_SHOWN)
    if step.finished_at:
        return "" if step.kind is StepKind.SLEEP else _short_json(step.result)
    if step.job:
        return f"for job {step.job}"
    topic = "" if step.topic is None else f"for a signal on {step.topic!r} "
    return topic + (f"until {text_of(step.until)}" if step.until else "")


def _short_json(value: Any) -> str:
    return storable(json.encode(value).decode(), _CHARACTERS_SHOWN)
