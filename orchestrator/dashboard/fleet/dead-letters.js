// Messages that workers kept dying with, and what came of those that were replayed from this browser.
import { call, path, resultOf, wasRefused } from "../server/api.js";
import { askDialog } from "../widgets/dialogs.js";
import { card, h, pill } from "../widgets/dom.js";
import { ago, clock, counted, stateOf, toneOf } from "../widgets/format.js";
import { pagedList } from "../server/paging.js";
import { gistOf } from "../messages/replies.js";
import { action } from "../widgets/steady.js";
import { records } from "../widgets/storage.js";
import { whyWaiting } from "../server/waiting.js";

const replays = records("replays", 20);
const refusals = new Map();
const runLink = (id) => h("a", { href: path`#/runs/${id}` }, `run ${id}`);
const titleOf = ({ message, address }) => `${message.payload_type} from ${message.sender} to ${address}`;

async function replay(letter) {
  const { id } = letter.message;
  const record = { id, title: titleOf(letter), address: letter.pool || letter.address, isRun: Boolean(letter.run_id) };
  refusals.delete(id);
  try {
    const started = await call("POST", path`dead-letters/${id}/replay`);
    replays.add({ ...record, follow: started.id });
  } catch (error) {
    if (wasRefused(error)) refusals.set(id, error.message);
    else replays.add({ ...record, follow: `${letter.run_id ?? id}.replay`, isUnsure: true }); // It may have been replayed all the same.
    throw error;
  }
  return letter.run_id ? "Its run is resumed. The outcome will show under Dead letters." : "Replayed. The outcome will show under Dead letters.";
}

function discard(letter) {
  const submit = () => call("DELETE", path`dead-letters/${letter.message.id}`).then(() => "Discarded.");
  askDialog("Discard this dead letter?", h("p", `The ${titleOf(letter)} (${letter.message.id}) can then no longer be replayed.`), { verb: "Discard", submit, danger: true });
}

function letterItem(letter) {
  const { message: { id }, deliveries, died, content, run_id: run, deaths = [] } = letter;
  return h("article.request", { "data-key": `letter ${id}` },
    h("strong", titleOf(letter)),
    h("p.dim.small", `Message ${id} · given up ${ago(died)}, after ${counted(deliveries, "worker")} died with it`, run && [" · part of ", runLink(run)]),
    h("pre.prose.scroll", { tabindex: 0, role: "region", "aria-label": `Content of ${id}` }, content),
    deaths.length > 0 && h("ul.small", deaths.map(({ worker, at, cause }) => h("li.prose", h("span.dim", at && `${clock(at)} `), h("strong", worker), `: ${cause}`))),
    h("div.buttons", { "data-key": "buttons" },
      action("button", "Replay", () => replay(letter), { "aria-label": `Replay ${id}` }),
      h("button.danger", { "data-key": "discard", "aria-label": `Discard ${id}`, onclick: () => discard(letter) }, "Discard"),
      h("span.bad", { role: "alert" }, refusals.has(id) && `Not replayed: ${refusals.get(id)}`)));
}

// An outcome is stored, since the stack keeps a result only for a time.
async function settle({ id, follow, isUnsure }) {
  try {
    const reply = await resultOf(follow);
    if (reply) replays.update(id, { state: stateOf(reply), said: gistOf(reply).slice(0, 5000) });
  } catch (error) {
    if (error.status !== 404) throw error;
    if (isUnsure) replays.remove(id);
    else replays.update(id, { state: "expired", said: error.message });
  }
}

function replayItem({ id, title, address, follow, isRun, state = "running", said }) {
  return h("article.request", { "data-key": `replay ${id}` },
    h("p", h("strong", `Replay of ${title} `), pill(state, toneOf(state))),
    h("p.dim.small", `Message ${id}`, isRun && [" · resumed as ", runLink(follow)]),
    h("p.prose.scroll", { role: "status" }, said ?? (isRun ? "The run is in progress." : whyWaiting(address))),
    h("div.buttons", action("button", "Dismiss", () => replays.remove(id), { "aria-label": `Dismiss the replay of ${id}` })));
}

export function deadLetterList(signal) {
  return pagedList(signal, "dead-letters", 5, async ({ items }, pager) => {
    await Promise.all(replays.all().filter(({ state }) => !state).map(settle));
    return card("Dead letters", items.length ? pager : h("span.dim", "None. A message that workers keep dying with ends up here."), replays.all().map(replayItem), items.map(letterItem));
  });
}
