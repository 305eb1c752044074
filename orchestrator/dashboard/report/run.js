// One run's page. It knows no server, so the dashboard and report.html share it.
import { attemptDetail, attemptTree, listing, tabs } from "./attempts.js";
import { rooflinePlot, speedupPlot } from "./charts.js";
import { toolCalls } from "./tool-calls.js";
import { card, empty, h, patch, pill, saveFile, stat, table } from "../widgets/dom.js";
import { bytes, claim, clock, compact, conditions, counted, dollars, duration, hardware, quiet, toneOf } from "../widgets/format.js";

// Returns a function that shows the latest view. `actions` gives the page's further buttons, and `update`
// draws a view that has just arrived.
export function runPage(root, actions = () => [], update = patch) {
  const chosen = { attempt: null, tab: "Gates", more: null };
  let view;
  const choose = (part) => (value) => {
    chosen[part] = value;
    show(view, patch);
  };
  function show(latest, draw = update) {
    view = latest;
    const attempt = view.attempts.find((a) => a.id === chosen.attempt) ?? view.attempts.find((a) => a.is_kept) ?? view.attempts.at(-1);
    const more = {
      Timeline: () => timeline(view),
      "kernel.py": view.listings.kernel && (() => listing(view.listings.kernel, "kernel.py")),
      Problem: view.listings.problem && (() => listing(view.listings.problem, "The problem")),
      Cost: view.cost.calls.length > 0 && (() => costs(view.cost)),
    };
    draw(
      root,
      heading(view, actions(view)),
      headline(view),
      plots(view),
      launches(view),
      card("Attempts", null, view.outlook && h("p.aside", h("strong", "The planner's outlook: "), view.outlook),
        attempt
          ? h("div.split", { "data-key": "attempts" }, attemptTree(view, attempt, choose("attempt")), attemptDetail(view, attempt, chosen.tab, choose("tab")))
          : view.summary.state === "running" ? empty("No attempt yet", "Attempts appear here as the agents make them.") : empty("No kernel was attempted", "The reason is at the top of the page.")),
      toolCalls(view),
      h("section.card", { "data-key": "more", tabindex: -1 }, tabs("More", more, chosen.more, choose("more"))),
    );
  }
  return show;
}

function launches({ receipt }) {
  const known = receipt?.resources?.filter((launch) => launch.registers) ?? [];
  if (!known.length) return null;
  const row = ({ kernel, config, grid, threads, registers, spilled_bytes: spilled, shared_bytes: shared }, k) => ({
    key: `launch ${k}`,
    cells: [[kernel, h("span.note", config)], grid.join(" × "), ...[threads, registers, spilled, shared].map((count) => count.toLocaleString("en"))],
  });
  const headings = ["Launch", "Grid ", "Threads ", "Registers ", "Spilled bytes ", "Shared bytes "];
  return card("As compiled", h("span.dim.small", `${receipt.evidence}; nothing was timed`),
    h("div.scroll", { tabindex: 0, role: "region", "aria-label": "Launches" }, table(headings, known.map(row))));
}

// Where no kernel was worth writing, `kernel.py` is only the reference, and is not offered as a kernel.
function kernelButton({ kernel, receipt }) {
  if (!kernel || receipt.outcome === "unchanged") return null;
  const isVerified = receipt.outcome !== "unverified";
  return h("button", { class: isVerified && "primary", "data-key": "kernel", onclick: () => saveFile("kernel.py", kernel) }, isVerified ? "Download kernel.py" : "Download the unverified kernel.py");
}

function heading(view, buttons) {
  const { summary, machine, input_shapes: shapes, receipt } = view;
  const facts = [summary.id, machine && hardware(machine), shapes.slice(0, 3).join(", "), ...(receipt?.serves.slice(0, 3) ?? [])];
  const outcome = summary.state === "cancelled" ? (receipt?.summary ?? "The run was cancelled before it had a kernel worth keeping.") : summary.detail;
  return h(
    "div.page-head",
    { "data-key": "heading", tabindex: -1 },
    h("div", h("h1", summary.problem, " ", pill(summary.state, toneOf(summary.state))), h("p.dim.small", facts.filter(Boolean).join(" · "))),
    h("div.buttons",
      kernelButton(view),
      receipt && h("button", { "data-key": "receipt", onclick: () => saveFile("receipt.json", JSON.stringify(receipt, null, 2)) }, "receipt.json"),
      buttons),
    h("p.lead", { class: summary.state === "failed" && "bad", role: "status" }, outcome),
    h("div.buttons.wide", conditions(view.conditions).map((condition) => pill(condition, "condition"))),
    receipt?.notes.map((note) => h("p.dim.small.wide", `Note: ${note}`)),
  );
}

