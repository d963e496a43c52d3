"""Rows as documents, which hold at most 16 MB.

Arguments and a result always fit. Errors and follow-ups may not, so a long one is kept in `texts`,
and the job has `True` in its place.
"""

from collections import defaultdict

from pymongo import InsertOne

from jobyard.stores.mongodb.commands import Commands
from jobyard.stores.mongodb.layout import Document
from jobyard.stores.transactional.rows import Row

UNBOUNDED = ("errors", "follow_ups")

_LONG = 2**19
"""Characters, of up to four bytes each."""
_PART = 15 * 2**20
"""Bytes. Errors, which change, always fit in one part, so no reader sees a mixture."""


class Documents(Commands):
    def _set_aside(self, seq: int, fields: Document) -> Document:
        """The fields as the job's own document should have them."""
        for column in UNBOUNDED:
            if len(fields.get(column) or "") > _LONG:
                key, data = {"seq": seq, "column": column}, fields[column].encode()
                self._db.texts.delete_many(key, session=self._session)
                parts = [
                    InsertOne(key | {"part": start, "text": data[start : start + _PART]})
                    for start in range(0, len(data), _PART)
                ]
                self._apply(self._db.texts, parts, size=len(data) // 1000)
                fields[column] = True
        return fields

    def _rows(self, jobs: list[Document]) -> list[Row]:
        aside = [(job, column) for job in jobs for column in UNBOUNDED if job.get(column) is True]
        if aside:
            texts: defaultdict[tuple[int, str], bytes] = defaultdict(bytes)
            where = {"seq": {"$in": [job["_id"] for job, _ in aside]}}
            order = {"$sort": {"seq": 1, "column": 1, "part": 1}}
            for part in self._select(self._db.texts, where, order):
                texts[part["seq"], part["column"]] += part["text"]
            for job, column in aside:
                job[column] = texts[job["_id"], column].decode()
        return [Row(job.pop("_id"), **job) for job in jobs]
