// The list of verdicts, and one verdict in full.
import { cancel, resultOf } from "../server/api.js";
import { gateList, memoryTable, timingTable } from "../report/attempts.js";
import { showDialog } from "../widgets/dialogs.js";
import { card, empty, h, pill, saveFile, table } from "../widgets/dom.js";
import { ago, conditions, hardware, stateOf, toneOf } from "../widgets/format.js";
import { follow } from "../server/live.js";
import { pagedList } from "../server/paging.js";
import { action, redraw } from "../widgets/steady.js";
import { whyWaiting } from "../server/waiting.js";

export function verdictList(signal) {
  const row = (verdict) => ({
    key: verdict.id,
    cells: [
      [h("button.link.name", { onclick: () => showVerdict(verdict) }, verdict.kernel), h("span.note", verdict.problem)],
      pill(verdict.state, toneOf(verdict.state)),
      h("span.clamp.dim", verdict.state === "running" ? whyWaiting("verifier", "runner") : verdict.detail),
      ago(verdict.created),
    ],
  });
  return pagedList(signal, "verdicts", 25, ({ items }, pager) =>
    card("Verdicts", pager, items.length
      ? table(["Kernel", "State", "Summary", "Asked "], items.map(row))
      : empty("No kernel of yours has been judged", "Paste it and its problem into the form of the ", h("a", { href: "#/judge" }, "Judge"), " view.")));
}

// A verifier's result, below its diagnosis.
export function verdictDetail({ verdict, reproducer }) {
  const facts = [`seed ${verdict.seed}`, verdict.evidence, hardware(verdict.machine), `isolation: ${verdict.isolation}`, ...conditions(verdict)];
  const save = (name, text) => h("button", { type: "button", onclick: () => saveFile(name, text) }, `Download ${name}`);
  return h("div.column", { "data-key": "verdict" },
    h("p.dim.small", facts.join(" · ")),
    gateList(verdict.gates),
    verdict.notes.map((note) => h("p.dim.small", `Note: ${note}`)),
    verdict.timing && timingTable(verdict.timing),
    verdict.timing && memoryTable(verdict.timing),
    reproducer && h("details", h("summary", "The script that repeats this rejection"), h("pre.prose.scroll", { tabindex: 0 }, reproducer)),
    h("div.buttons", reproducer && save("reproduce.py", reproducer), save("verdict.json", JSON.stringify(verdict, null, 2))));
}

export function showVerdict({ id, kernel, problem }) {
  const live = h("div.column", { tabindex: -1 });
  let reply;
  follow(showDialog(`${kernel} against ${problem}`, live), async () => {
    if (reply) return;
    reply = await resultOf(id);
    const state = reply ? stateOf(reply) : "running";
    const said = reply ? (reply.payload.diagnosis ?? reply.payload.message) : `It is being judged. ${whyWaiting("verifier", "runner")}`;
    redraw(live,
      h("p.lead", { role: "status" }, pill(state, toneOf(state)), " ", said),
      reply ? reply.payload.verdict && verdictDetail(reply.payload) : h("div.buttons", { "data-key": "cancel" }, action("button.danger", "Stop judging", () => cancel(id))));
  });
}
