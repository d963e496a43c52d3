import { parse } from "./json.js";

export class ServiceError extends Error {
  name = "ServiceError";

  /** `status` is 0 if no answer came. */
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  get temporary() {
    return [0, 408, 429].includes(this.status) || this.status >= 500;
  }
}

/** Where the service is. Checked here, as fetch's own errors would repeat a secret. */
export function endpoint({
  url = process.env.JOBYARD_URL || "http://127.0.0.1:8080",
  token = process.env.JOBYARD_TOKEN || "",
} = {}) {
  if (!/^https?:\/\/[^@/?#]+(\/[^?#]*)?$/i.test(url) || !URL.canParse(url)) {
    throw new TypeError("url must be like http://host:port, with no user or password");
  }
  if (!/^[!-~]*$/.test(token.trim())) throw new TypeError("token must be one word of ASCII");
  return { url: String(url).replace(/\/+$/, ""), token: token.trim() };
}

/** One request. `body` is JSON text. It throws only ServiceError, also if `signal` ends it. */
export async function send({ url, token }, method, path, { body, headers, seconds, signal }) {
  const ending = new AbortController();
  const end = () => ending.abort(new Error("it did not answer in time"));
  const timer = setTimeout(end, seconds * 1000);
  signal?.addEventListener("abort", end);
  let response, text;
  try {
    response = await fetch(`${url}/api${path}`, {
      method,
      body,
      redirect: "manual",
      signal: ending.signal,
      headers: {
        "content-type": "application/json",
        ...(token && { authorization: `Bearer ${token}` }),
        ...headers,
      },
    });
    text = await response.text();
  } catch (error) {
    throw new ServiceError(0, `cannot reach ${url}: ${(error.cause ?? error).message}`);
  } finally {
    clearTimeout(timer);
    signal?.removeEventListener("abort", end);
  }
  let answer;
  try {
    answer = parse(text || "null");
  } catch {
    throw new ServiceError(response.status, `${url} answered ${response.status}, not with JSON`);
  }
  if (response.ok) return answer;
  throw new ServiceError(response.status, answer?.message ?? `${url} answered ${response.status}`);
}
