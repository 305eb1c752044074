// The server's live stream. EventSource cannot send the token, so the stream is read with fetch.
import { authorised, server, tell } from "./api.js";

const SILENCE_MS = 5000;
export const latest = { status: null };

const shown = () => document.hidden && new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));

async function* framesOf(response, onPiece) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    onPiece();
    const frames = (pending + piece.value).split("\n\n");
    pending = frames.pop();
    for (const frame of frames) yield Object.fromEntries(frame.split("\n").map((line) => line.split(/: (.*)/s, 2)));
  }
}

// Reads the stream until `signal` ends it or the token is refused. Dispatches `admitted`, `status`, `event`, `lost` and `refused`.
export async function listen(signal) {
  let lastId = "";
  while (!signal.aborted) {
    const quiet = new AbortController();
    let [timer, cause, isResting] = [];
    const expectMore = () => {
      clearTimeout(timer);
      timer = setTimeout(() => quiet.abort(), SILENCE_MS);
    };
    try {
      expectMore();
      const response = await fetch("api/events/stream", { headers: { ...authorised(), "Last-Event-ID": lastId }, signal: AbortSignal.any([quiet.signal, signal]) });
      if (response.status === 401) return tell("refused");
      if (response.ok || response.status === 429) tell("admitted");
      if (!response.ok) cause = (await response.json()).error.message;
      for await (const { id, event, data } of framesOf(response, expectMore)) {
        const detail = JSON.parse(data);
        lastId = id ?? lastId;
        if (event === "status") latest.status = detail;
        tell(event === "fault" ? "lost" : event, detail);
        // A browser allows six connections to a server, so tabs in the background give theirs up.
        if ((isResting = document.hidden)) break;
      }
    } catch {
      // Every way of losing the stream is reported alike, below.
    }
    clearTimeout(timer);
    quiet.abort();
    if (!isResting && !signal.aborted) tell("lost", cause);
    await (isResting ? shown() : new Promise((resolve) => setTimeout(resolve, 1000)));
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
  server.addEventListener("status", refresh, { signal });
  server.addEventListener("event", refresh, { signal });
  queueMicrotask(refresh);
  return refresh;
}
