"""The CPU time and memory of a process together with its descendants."""

import re
from pathlib import Path


def family(pid):
    threads = Path("/proc", str(pid), "task").glob("*/children")
    children = [int(child) for path in threads for child in path.read_text().split()]
    return [pid, *(member for child in children for member in family(child))]


def cpu_seconds(pid):
    paths = (p for one in family(pid) for p in Path("/proc", str(one), "task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in paths) / 1e9


def rss_mb(pid):
    texts = (Path("/proc", str(one), "status").read_text() for one in family(pid))
    return sum(int(re.search(r"VmRSS:\s+(\d+)", text)[1]) for text in texts) * 1024 / 1e6
