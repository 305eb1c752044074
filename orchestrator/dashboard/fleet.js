// The fleet: its health at a glance, then whatever needs a person, then every deployment and replica.
import { call, follow, latest, path } from "./api.js";
import { createDeployment, deleteDeployment, editDeployment, showLog } from "./deployments.js";
import { attempt } from "./dialogs.js";
import { card, empty, h, patch, pill, stat, table } from "./dom.js";
import { ago, compact, counted, dollars, duration } from "./format.js";

const HEADINGS = ["Name", "State", "Heartbeat ", "Restarts ", "Handled ", "Median / p95 ", "Errors ", "Tokens ", "Actions"];
const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);

export function fleetPage(root, signal) {
  const filter = h("input", { type: "search", placeholder: "Filter by name or state", "aria-label": "Filter the replicas", oninput: () => refresh() });
  const live = h("div.column");
  root.append(
    h("div.page-head", h("h1", "Fleet"), h("div.buttons", filter, h("button.primary", { onclick: createDeployment }, "New deployment"))),
    live,
  );
  const refresh = follow(signal, async () => {
    const { status } = latest;
    if (!status) return;
    const page = (wanted, address) => (wanted ? call("GET", address) : { items: [] });
    const [approvals, dead, events] = await Promise.all([
      page(status.approvals_pending, "approvals?limit=20"),
      page(status.dead_letters, "dead-letters?limit=20"),
      page(true, "events?limit=8"),
    ]);
    const attention = [approvalCard(approvals), deadLetterCard(dead)];
    const isUrgent = approvals.items.length + dead.items.length > 0;
    patch(
      live,
      status.faults.length > 0 && h("ul.faults", { "data-key": "faults" }, status.faults.slice(0, 6).map((fault) => h("li", fault)), status.faults.length > 6 && h("li", `and ${status.faults.length - 6} more`)),
      totals(status),
      isUrgent && h("div.pair", { "data-key": "attention" }, attention),
      teams(status, filter.value.trim().toLowerCase()),
      h("div.pair", { "data-key": "more" }, runnerCard(status), eventCard(events)),
      !isUrgent && h("div.pair", { "data-key": "attention" }, attention),
    );
  });
}

function totals({ deployments, agents, runs_in_progress: runs, spending }) {
  const [ready, desired] = [sum(deployments, (d) => d.ready), sum(deployments, (d) => d.desired)];
  const backlog = sum([...new Map(deployments.map((d) => [d.spec.team ? d.spec.type : d.spec.name, d.backlog])).values()], (n) => n);
  const [handled, errors] = [sum(agents, (a) => a.handled), sum(agents, (a) => a.work.errors)];
  const spent = (name) => sum(Object.values(spending), (pool) => pool[name]);
  return h(
    "div.stats",
    { "data-key": "totals" },
    stat("Replicas ready", `${ready} of ${desired}`, counted(sum(agents, (a) => a.restarts), "restart"), ready < desired ? "bad" : ""),
    stat("Runs in progress", runs, h("a", { href: "#/runs" }, "See the runs")),
    stat("Backlog", compact(backlog), "waiting or in hand"),
    stat("Error rate", handled ? `${((100 * errors) / handled).toFixed(1)}%` : "–", `of ${counted(handled, "message")}`),
    stat("Model cost", dollars(spent("usd")), `${compact(spent("tokens"))} tokens${spent("unpriced_tokens") ? `, ${compact(spent("unpriced_tokens"))} unpriced` : ""}`),
  );
}

function button(text, subject, onclick, disabled = false) {
  return h("button.quiet", { onclick, disabled, "aria-label": `${text} ${subject}` }, text);
}

const control = (verb, name) => button(verb, name, () => attempt(() => call("POST", path`agents/${name}/${verb.toLowerCase()}`), `Asked ${name} to ${verb.toLowerCase()}.`));

function teams({ deployments, agents }, wanted) {
  if (!deployments.length && !agents.length) {
    return card("No agents yet", null, empty("The fleet is empty", "A run needs a planner, a designer, a kernel-gen, a verifier and a runner. Add them with New deployment, or in the fleet file."));
  }
  const shown = Map.groupBy(agents.filter((a) => `${a.id} ${a.state}`.toLowerCase().includes(wanted)), (a) => a.deployment);
  const matching = deployments.filter((d) => shown.has(d.spec.name) || d.spec.name.toLowerCase().includes(wanted));
  const cards = [...Map.groupBy(matching, (d) => d.spec.team)].map(([team, members]) =>
    card(team ? `Team ${team}` : "Standalone agents", null, table(HEADINGS, members.flatMap((d) => [deploymentRow(d), ...(shown.get(d.spec.name) ?? []).map(replicaRow)]))));
  for (const [title, members] of Map.groupBy(shown.get(null) ?? [], (a) => (a.remote ? "Remote runners" : "Leaving"))) {
    cards.push(card(title, null, table(HEADINGS, members.map(replicaRow))));
  }
  return cards.length ? cards : card("No match", null, empty("Nothing matches the filter", "Clear it to see every replica."));
}

