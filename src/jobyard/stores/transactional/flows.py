"""How a flow walks over its children, in bounded steps.

A flow whose walk is cut short keeps its cursor and gets a `wake_at`, so the sweep carries on.
"""

from jobyard.model import failures
from jobyard.model.states import FINAL, Kind, Verdict
from jobyard.stores.contract import STEP
from jobyard.stores.transactional.lifecycle import Lifecycle, is_retryable
from jobyard.stores.transactional.rows import (
    BLOCKED,
    CANCELLED,
    CANCELLING,
    COMPLETED,
    DORMANT,
    REMOVE,
    REVIVING,
    SCHEDULED,
    STARTING,
    Flow,
    Row,
)
from jobyard.stores.transactional.tables import Prunable


class Cascade(Lifecycle):
    _budget = STEP
    cut_short = False

    def conclude(self) -> None:
        """Work through all that the moves so far have set off, and write it."""
        self.propagate()
        self.admit()
        self.close()

    def propagate(self) -> None:
        while self.ended_members or self.flows_to_advance or self.follow_ups:
            if self.ended_members:
                self._tell_parents()
            elif self.flows_to_advance:
                self._advance(self.flows_to_advance.pop(next(iter(self.flows_to_advance))))
            else:
                jobs, self.follow_ups = self.follow_ups, []
                self.insert(self.unstored(jobs)[1])

    def _tell_parents(self) -> None:
        ended, self.ended_members = self.ended_members, []
        parents = self.load(list({row.parent for row in ended if row.parent}))
        for row in ended:
            flow = self.flow(parents[row.parent or ""])
            flow.pending -= 1
            flow.failures += row.state != COMPLETED
            flow.holds_cause |= row.parent in self.flows_with_causes
        self.flows_to_advance |= parents

    def _advance(self, row: Row) -> None:
        if row.state in FINAL:
            return
        if self._budget <= 0:
            self.cut_short = True
            self.change(row, wake_at=self.now)
            return
        self._budget -= 1
        flow = self.flow(row)
        underway = row.state == BLOCKED and row.gate != DORMANT
        if flow.phase == STARTING and not underway:
            walk_on = False
        elif flow.phase != REVIVING and flow.pending == 0:
            self._end_flow(row, flow)
            return
        elif flow.phase == STARTING and flow.kind is not Kind.PARALLEL:
            walk_on = self._step_pipeline(row, flow)
        else:
            walk_on = self._walk(row, flow)
        if walk_on:
            self.flows_to_advance[row.id] = row
        else:
            self.change(row, wake_at=row.due_at if row.state == SCHEDULED else None)

    def _end_flow(self, row: Row, flow: Flow) -> None:
        if row.stop:
            self.end(row, CANCELLED)
        elif flow.failures > flow.max_failures:
            self.fail(row, failures.FLOW_FAILED)
        else:
            self.end(row, COMPLETED)

    def _step_pipeline(self, row: Row, flow: Flow) -> bool:
        for step in self.adopt(self.tables.child_rows(row.id, flow.cursor, 2)):
            if is_retryable(step):
                flow.phase = CANCELLING
                return True
            if step.state != COMPLETED:
                if step.gate == DORMANT:
                    self.start(step)
                return False
            flow.cursor += 1
        return flow.cursor < flow.size

    def _walk(self, row: Row, flow: Flow) -> bool:
        if flow.cursor >= flow.size:
            if flow.phase != REVIVING:
                return False
            flow.phase, flow.cursor = STARTING, 0
            return True
        children = self.adopt(self.tables.child_rows(row.id, flow.cursor, STEP))
        self._budget -= len(children)
        for child in children:
            if flow.phase == REVIVING:
                if is_retryable(child):
                    self.revive(child)
            elif child.state in FINAL:
                continue
            elif flow.phase == CANCELLING:
                self.cancel(child)
            elif child.gate == DORMANT:
                self.start(child)
        flow.cursor = min(flow.size, flow.cursor + STEP)
        return True

    def retry(self, row: Row) -> Verdict:
        """Revive a job, and each flow above it that ended."""
        if not is_retryable(row):
            return Verdict.WRONG_STATE
        ended, above = [row], self.parent_of(row)
        while above and is_retryable(above):
            ended.append(above)
            above = self.parent_of(above)
        top = ended[-1]
        if top.stop == REMOVE:
            return Verdict.NOT_FOUND
        if above and (above.state == COMPLETED or self.flow(above).phase == CANCELLING):
            return Verdict.CONFLICT
        if top.unique_key is not None:
            self.flush()
            if self.tables.key_holders([top.unique_key]):
                return Verdict.CONFLICT
        # From the top, so that each job finds its parent already open.
        for job in reversed(ended):
            # The other failures of a parallel are left for their own retries.
            self.revive(job, members=job is row or self.flow(job).kind is not Kind.PARALLEL)
        return Verdict.OK

    def purge(self, jobs: list[Prunable]) -> list[Prunable]:
        """Delete finished jobs with their members, and return what is left for another step.

        Members go before their flow, so that a new job that reuses its id inherits none.
        """
        self.flush()
        doomed = [job for job in jobs if job.flow_id is None]
        flows = [job for job in jobs if job.flow_id is not None]
        while flows and self._budget > 0:
            flow = flows.pop()
            children = self.tables.child_rows(flow.flow_id or "", 0, STEP)
            self._budget -= 1 + len(children)
            for child in map(prunable_of, children):
                if child.flow_id is None:
                    doomed.append(child)
                else:
                    self.write(child.seq, {"parent": None, "stop": REMOVE, "prune_at": self.now})
                    flows.append(child)
            if len(children) < STEP:
                doomed.append(flow)
            else:
                self.write(flow.seq, {"stop": REMOVE, "prune_at": self.now})
                flows.append(flow)
        self.flush()
        for job in doomed:
            self.moved(job.queue, job.state, None)
        self.tables.delete([job.seq for job in doomed])
        return flows


def prunable_of(row: Row) -> Prunable:
    return Prunable(row.seq, row.queue, row.state, row.id if row.flow else None)
