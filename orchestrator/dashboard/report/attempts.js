// A run's tree of attempts, and the gates, sketch and code of the one that is chosen.
import { empty, h, pill, table } from "../widgets/dom.js";
import { bytes, claim, duration, quiet, toneOf } from "../widgets/format.js";

export function listing(rows, label) {
  const marks = { "+": "added", "-": "removed", "...": "gap" };
  const line = ([mark, number, pieces]) =>
    h(
      "span.line",
      { class: marks[mark], "data-number": mark === "..." ? "⋯" : (number ?? ""), "data-mark": mark.length === 1 ? mark : "" },
      pieces.map(([style, text]) => (style ? h("span", { class: `code-${style}` }, text) : text)),
      "\n",
    );
  return h("pre.listing", { tabindex: 0, role: "region", "aria-label": label, "data-same": `${label} ${rows.length}` }, h("code", rows.map(line)));
}

export function gateList(gates) {
  const item = (gate) =>
    h("li", h("span.tick-mark", { class: gate.passed ? "good" : "bad", role: "img", "aria-label": gate.passed ? "passed" : "failed" }, gate.passed ? "✓" : "✕"),
      h("strong", gate.gate), h("div", gate.detail, gate.notes.map((note) => h("span.note", note)),
        gate.excerpt ? h("pre.scroll", { tabindex: 0, role: "region", "aria-label": "The values around the first wrong one" }, gate.excerpt) : null));
  return h("ul.gates", gates.map(item));
}

export function timingTable(timing) {
  if (timing.contention) return h("p.aside", `The timing decided nothing: ${timing.contention}.`);
  const spread = (t, launch) => [duration(t.median), h("span.note", `${duration(t.low)} to ${duration(t.high)}${launch ? `; launch ${duration(launch)}` : ""}`)];
  const rowsOf = (times, label) => [
    ...Object.entries({ ...times.baselines, ...times.others }).map(([name, b]) => [label(name), spread(b.time_ms, b.launch_ms), [claim(times, b).figure, h("span.note", claim(times, b).detail)]]),
    [label("kernel"), spread(times.kernel_ms, times.launch_ms), ""],
  ];
  const { graphs } = timing;
  const replayed = graphs && !graphs.contention ? rowsOf(graphs, (name) => `${name}, ${name in graphs.uncaptured ? "not captured" : "in a CUDA graph"}`) : [];
  return table(["Timed", "Median ", "Kernel's speed-up "], [...rowsOf(timing, String), ...replayed].map((cells) => ({ key: cells[0], cells })));
}

// A step of training is weighed by its memory too, which a busy machine does not disturb.
export function memoryTable(timing) {
  if (timing.saved_bytes == null) return null;
  const row = ([name, side]) => ({ key: name, cells: [name, bytes(side.peak_bytes), bytes(side.saved_bytes)] });
  return table(["Memory", "Peak ", "Saved for backward "], [...Object.entries(timing.baselines), ["kernel", timing]].map(row));
}

// The arrow keys move between tabs, as they do in any tab list.
export function tabs(label, panels, chosen, choose) {
  const names = Object.keys(panels).filter((name) => panels[name]);
  const current = names.includes(chosen) ? chosen : names[0];
  const onkeydown = (event) => {
    const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    if (!step) return;
    const [list, k] = [event.currentTarget, (names.indexOf(current) + step + names.length) % names.length];
    choose(names[k]);
    list.children[k].focus();
  };
  const tab = (name) =>
    h("button", { role: "tab", "data-key": name, "aria-selected": String(name === current), tabindex: name === current ? 0 : -1, onclick: () => choose(name) }, name);
  return [h("div.tabs", { role: "tablist", "aria-label": label, onkeydown }, names.map(tab)), h("div", { role: "tabpanel", "aria-label": current }, panels[current]())];
}

export function attemptTree(view, chosen, choose) {
  const node = (attempt) => {
    const children = view.attempts.filter((other) => other.parent === attempt.id);
    return h(
      "li",
      { "data-key": attempt.id },
      h("button.attempt", { "aria-pressed": String(attempt === chosen), onclick: () => choose(attempt.id) },
        h("span.dot", { class: toneOf(attempt.state) }), h("strong", attempt.id), attempt.move, attempt.is_kept && pill("kept", "good"),
        h("span.result", quiet(attempt.timing) ? duration(attempt.timing.kernel_ms.median) : attempt.state)),
      children.length > 0 && h("ul", children.map(node)),
    );
  };
  const branch = (title, members) =>
    h("li", h("span.branch", title), members.length ? h("ul", members.filter((a) => !a.parent).map(node)) : h("span.note", "not tried"));
  const own = (author) => view.attempts.filter((a) => a.author === author && a.idea == null);
  return h(
    "ul.tree",
    own("generator").length > 0 && branch("The generator", own("generator")),
    own("model").length > 0 && branch("From memory", own("model")),
    view.ideas.map((idea) => branch(idea.title, view.attempts.filter((a) => a.idea === idea.number))),
  );
}

export function attemptDetail(view, attempt, tab, chooseTab) {
  const idea = view.ideas.find((one) => one.number === attempt.idea);
  const [code, diff] = [view.listings[`code ${attempt.id}`], view.listings[`diff ${attempt.id}`]];
  const sketch = idea?.sketch || attempt.sketch;
  const waiting = attempt.state === "running";
  const panels = {
    Gates: () => [
      attempt.gates.length ? gateList(attempt.gates) : waiting ? empty("Under way", "Its gates appear here when they have run.") : empty("It was not judged", attempt.diagnosis || "The run ended first."),
      attempt.advice && h("p.aside", h("strong", "The verifier's reading: "), attempt.advice),
      attempt.timing && timingTable(attempt.timing),
      attempt.timing && memoryTable(attempt.timing),
    ],
    Sketch: (sketch || idea) && (() => [idea && h("p.aside", idea.reason), h("pre.prose", sketch)]),
    Code: code && (() => listing(code, `Code of ${attempt.id}`)),
    Changes: diff && (() => (diff.length ? listing(diff, `Changes from ${attempt.parent} to ${attempt.id}`) : empty("No change", `It is the same code as ${attempt.parent}.`))),
  };
  return h("div.detail", h("h3", `Attempt ${attempt.id} `, pill(attempt.state, toneOf(attempt.state))), tabs("The attempt", panels, tab, chooseTab));
}
