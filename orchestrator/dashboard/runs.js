// The list of runs and verdicts, and the live page of one run.
import { call, follow, path } from "./api.js";
import { gateList, timingTable } from "./attempts.js";
import { attempt, dialog } from "./dialogs.js";
import { card, empty, h, patch, pill, saveFile, table } from "./dom.js";
import { ago, times, toneOf } from "./format.js";
import { runPage } from "./run.js";
import { submitCard } from "./submit.js";

const PAGE_SIZE = 25;

export function runsPage(root, signal) {
  const offsets = { runs: 0, verdicts: 0 };
  const live = h("div.column");
  root.append(h("div.page-head", h("h1", "Runs")), submitCard(), live);

  function pager(list, { total }) {
    const offset = offsets[list];
    const turn = (text, to) => h("button.quiet", { disabled: to < 0 || to >= total, "aria-label": `${text} ${list}`, onclick: () => ((offsets[list] = to), refresh()) }, text);
    const range = `${offset + 1} to ${Math.min(offset + PAGE_SIZE, total)} of ${total.toLocaleString("en")}`;
    return (total > PAGE_SIZE || offset > 0) && h("div.buttons", h("span.dim.small", range), turn("Newer", offset - PAGE_SIZE), turn("Older", offset + PAGE_SIZE));
  }

  const refresh = follow(signal, async () => {
    const [runs, verdicts] = await Promise.all(Object.entries(offsets).map(([list, offset]) => call("GET", `${list}?offset=${offset}&limit=${PAGE_SIZE}`)));
    patch(
      live,
      card("History", pager("runs", runs), runs.total ? table(["Problem", "State", "Speed-up ", "Summary", "Started "], runs.items.map(runRow)) : empty("No runs yet", "Paste a PyTorch module above, or pick an example, and press Optimise.")),
      card("Verdicts", pager("verdicts", verdicts), verdicts.total
        ? table(["Kernel", "State", "Summary", "Asked "], verdicts.items.map(verdictRow))
        : empty("No kernel of yours has been judged", "Try ", h("code", "fusewright send verifier --problem op.py --kernel mine.py"), ".")),
    );
  });
}

function runRow({ id, problem, state, speedup, detail, created }) {
  return { key: id, cells: [h("a.name", { href: path`#/runs/${id}` }, problem || id), pill(state, toneOf(state)), speedup ? h("strong", times(speedup)) : "", h("span.clamp.dim", detail), ago(created)] };
}

function verdictRow({ id, kernel, problem, state, detail, created }) {
  const open = () =>
    attempt(async () => {
      const { verdict } = (await call("GET", path`messages/${id}`)).payload ?? {};
      dialog(`${kernel} against ${problem}`, verdict ? [gateList(verdict.gates), verdict.timing && timingTable(verdict.timing)] : h("p", detail || "It is still being judged."));
    });
  return { key: id, cells: [[h("button.link.name", { onclick: open }, kernel), h("span.note", problem)], pill(state, toneOf(state)), h("span.clamp.dim", detail), ago(created)] };
}

export function oneRunPage(root, signal, id) {
  const live = h("div.column");
  root.append(h("a.back", { href: "#/runs" }, "← All runs"), live);
  const cancel = () => attempt(() => call("POST", path`messages/${id}/cancel`), "Cancelling.");
  const report = () => attempt(async () => saveFile("report.html", await call("GET", path`runs/${id}/files/report.html`)));
  const show = runPage(live, ({ summary }) => (summary.state === "running" ? h("button.danger", { onclick: cancel }, "Cancel the run") : h("button", { onclick: report }, "report.html")));
  let [isSettled, shown] = [false, ""];
  follow(signal, async () => {
    if (isSettled) return;
    try {
      const view = await call("GET", path`runs/${id}/view?highlight=true`);
      const stamp = `${view.timeline.length} ${view.summary.state} ${view.summary.detail} ${Boolean(view.receipt)}`;
      if (stamp !== shown) show(view);
      // A run's result is stored just after its summary, so an ending counts once it has been seen twice.
      [isSettled, shown] = [view.summary.state !== "running" && (Boolean(view.receipt) || stamp === shown), stamp];
    } catch (error) {
      if (error.status !== 404) throw error;
      patch(live, card("This run cannot be shown", null, empty(error.message)));
      shown = "";
    }
  });
}