// What a run has spent, while it goes and if it ends with no time to show.
function spending({ summary, cost, tool_calls: calls }) {
  if (!cost.calls.length) return null;
  const priced = cost.calls.reduce((sum, call) => sum + (call.cost_usd ?? 0), 0);
  const figure = cost.usd != null ? dollars(cost.usd) : priced ? `≥ ${dollars(priced)}` : "Unknown";
  const about = cost.calls.some((call) => call.usage.estimated) ? "~" : "";
  return h(
    "div.stats",
    { "data-key": "spending" },
    stat(summary.state === "running" ? "Cost so far" : "Spent", figure, cost.usd == null ? "a model has no price" : ""),
    stat("Tokens", `${about}${compact(cost.tokens)}`, counted(cost.calls.length, "model call")),
    calls.length > 0 && stat("Tool calls", String(calls.length), `the latest was ${calls.at(-1).tool}, at ${clock(calls.at(-1).at)}`),
  );
}

function headline(view) {
  const { receipt, cost } = view;
  const timing = receipt?.timing;
  if (!timing) return spending(view);
  const versus = Object.entries({ ...timing.baselines, ...timing.others }).map(([name, baseline]) => {
    const { figure, detail, isGain } = claim(timing, baseline);
    return stat(`Over ${name}`, figure, `${detail}${isGain ? "" : "; not claimed"}`, isGain ? "good" : "dim");
  });
  return h(
    "div.stats",
    { "data-key": "headline" },
    quiet(timing) && stat("Kernel", duration(timing.kernel_ms.median), timing.floor_ms ? `the floor is ${duration(timing.floor_ms)}` : ""),
    versus,
    timing.saved_bytes != null && stat("Peak memory", bytes(timing.peak_bytes), `eager takes ${bytes(timing.baselines.eager.peak_bytes)}`),
    stat("Gates", `${receipt.gates.filter((gate) => gate.passed).length} of ${receipt.gates.length}`, `${receipt.evidence}; seed ${receipt.seed}`),
    stat("Models", cost.calls.length ? (cost.usd ? dollars(cost.usd) : counted(cost.calls.length, "call")) : "None", cost.calls.length ? `${compact(cost.tokens)} tokens` : "nothing was spent"),
  );
}

function plots({ attempts }) {
  const timed = attempts.filter((attempt) => quiet(attempt.timing));
  if (!timed.length) return null;
  const best = timed.find((a) => a.is_kept) ?? timed.reduce((a, b) => (b.timing.kernel_ms.median < a.timing.kernel_ms.median ? b : a));
  return h(
    "div.pair",
    { "data-key": "plots" },
    card("Speed-up by attempt", h("span.dim.small", "99% intervals"), speedupPlot(attempts)),
    best.timing.roofline && card("Roofline", h("span.dim.small", `attempt ${best.id}; the roof as measured`), rooflinePlot(best.timing)),
  );
}

function timeline(view) {
  if (!view.timeline.length) return empty("No messages yet", "The run is waiting for its turn.");
  const row = (moment, k) => ({
    key: `moment ${k}`,
    kind: moment.kind === "error" ? "bad" : moment.text ? null : "dim",
    cells: [h("span.unbroken", clock(moment.at)), h("span.unbroken", `${moment.sender} → ${moment.recipient}`), moment.kind, moment.text, moment.duration_s ? duration(moment.duration_s * 1000) : ""],
  });
  return h("div.scroll", { tabindex: 0, role: "region", "aria-label": "Messages" }, table(["Time", "Between", "Type", "Says", "Took "], view.timeline.map(row)));
}

function costs(cost) {
  const row = ({ step, provider, model, usage, cost_usd: usd, duration_s: seconds, error }, k) => ({
    key: `call ${k}`,
    cells: [
      step,
      [`${provider}: ${model}`, error && h("span.note.bad", error)],
      ...[usage.input_tokens + usage.cache_write_tokens, usage.cache_read_tokens, usage.output_tokens].map((count) => `${usage.estimated && count ? "~" : ""}${compact(count)}`),
      usd == null ? "no price" : dollars(usd),
      duration(seconds * 1000),
    ],
  });
  return table(["Step", "Model", "In ", "Cached ", "Out ", "Cost ", "Took "], cost.calls.map(row));
}
