"""Background jobs that start on one SQLite file and lose nothing."""

from jobyard.app import App
from jobyard.client.context import JobContext, current
from jobyard.client.job import Job
from jobyard.client.queue import Counter, Group, Queue
from jobyard.client.resources import Resource
from jobyard.client.task import BoundTask, Task
from jobyard.model.errors import (
    ConfigurationError,
    CounterError,
    Fail,
    InvalidJob,
    JobCancelled,
    JobFailed,
    JobNotFound,
    JobyardError,
    QueueFull,
    ReceiveTimeout,
    ResultTimeout,
    Retry,
    Snooze,
    SoftTimeout,
    StepFailed,
    StoreUnavailable,
)
from jobyard.model.failures import JobError
from jobyard.model.info import JobInfo, LogInfo, ScheduleInfo
from jobyard.model.limits import Limits
from jobyard.model.pending import PendingJob
from jobyard.model.progress import Progress
from jobyard.model.records import GroupStats, QueueStats
from jobyard.model.run_stats import TaskStats
from jobyard.model.specs import Spec, parallel, pipeline
from jobyard.model.states import State, Verdict
from jobyard.model.steps import SignalInfo, StepInfo

__version__ = "0.2.0"

__all__ = [
    "App",
    "BoundTask",
    "ConfigurationError",
    "Counter",
    "CounterError",
    "Fail",
    "Group",
    "GroupStats",
    "InvalidJob",
    "Job",
    "JobCancelled",
    "JobContext",
    "JobError",
    "JobFailed",
    "JobInfo",
    "JobNotFound",
    "JobyardError",
    "Limits",
    "LogInfo",
    "PendingJob",
    "Progress",
    "Queue",
    "QueueFull",
    "QueueStats",
    "ReceiveTimeout",
    "Resource",
    "ResultTimeout",
    "Retry",
    "ScheduleInfo",
    "SignalInfo",
    "Snooze",
    "SoftTimeout",
    "Spec",
    "State",
    "StepFailed",
    "StepInfo",
    "StoreUnavailable",
    "Task",
    "TaskStats",
    "Verdict",
    "current",
    "parallel",
    "pipeline",
]