function deploymentRow({ spec, ready, desired, backlog }) {
  const { name, replicas: { min, max } } = spec;
  const scale = (text, label, step) => {
    const replicas = { min: min === max ? min + step : Math.min(min, max + step), max: max + step };
    const onclick = () => attempt(() => call("POST", path`deployments/${name}/scale`, replicas), `Scaling ${name} to ${replicas.max}.`);
    return h("button.quiet", { onclick, disabled: replicas.max < 0, "aria-label": `${label} ${name}` }, text);
  };
  const actions = [
    spec.team && [scale("−", "Scale down", -1), scale("+", "Scale up", 1), control(desired || !max ? "Stop" : "Start", name)],
    button("Edit", name, () => editDeployment(spec)),
    button("Delete", name, () => deleteDeployment(name)),
  ];
  const facts = [h("span", { class: ready < desired ? "bad" : null }, `${ready} of ${desired} ready`), min < max && ` · scales ${min} to ${max}`, ` · backlog ${backlog}`];
  return { key: `deployment ${name}`, kind: "group", cells: [h("strong", spec.team ? spec.type : `${name} (${spec.type})`), h("span.overhang.dim", facts), "", "", "", "", "", "", actions] };
}

function replicaRow(agent) {
  const { id, work, heartbeat_age_s: age } = agent;
  const state = agent.draining ? "draining" : agent.state === "running" && agent.activity === "executing" ? "working" : agent.state;
  const tone = { running: "good", idle: "good", working: "busy", waiting: "busy", created: "busy", error: "bad" }[state];
  const trouble = [agent.last_error && `Last error: ${agent.last_error}`, agent.retry_in_s && `next try in ${Math.ceil(agent.retry_in_s)} s`].filter(Boolean).join("; ");
  return {
    key: `replica ${id}`,
    kind: "member",
    cells: [
      [h("span.unbroken", id), trouble && h("span.note", { class: state === "error" && "bad" }, trouble)],
      pill(state, tone),
      age == null ? "none" : `${age.toFixed(1)} s ago`,
      String(agent.restarts),
      compact(agent.handled),
      work.median_s == null ? "–" : `${duration(work.median_s * 1000)} / ${duration(work.p95_s * 1000)}`,
      work.error_rate == null ? "–" : `${Math.round(100 * work.error_rate)}%`,
      work.tokens ? [compact(work.tokens), work.usd > 0 && h("span.note", dollars(work.usd))] : "–",
      [button("Log", `of ${id}`, () => showLog(id)), agent.deployment && [control(agent.state === "stopped" ? "Start" : "Stop", id), control("Restart", id)]],
    ],
  };
}

function runnerCard({ agents }) {
  const offers = agents.flatMap(({ id, offers: own }) => own.map((offer) => ({ id, ...offer })));
  const row = ({ id, dsl, machine }) => ({
    key: `${id} ${dsl}`,
    cells: [id, [machine.name, h("span.note", machine.device === "cpu" ? `${machine.target}, ${counted(machine.threads, "thread")}` : machine.target)], dsl],
  });
  return card("Runners", null, offers.length ? h("div.scroll", table(["Runner", "Device", "DSL"], offers.map(row))) : empty("No runner is up", "Nothing can be built or timed until one is."));
}

function eventCard({ items }) {
  const subject = (event) => (event.kind === "run" ? h("a", { href: path`#/runs/${event.subject}` }, event.text) : `${event.subject}: ${event.text}`);
  return card("Recent events", null, items.length ? h("ul.feed", items.map((event) => h("li", { "data-key": event.id }, h("span", subject(event)), h("span.dim.small", ago(event.at))))) : empty("Nothing has happened yet"));
}

function approvalCard({ items, total }) {
  const decide = (id, approve) => () =>
    attempt(async () => {
      const { started } = await call("POST", path`approvals/${id}`, { approve });
      if (started) location.hash = path`#/runs/${started}`;
    }, approve ? "Approved." : "Denied.");
  const item = (approval) =>
    h("article.request", { "data-key": approval.id },
      h("strong", `${approval.agent} asks to ${approval.tool}`),
      h("p.prose", approval.reason),
      Object.entries(approval.arguments).map(([name, value]) => [h("span.dim.small", name), h("pre.prose.scroll", { tabindex: 0 }, typeof value === "string" ? value : JSON.stringify(value, null, 2))]),
      h("div.buttons", h("button.primary", { onclick: decide(approval.id, true) }, "Approve"), h("button", { onclick: decide(approval.id, false) }, "Deny"),
        h("span.dim.small", `Unanswered, it is denied ${ago(new Date(approval.deadline * 1000).toISOString())}.`)));
  return card("Pending approvals", total > 0 && pill(total, "busy"), items.length ? items.map(item) : empty("Nothing is waiting for you", "When an agent needs a yes or a no, it asks here."));
}

function deadLetterCard({ items, total }) {
  const replay = (id) => button("Replay", id, () => attempt(() => call("POST", path`dead-letters/${id}/replay`), "Sent again."));
  const row = ({ message, address, died }) => ({ key: message.id, cells: [[message.payload_type, h("span.note", message.id)], address, ago(died), replay(message.id)] });
  return card("Dead letters", total > 0 && pill(total, "bad"), items.length ? table(["Message", "Mailbox", "Given up", "Actions"], items.map(row)) : empty("None", "A message that five workers die with ends up here, to be replayed."));
}
