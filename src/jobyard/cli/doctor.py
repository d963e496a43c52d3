"""`jobyard doctor` and `jobyard migrate`."""

from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from jobyard.cli.output import AsJson, print_json, text_of
from jobyard.cli.target import DEFAULT_TARGET, Target, check_current
from jobyard.client.diagnosis import examine_work
from jobyard.model.errors import ConfigurationError, StoreUnavailable
from jobyard.model.records import Finding
from jobyard.stores.contract import Store
from jobyard.stores.migrations import SCHEMA_VERSION, WAITING, StepProgress


def migrate(*, target: Target = DEFAULT_TARGET) -> None:
    """Create the store's schema, or bring it up to date."""
    store, console = target.connect().backend.store, Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
    hidden = not console.is_terminal
    bar = Progress(*columns, TimeElapsedColumn(), console=console, transient=True, disable=hidden)

    def show(step: StepProgress) -> None:
        if step is WAITING and hidden and not bar.tasks:
            print(f"It must {step.action}.", flush=True)
        if bar.tasks and bar.tasks[0].description != step.action:
            bar.remove_task(bar.tasks[0].id)
        task = bar.tasks[0].id if bar.tasks else bar.add_task(step.action, total=None)
        bar.update(task, completed=step.done, total=step.total)

    found = store.admin.version()
    with bar:
        version = store.admin.migrate(show)
    done = "unchanged" if found == version else f"migrated from {found}" if found else "created"
    where = f"The namespace {store.namespace} of {store.location}"
    print(text_of(f"{where} is at schema version {version} ({done})."))


def doctor(*, as_json: AsJson = False, target: Target = DEFAULT_TARGET) -> int:
    """Check the store, workers, broker and spool. Exits with 1 if there is anything to fix."""
    app = target.connect()
    findings = list(_examine_store(app.backend.store)) if app.settings.has_store else []
    if fallback := app.backend.fallback:
        findings += fallback.diagnose()
    if as_json:
        print_json(findings)
    else:
        for finding in findings:
            mark = "PROBLEM" if finding.fix else "ok"
            print(text_of(f"{mark:8} {finding.subject}: {finding.detail}"))
            if finding.fix:
                print(text_of(f"{'':8} Fix: {finding.fix}"))
    return int(any(finding.fix for finding in findings))


def _examine_store(store: Store) -> Iterator[Finding]:
    try:
        check_current(store)
        yield Finding("store", f"{store.location} answers")
        yield Finding("schema", f"version {SCHEMA_VERSION}, namespace {store.namespace}")
        yield from store.admin.diagnose()
        yield from examine_work(store)
    except StoreUnavailable as error:
        fix = "check that it is running, and the URL's host, port, path and credentials"
        yield Finding("store", str(error), fix)
    except ConfigurationError as error:
        yield Finding("store", str(error), "do as that says, or choose another store")
