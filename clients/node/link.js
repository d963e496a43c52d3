// A worker's thread for claims, heartbeats and reports, which no handler can block.

import { setTimeout as sleep } from "node:timers/promises";
import { parentPort as handlers, workerData } from "node:worker_threads";

import { send } from "./http.js";

const { endpoint, queues, concurrency, grace, name } = workerData;

// Seconds.
const LONG_POLL = 20;
const ANSWER_TIME = 15;
const TIME_TO_STOP = 5;
const LONGEST_TIMER = 2 ** 21;

/** By lease, from the claim until the service has the outcome. */
const held = new Map();
const leaving = new AbortController();
let pace = { heartbeat_every: 0.5, lease_seconds: 15 };
let onFreeSlot = () => {};
let isTroubled = false;

handlers.on("message", (message) => {
  if (message.leave) leave();
  else if (message.verb) report(message);
  else if (held.has(message.lease)) held.get(message.lease).progress = message.progress;
});
beat();
await claim();
while (held.size) await freeSlot();
process.exit(); // Only this thread.

function freeSlot() {
  return new Promise((resolve) => (onFreeSlot = resolve));
}

async function post(verb, body, seconds, signal) {
  const answer = await send(endpoint, "POST", `/work/${verb}`, { body, seconds, signal });
  isTroubled = false;
  return answer;
}

/** Says so once for each outage, and pauses. */
async function bear({ status, message }) {
  if (!isTroubled) handlers.postMessage({ trouble: [status, message] });
  isTroubled = true;
  await sleep(pace.heartbeat_every * 1000);
}

async function claim() {
  while (!leaving.signal.aborted) {
    if (held.size >= concurrency) {
      await freeSlot();
      continue;
    }
    const asking = { queues, max_jobs: concurrency - held.size, wait: LONG_POLL, worker: name };
    try {
      const seconds = LONG_POLL + ANSWER_TIME;
      const { jobs, ...told } = await post("claim", JSON.stringify(asking), seconds, leaving.signal);
      pace = told;
      for (const job of jobs) {
        held.set(job.lease, { isRunning: true });
        handlers.postMessage({ start: job });
      }
    } catch (error) {
      if (leaving.signal.aborted) return;
      if (error.temporary) {
        await bear(error);
      } else {
        handlers.postMessage({ trouble: [error.status, error.message], fatal: true });
        leave();
      }
    }
  }
}

async function beat() {
  for (;;) {
    await sleep(pace.heartbeat_every * 1000);
    const running = [...held].filter(([, job]) => job.isRunning && job.reason !== "lost");
    if (!running.length) continue;
    const jobs = running.map(([lease, { progress }]) => ({ lease, progress }));
    try {
      const seconds = Math.max(2, pace.lease_seconds / 3);
      const { statuses } = await post("heartbeat", JSON.stringify({ jobs }), seconds);
      running.forEach(([lease], index) => statuses[index] === "held" || stop(lease, statuses[index]));
    } catch (error) {
      await bear(error);
    }
  }
}

function stop(lease, reason) {
  const job = held.get(lease);
  if (!job?.isRunning || (job.reason && reason !== "lost")) return;
  job.reason = reason;
  handlers.postMessage({ stop: lease, reason });
}

async function report({ lease, verb, body }) {
  const job = held.get(lease);
  const only = (fields) => JSON.stringify({ jobs: [{ lease, ...fields }] });
  job.isRunning = false;
  if (job.reason) [verb, body] = ["release", only({ reason: job.reason })];
  while (job.reason !== "lost") {
    try {
      await post(verb, body, ANSWER_TIME);
      break;
    } catch (error) {
      if (verb !== "fail" && [400, 413].includes(error.status)) {
        const refusal = { type: "InvalidResult", message: error.message, retry: false };
        [verb, body] = ["fail", only(refusal)];
        continue;
      }
      await bear(error);
      if (!error.temporary) break;
    }
  }
  held.delete(lease);
  onFreeSlot();
}

/** The second time, it skips the grace. */
function leave() {
  const seconds = leaving.signal.aborted ? 0 : Math.min(grace, LONGEST_TIMER);
  leaving.abort();
  onFreeSlot();
  setTimeout(() => {
    for (const lease of held.keys()) stop(lease, "shutdown");
    setTimeout(() => process.exit(), TIME_TO_STOP * 1000); // What is left is rescued.
  }, seconds * 1000);
}
