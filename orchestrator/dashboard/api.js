// Calls to the server, and its live stream. EventSource cannot send the token, so the stream is read with fetch.

const SILENCE_MS = 5000;
export const server = new EventTarget();
export const latest = { status: null };

const tell = (type, detail) => server.dispatchEvent(new CustomEvent(type, { detail }));
const authorised = () => ({ Authorization: `Bearer ${sessionStorage.token ?? ""}` });

// A tag for paths, so that a name cannot be taken for part of one.
export const path = (parts, ...names) => String.raw({ raw: parts }, ...names.map(encodeURIComponent));

export async function call(method, address, body, headers = {}) {
  let response;
  try {
    const typed = { ...authorised(), "Content-Type": "application/json", ...headers };
    response = await fetch(`api/${address}`, { method, signal: AbortSignal.timeout(20_000), headers: typed, body: body && JSON.stringify(body) });
  } catch {
    throw new Error("The server did not answer.");
  }
  if (response.ok) return response.headers.get("content-type").includes("json") ? response.json() : response.text();
  const refusal = await response.json().catch(() => null);
  throw Object.assign(new Error(refusal?.error?.message ?? `The server answered ${response.status}.`), { status: response.status });
}

export function newKey() {
  return [...crypto.getRandomValues(new Uint8Array(8))].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}

// Until the token is refused. Dispatches `status`, `event`, `lost` and `refused`.
export async function listen() {
  let lastId = "";
  for (;;) {
    const quiet = new AbortController();
    let timer = setTimeout(() => quiet.abort(), SILENCE_MS);
    let cause = "";
    try {
      const response = await fetch("api/events/stream", { headers: { ...authorised(), "Last-Event-ID": lastId }, signal: quiet.signal });
      if (response.status === 401) return tell("refused");
      if (!response.ok) cause = (await response.json()).error.message;
      let pending = "";
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
        clearTimeout(timer);
        timer = setTimeout(() => quiet.abort(), SILENCE_MS);
        const frames = (pending + piece.value).split("\n\n");
        pending = frames.pop();
        for (const frame of frames) {
          const fields = Object.fromEntries(frame.split("\n").map((line) => line.split(/: (.*)/s, 2)));
          const data = JSON.parse(fields.data);
          lastId = fields.id ?? lastId;
          if (fields.event === "status") latest.status = data;
          tell(fields.event === "fault" ? "lost" : fields.event, data);
        }
      }
    } catch {
      // Every way of losing the stream is reported alike, below.
    }
    clearTimeout(timer);
    tell("lost", cause);
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

// Calls `load` now and on every push from the server, never twice at once, until `signal` says that the view is gone.
// Returns a function that asks for it again.
export function follow(signal, load) {
  let [busy, wanted] = [false, false];
  async function refresh() {
    wanted = true;
    if (busy) return;
    for (busy = true; wanted && !signal.aborted; ) {
      wanted = false;
      await load().then(() => tell("fresh"), (error) => signal.aborted || tell("stale", error.message));
    }
    busy = false;
  }
  server.addEventListener("status", () => document.hidden || refresh(), { signal });
  server.addEventListener("event", refresh, { signal });
  queueMicrotask(refresh);
  return refresh;
}
