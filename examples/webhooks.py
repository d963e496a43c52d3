"""Deliver each tenant's webhooks in order, under one rate limit for all workers.

    python examples/webhooks.py

The receiver is a local server that this script starts. It turns one delivery away, and that
tenant's later events wait for the retry while the other tenants go on.
"""

import json
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer

from jobyard import App, Fail, Limits, current

app = App("memory://", limits={"webhooks": Limits(rate=10, per=1)})


@app.task(queue="webhooks", max_attempts=8, backoff=0.2, timeout=30, threaded=True)
def deliver(port: int, tenant: str, event: int) -> None:
    body = json.dumps({"tenant": tenant, "event": event})
    connection = HTTPConnection("127.0.0.1", port, timeout=10)
    try:
        # A job may run twice, so give the receiver a way to tell.
        connection.request("POST", "/", body, {"Idempotency-Key": current().id})
        status = connection.getresponse().status
    finally:
        connection.close()
    if status == 429 or status >= 500:
        raise ConnectionError(f"the receiver answered {status}")
    if status >= 300:
        raise Fail(f"the receiver answered {status}")  # Another attempt would do no better.


turn_away = {("acme", 2)}


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        sent = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        delivery = (sent["tenant"], sent["event"])
        status = 503 if delivery in turn_away else 204
        turn_away.discard(delivery)
        print(*delivery, status)
        self.send_response_only(status)
        self.end_headers()


def main() -> None:
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        jobs = [
            deliver.using(group=tenant).enqueue(server.server_port, tenant, event)
            for tenant in ("acme", "globex", "initech")
            for event in range(1, 6)
        ]
        app.worker().run_until_idle()
        server.shutdown()
    starts = [start for job in jobs if (start := job.info().started_at)]
    seconds = (max(starts) - min(starts)).total_seconds()
    print(f"delivered {app.queue('webhooks').stats().completed} events over {seconds:.1f} s")


if __name__ == "__main__":
    main()
