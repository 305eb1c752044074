// What was sent from the Console, with its replies. It is stored before it is sent, so that a reload loses nothing.
import { keyFor, path, resultOf, submit, wasRefused } from "../server/api.js";
import { records } from "../widgets/storage.js";

const MOST_SHOWN_CHARACTERS = 200_000;
const MOST_STORED_CHARACTERS = 50_000;
// Each is { id, to, kind, text, follow, reply, gone, decision, run }. `follow` is the id of its result, once it has
// arrived. A large reply is fetched again after a reload.
export const exchanges = records("exchanges", 100);
const largeReplies = new Map();
export const inFlight = new Set();

export const replyTo = (exchange) => exchange.reply ?? largeReplies.get(exchange.id);

function keep(id, reply) {
  if (JSON.stringify(reply).length > MOST_STORED_CHARACTERS) largeReplies.set(id, reply);
  else exchanges.update(id, { reply });
}

// `text` is how the history shows it.
export async function send({ to, kind, text, payload }, onStored) {
  const [address, body] = [path`v1/agents/${to}/messages`, { sender: "console", payload_type: kind, payload }];
  const id = keyFor(address, body);
  const repeated = exchanges.all().find((earlier) => earlier.id === id);
  exchanges.add(repeated ?? { id, to, kind, text: text.length > MOST_SHOWN_CHARACTERS ? `${text.slice(0, MOST_SHOWN_CHARACTERS)}…` : text });
  inFlight.add(id);
  onStored();
  try {
    const accepted = await submit(address, body, id);
    const confirmed = kind === "chat" && /^\s*`?confirm\s+([\w.:@+=-]+?)\.?`?\s*$/i.exec(text)?.[1];
    const isDraft = exchanges.all().some((earlier) => earlier.id === confirmed && replyTo(earlier)?.payload.reference);
    const run = kind === "optimize" || accepted.id !== id || isDraft ? accepted.id : undefined;
    exchanges.update(id, { follow: accepted.id, run });
    if (run && confirmed) exchanges.update(confirmed, { decision: "approved", run });
    if (accepted.reply) keep(id, accepted.reply);
  } catch (error) {
    if (wasRefused(error) && !repeated) exchanges.remove(id);
    throw error;
  } finally {
    inFlight.delete(id);
  }
}

async function fetchReply({ id, follow }) {
  try {
    const reply = await resultOf(follow ?? id);
    if (!follow) exchanges.update(id, { follow: id }); // Only the acknowledgement was lost.
    if (reply) keep(id, reply);
  } catch (error) {
    if (error.status !== 404) throw error;
    if (follow) exchanges.update(id, { gone: true });
  }
}

export function fetchReplies() {
  return Promise.all(exchanges.all().filter((exchange) => !replyTo(exchange) && !exchange.gone && !inFlight.has(exchange.id)).map(fetchReply));
}
