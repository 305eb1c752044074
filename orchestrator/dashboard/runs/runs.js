// The list of runs, and the live page of one run.
import { call, cancel, path, server } from "../server/api.js";
import { card, empty, h, patch, pill, saveFile, table } from "../widgets/dom.js";
import { ago, times, toneOf } from "../widgets/format.js";
import { follow } from "../server/live.js";
import { pagedList } from "../server/paging.js";
import { runPage } from "../report/run.js";
import { action, redraw } from "../widgets/steady.js";
import { addRunForm, editAndRetry } from "./submit.js";
import { verdictList } from "./verdicts.js";
import { obstacle } from "../server/waiting.js";

export function runsPage(root, signal) {
  const history = ({ items }, pager) =>
    card("History", pager, items.length ? table(["Problem", "State", "Speed-up ", "Summary", "Started "], items.map(runRow)) : empty("No runs yet", "Paste a PyTorch module above, or pick an example, and press Optimise."));
  root.append(h("div.page-head", h("h1", "Runs")));
  addRunForm(root, signal);
  root.append(pagedList(signal, "runs", 25, history), verdictList(signal));
}

// A run in progress says whom it is with, such as "with the planner". This adds what keeps them from working.
function progress({ state, detail }) {
  if (state !== "running") return detail;
  const agents = [...detail.matchAll(/the (planner|designer|kernel-gen|verifier)/g)].map((found) => found[1]);
  if (!agents.length) return `It is ${detail}, until an orchestrator has room for it.`;
  return `It is ${detail}. ${obstacle(...agents, "runner")}`.trim();
}

function runRow(run) {
  const { id, problem, state, speedup, created } = run;
  return { key: id, cells: [h("a.name", { href: path`#/runs/${id}` }, problem || id), pill(state, toneOf(state)), speedup ? h("strong", times(speedup)) : "", h("span.clamp.dim", progress(run)), ago(created)] };
}

export function oneRunPage(root, signal, id) {
  const live = h("div.column", { tabindex: -1 });
  root.append(h("a.back", { href: "#/runs" }, "← All runs"), live);
  const report = async () => saveFile("report.html", await call("GET", path`runs/${id}/files/report.html`));
  function actions({ summary, order }) {
    if (summary.state === "running") return action("button.danger", "Cancel the run", () => cancel(id));
    const retry = h("button", { class: summary.state === "failed" && "primary", "data-key": "retry", onclick: () => editAndRetry(order) }, "Edit and retry");
    return [action("button", "report.html", report), order && retry];
  }
  const show = runPage(live, actions, redraw);
  let [isSettled, shown] = [false, ""];
  server.addEventListener("event", ({ detail }) => detail.subject === id && (isSettled = false), { signal });
  follow(signal, async () => {
    if (isSettled) return;
    try {
      const view = await call("GET", path`runs/${id}/view?highlight=true`);
      view.summary.detail = progress(view.summary);
      const stamp = `${view.timeline.length} ${view.summary.state} ${view.summary.detail} ${Boolean(view.receipt)}`;
      if (stamp !== shown) show(view);
      // A run's result is stored just after its summary, so an ending counts once it has been seen twice.
      [isSettled, shown] = [view.summary.state !== "running" && stamp === shown, stamp];
    } catch (error) {
      if (error.status !== 404) throw error;
      patch(live, card("This run cannot be shown", null, empty(error.message)));
      shown = "";
    }
  });
}
