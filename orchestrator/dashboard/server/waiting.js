// Why something is waiting, as far as the fleet's status can say.
import { counted } from "../widgets/format.js";
import { latest } from "./live.js";
import { ANALYSTS } from "./recipients.js";

const UP = ["running", "idle", "waiting"];

// Says what a replica waits for, such as "an approval, a runner (3)".
export function waitingFor(replicas) {
  const counts = new Map();
  // A replica of an earlier release gives no reasons, and waits only for approvals.
  const reasonsOf = ({ state, waiting_for: reasons }) => Object.entries(state === "waiting" && !Object.keys(reasons).length ? { "an approval": 1 } : reasons);
  for (const [reason, count] of replicas.flatMap(reasonsOf)) counts.set(reason, (counts.get(reason) ?? 0) + count);
  return [...counts].map(([reason, count]) => (count > 1 ? `${reason} (${count})` : reason)).join(", ");
}

// Returns the replicas that take the mail of a pool or a replica.
function serving(address) {
  const { agents } = latest.status;
  const own = agents.filter(({ id }) => id === address);
  const pool = ANALYSTS.includes(address) ? "planner" : address;
  return own.length ? own : agents.filter(({ type, team }) => type === pool && (team || pool === "runner"));
}

// Returns a sentence if nothing is up to serve one of these addresses.
export function obstacle(...addresses) {
  const address = latest.status && addresses.find((one) => !serving(one).some(({ state }) => UP.includes(state)));
  if (!address) return "";
  const states = serving(address).map(({ state }) => state);
  const why = !states.length ? "has no replica" : states.includes("created") ? "is starting" : states.includes("error") ? "has crashed, and is being restarted" : "is stopped";
  return `It waits because ${ANALYSTS.includes(address) ? `the planner, which answers for ${address},` : address} ${why}.`;
}

// Says why a message to `address` waits. Its work also needs the `others`.
export function whyWaiting(address, ...others) {
  if (!latest.status) return "";
  const replicas = serving(address);
  const reasons = waitingFor(replicas);
  const backlog = latest.status.deployments.find(({ spec }) => spec.name === replicas[0]?.deployment)?.backlog;
  return obstacle(address, ...others) || (reasons ? `${address} is waiting for ${reasons}.` : `${address} is at work${backlog > 1 ? `, with ${counted(backlog, "message")} waiting or in hand` : ""}.`);
}
