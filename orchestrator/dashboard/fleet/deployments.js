// The dialogs that create, edit and delete a deployment, and that show a replica's log.
import { call, path } from "../server/api.js";
import { askDialog, showDialog } from "../widgets/dialogs.js";
import { empty, h, patch } from "../widgets/dom.js";
import { clock } from "../widgets/format.js";
import { field } from "../widgets/forms.js";
import { follow } from "../server/live.js";
import { pools } from "../server/recipients.js";

function specFields({ team, replicas, concurrency, limits }) {
  const count = { type: "number", min: 0, max: 200, required: true };
  return h(
    "div.fields",
    team !== null && [field("Fewest replicas", "min", { ...count, value: replicas.min }), field("Most replicas", "max", { ...count, value: replicas.max })],
    field("Messages at once", "concurrency", { type: "number", min: 1, max: 32, required: true, value: concurrency }),
    field("Memory", "memory", { placeholder: "such as 512MB", value: limits.memory && (limits.memory % 1e6 ? limits.memory : `${limits.memory / 1e6}MB`) }),
    field("CPUs", "cpus", { type: "number", min: 0.01, step: "any", placeholder: "default", value: limits.cpus }),
    field("Processes", "pids", { type: "number", min: 16, placeholder: "default", value: limits.pids }),
  );
}

function specOf({ min, max, concurrency, memory, cpus, pids }) {
  const limits = { memory: memory.trim() || null, cpus: cpus || null, pids: pids || null };
  return { replicas: min === undefined ? null : { min, max }, concurrency, limits };
}

export function createDeployment() {
  const content = [
    h("div.fields",
      h("label", "Type", h("select", { name: "type" }, pools().map((pool) => h("option", pool)))),
      h("label", "Placed", h("select", { name: "place" }, h("option", { value: "team" }, "in a team"), h("option", { value: "name" }, "standalone")))),
    field("Name of the team, or of the standalone agent", "label", { required: true }),
    specFields({ replicas: { min: 1, max: 1 }, concurrency: 8, limits: {} }),
  ];
  const submit = async (given) => {
    const made = await call("POST", "deployments", { type: given.type, [given.place]: given.label.trim(), ...specOf(given) });
    return `Created ${made.name}.`;
  };
  askDialog("New deployment", content, { verb: "Create", submit });
}

export function editDeployment(spec) {
  const note = h("p.dim.small", "Between the fewest and the most, it follows the backlog. Other changes roll its replicas one at a time.");
  // Only the fields that were touched are sent, since someone else may have changed the rest meanwhile.
  const differing = (now, was) => Object.fromEntries(Object.entries(now).filter(([key, value]) => JSON.stringify(value) !== JSON.stringify(was[key])));
  async function submit(given, opened) {
    const [now, before] = [specOf(given), specOf(opened)];
    if (!Object.keys(differing(now, before)).length) return "Nothing was changed.";
    await call("PATCH", path`deployments/${spec.name}`, { ...differing(now, before), limits: differing(now.limits, before.limits) });
    return `Saved ${spec.name}.`;
  }
  askDialog(`Edit ${spec.name}`, [specFields(spec), note], { verb: "Save", submit });
}

export function deleteDeployment(name) {
  const submit = () => call("DELETE", path`deployments/${name}`).then(() => `Deleting ${name}.`);
  askDialog(`Delete ${name}?`, h("p", "Its replicas finish their work first, and their mail goes to the pool."), { verb: "Delete", submit, danger: true });
}

export function showLog(name) {
  const lines = h("div.scroll.log", { tabindex: 0, role: "region", "aria-label": "Log, newest first" });
  follow(showDialog(`Log of ${name}`, lines), async () => {
    const { items } = await call("GET", path`agents/${name}/logs`);
    const line = ({ at, level, text }) => h("p", { class: level !== "info" && "bad" }, h("span.dim", clock(at)), h("span", text));
    patch(lines, items.length ? items.map(line) : empty("Nothing logged yet", "Lines appear with the replica's next heartbeat."));
  });
}
