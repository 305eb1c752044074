// Calls to the server.
import { records } from "../widgets/storage.js";

export const server = new EventTarget();
export const credentials = { token: "" };
export const tell = (type, detail) => server.dispatchEvent(new CustomEvent(type, { detail }));
export const authorised = () => ({ Authorization: `Bearer ${credentials.token}` });

// A tag for paths, so that a name cannot be taken for part of one.
export const path = (parts, ...names) => String.raw({ raw: parts }, ...names.map(encodeURIComponent));

// An error has the response's `status`, if there was one.
export async function call(method, address, body, headers = {}) {
  let [response, text] = [];
  try {
    const typed = { ...authorised(), "Content-Type": "application/json", ...headers };
    response = await fetch(`api/${address}`, { method, signal: AbortSignal.timeout(20_000), headers: typed, body: body && JSON.stringify(body) });
    text = await response.text();
  } catch {
    throw new Error("The server did not answer.");
  }
  const answer = response.headers.get("content-type")?.includes("json") ? JSON.parse(text) : text;
  if (response.ok) return answer;
  throw Object.assign(new Error(answer.error?.message ?? `The server answered ${response.status}.`), { status: response.status });
}

// Whether the server certainly did not act on the request.
export const wasRefused = (error) => error.status >= 400 && error.status < 500;

export function newKey() {
  return [...crypto.getRandomValues(new Uint8Array(8))].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}

// FNV-1a, since `crypto.subtle` is missing over plain HTTP. The server refuses a key that comes with another request.
function fingerprint(text) {
  let hash = 0x811c9dc5;
  for (let k = 0; k < text.length; k++) hash = Math.imul(hash ^ text.charCodeAt(k), 0x01000193);
  return `${text.length} ${hash}`;
}

const unacknowledged = records("unacknowledged", 100);

// The same request has the same idempotency key, across reloads and tabs, until the server has acknowledged it.
export function keyFor(address, body) {
  const id = fingerprint(JSON.stringify([address, body]));
  const key = unacknowledged.all().find((sent) => sent.id === id)?.key ?? newKey();
  unacknowledged.add({ id, key });
  return key;
}

// Starts work, and returns the id under which `resultOf` has its result.
export async function submit(address, body, key = keyFor(address, body)) {
  try {
    const answer = await call("POST", `${address}?wait_s=0`, body, { "Idempotency-Key": key });
    for (const sent of unacknowledged.all()) if (sent.key === key) unacknowledged.remove(sent.id);
    return { id: answer.payload ? answer.parent_id : answer.id, reply: answer.payload ? answer : null };
  } catch (error) {
    if (!wasRefused(error)) error.message += " It may have arrived all the same; sending it again will not do it twice.";
    throw error;
  }
}

// The reply's envelope, or null while there is none.
export async function resultOf(id) {
  const answer = await call("GET", path`messages/${id}`);
  return answer.payload ? answer : null;
}

export async function cancel(id) {
  const { cancelled } = await call("POST", path`messages/${id}/cancel`);
  return cancelled ? "Cancelled." : "It had already finished.";
}
