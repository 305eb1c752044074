// The tables of deployments and their replicas, with their controls.
import { call, path } from "../server/api.js";
import { deleteDeployment, editDeployment, showLog } from "./deployments.js";
import { card, empty, h, pill, table } from "../widgets/dom.js";
import { compact, dollars, duration } from "../widgets/format.js";
import { scale, start } from "./scaling.js";
import { action, holdStill } from "../widgets/steady.js";
import { reporting } from "../widgets/toasts.js";
import { waitingFor } from "../server/waiting.js";

const HEADINGS = ["Name", "State", "Heartbeat ", "Restarts ", "Handled ", "Median / p95 ", "Errors ", "Tokens ", "Actions"];
const TONES = { running: "good", idle: "good", working: "busy", waiting: "busy", created: "busy", error: "bad" };

const opener = (text, subject, onclick) => h("button.quiet", { onclick, "data-key": text, "aria-label": `${text} ${subject}` }, text);

function control(verb, name, work) {
  const ask = () => call("POST", path`agents/${name}/${verb.toLowerCase()}`).then(() => `Asked ${name} to ${verb.toLowerCase()}.`);
  // Start and Stop are one button, which keeps the focus when it changes.
  return action("button.quiet", verb, work ?? ask, { "aria-label": `${verb} ${name}`, "data-key": verb === "Restart" ? verb : "power" });
}

function shownState(agent) {
  if (agent.draining) return "draining";
  if (agent.state !== "running") return agent.state;
  return agent.activity === "executing" ? "working" : waitingFor([agent]) ? "waiting" : "running";
}

const teamTitle = (team) => (team ? `Team ${team}` : "Standalone agents");
const groupTitle = (agent) => (agent.deployment ? teamTitle(agent.team) : agent.remote ? "Remote runners" : "Leaving");

// The filter's words are looked for in all that a row, its deployment and its card show.
export function replicaCards({ deployments, agents }, filter) {
  if (!deployments.length && !agents.length) {
    return card("No agents yet", null, empty("The fleet is empty", "A run needs a planner, a designer, a kernel-gen, a verifier and a runner. Add them with New deployment, or in the fleet file."));
  }
  const words = filter.toLowerCase().split(/\s+/);
  const matches = (...texts) => words.every((word) => texts.join(" ").toLowerCase().includes(word));
  const shown = Map.groupBy(agents.filter((a) => matches(a.id, a.type, shownState(a), waitingFor([a]), a.last_error, groupTitle(a))), (a) => a.deployment);
  const matching = deployments.filter((d) => shown.has(d.spec.name) || matches(d.spec.name, d.spec.type, teamTitle(d.spec.team), factsOf(d)));
  const cards = [...Map.groupBy(matching, (d) => d.spec.team)].map(([team, members]) =>
    card(teamTitle(team), null, table(HEADINGS, members.flatMap((d) => [deploymentRow(d), ...(shown.get(d.spec.name) ?? []).map(replicaRow)]))));
  for (const [title, members] of Map.groupBy(shown.get(null) ?? [], groupTitle)) cards.push(card(title, null, table(HEADINGS, members.map(replicaRow))));
  return cards.length ? cards : card("No match", null, empty("Nothing matches the filter", "Clear it to see every replica."));
}

function factsOf({ spec: { replicas: { min, max } }, ready, desired, backlog }) {
  return [`${ready} of ${desired} ready`, ...(min < max ? [`scales ${min} to ${max}`] : []), `backlog ${backlog}`];
}

function deploymentRow(deployment) {
  const { spec, spec: { name }, ready, desired } = deployment;
  function stepper(text, label, step) {
    function onclick() {
      holdStill();
      reporting(() => scale(name, step));
    }
    return h("button.quiet", { onclick, "data-key": label, "aria-label": `${label} ${name}` }, text);
  }
  const actions = [
    spec.team && [stepper("−", "Scale down", -1), stepper("+", "Scale up", 1), desired ? control("Stop", name) : control("Start", name, () => start(name))],
    opener("Edit", name, () => editDeployment(spec)),
    opener("Delete", name, () => deleteDeployment(name)),
  ];
  const [readiness, ...rest] = factsOf(deployment);
  const facts = h("span.overhang.dim", h("span", { class: ready < desired && "bad" }, readiness), rest.map((fact) => ` · ${fact}`));
  return { key: `deployment ${name}`, kind: "group", cells: [h("strong", spec.team ? spec.type : `${name} (${spec.type})`), facts, "", "", "", "", "", "", actions] };
}

function replicaRow(agent) {
  const { id, work, heartbeat_age_s: age } = agent;
  const [state, reasons] = [shownState(agent), waitingFor([agent])];
  const trouble = [agent.last_error && `Last error: ${agent.last_error}`, agent.retry_in_s && `next try in ${Math.ceil(agent.retry_in_s)} s`].filter(Boolean).join("; ");
  return {
    key: `replica ${id}`,
    kind: "member",
    cells: [
      [h("span.unbroken", id), trouble && h("span.note", { class: state === "error" && "bad" }, trouble)],
      [pill(state, TONES[state]), reasons && h("span.note", `${state === "waiting" ? "" : "and waiting "}for ${reasons}`)],
      age == null ? "none" : `${age.toFixed(1)} s ago`,
      String(agent.restarts),
      compact(agent.handled),
      work.median_s == null ? "–" : `${duration(work.median_s * 1000)} / ${duration(work.p95_s * 1000)}`,
      work.error_rate == null ? "–" : `${Math.round(100 * work.error_rate)}%`,
      work.tokens ? [compact(work.tokens), work.usd > 0 && h("span.note", dollars(work.usd))] : "–",
      [opener("Log", `of ${id}`, () => showLog(id)), agent.deployment && [control(agent.state === "stopped" ? "Start" : "Stop", id), control("Restart", id)]],
    ],
  };
}
