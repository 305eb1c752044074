// The fleet: its health at a glance, then whatever needs a person, then every deployment and replica.
import { path } from "../server/api.js";
import { approvalList } from "../messages/approvals.js";
import { deadLetterList } from "./dead-letters.js";
import { createDeployment } from "./deployments.js";
import { card, empty, h, stat, table } from "../widgets/dom.js";
import { ago, compact, counted, dollars } from "../widgets/format.js";
import { follow, latest } from "../server/live.js";
import { pagedList } from "../server/paging.js";
import { replicaCards } from "./replicas.js";
import { redraw } from "../widgets/steady.js";
import { ofThisTab } from "../widgets/storage.js";

const MOST_FAULTS = 6;
const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);

export function fleetPage(root, signal) {
  const wanted = ofThisTab("filter");
  function oninput() {
    wanted.set(filter.value);
    refresh();
  }
  const filter = h("input", { type: "search", value: wanted.get(), placeholder: "Filter by name, type or state", size: 26, "aria-label": "Filter the replicas", oninput });
  const [health, teams, runners] = [h("div.column"), h("div.column", { tabindex: -1 }), h("div.column")];
  root.append(
    h("div.page-head", h("h1", "Fleet"), h("div.buttons", filter, h("button.primary", { onclick: createDeployment }, "New deployment"))),
    health, approvalList(signal), deadLetterList(signal), teams,
    h("div.pair", runners, pagedList(signal, "events", 10, eventCard)),
  );
  const refresh = follow(signal, async () => {
    const { status } = latest;
    if (!status) return;
    redraw(health, faultList(status), totals(status));
    redraw(teams, replicaCards(status, filter.value));
    redraw(runners, runnerCard(status));
  });
}

function faultList({ faults }) {
  const [first, rest] = [faults.slice(0, MOST_FAULTS), faults.slice(MOST_FAULTS)].map((some) => some.map((fault) => h("li", fault)));
  return first.length > 0 && h("div.faults", { "data-key": "faults" }, h("ul", first), rest.length > 0 && h("details", h("summary", `and ${rest.length} more`), h("ul", rest)));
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

function runnerCard({ agents }) {
  const offers = agents.flatMap(({ id, offers: own }) => own.map((offer) => ({ id, ...offer })));
  const row = ({ id, dsl, machine }) => ({
    key: `${id} ${dsl}`,
    cells: [id, [machine.name, h("span.note", machine.device === "cpu" ? `${machine.target}, ${counted(machine.threads, "thread")}` : machine.target)], dsl],
  });
  return card("Runners", null, offers.length ? h("div.scroll", table(["Runner", "Device", "DSL"], offers.map(row))) : empty("No runner is up", "Nothing can be built or timed until one is."));
}

function eventCard({ items }, pager) {
  const subject = (event) => (event.kind === "run" ? h("a", { href: path`#/runs/${event.subject}` }, event.text) : `${event.subject}: ${event.text}`);
  const item = (event) => h("li", { "data-key": event.id }, h("span", subject(event)), h("span.dim.small", { title: event.at }, ago(event.at)));
  return card("Events", pager, items.length ? h("ul.feed", items.map(item)) : empty("Nothing has happened yet"));
}
