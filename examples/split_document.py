"""Count a document's words in parts, whose number is only known once a job has read it.

python examples/split_document.py LICENSE
"""

import argparse
import re
from collections import Counter
from pathlib import Path

from jobyard import App, JobFailed, Spec, current, parallel, pipeline

LINES_PER_PART = 200

app = App("memory://")


@app.task(max_attempts=1)
def split(path: str) -> Spec[dict[str, int]]:
    lines = Path(path).read_text(encoding="utf-8").splitlines()
    starts = range(0, len(lines), LINES_PER_PART)
    parts = parallel(count.spec(lines[start : start + LINES_PER_PART]) for start in starts)
    return pipeline(parts, merge.spec())


@app.task
def count(lines: list[str]) -> dict[str, int]:
    return dict(Counter(word for line in lines for word in re.findall(r"\w+", line.lower())))


@app.task
def merge() -> dict[str, int]:
    total: Counter[str] = Counter()
    for part in current().previous(list[dict[str, int]]):
        total.update(part)
    return dict(total)


def main() -> None:
    parser = argparse.ArgumentParser(description="Count the words of a UTF-8 text file.")
    parser.add_argument("path")
    job = split.enqueue(parser.parse_args().path)
    with app.worker():
        try:
            words = Counter(job.result())
        except JobFailed as error:
            raise SystemExit(str(error)) from None
    print(f"{words.total()} words in {len(list(app.jobs(task='count')))} parts")
    for word, times in words.most_common(5):
        print(times, word)


if __name__ == "__main__":
    main()
