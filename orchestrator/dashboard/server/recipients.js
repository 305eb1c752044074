// Who can be written to, and what each accepts.
import { latest } from "./live.js";

const WORK = { planner: ["optimize", "plan"], designer: ["design"], "kernel-gen": ["generate"], verifier: ["verify"], runner: [] };
export const ANALYSTS = ["analyst", "analysis", "recommendation", "correctness", "compute", "memory", "latency", "diff"];

export const pools = () => [...new Set([...Object.keys(WORK), ...(latest.status?.own_agents ?? [])])];
export const replicas = () => (latest.status?.agents ?? []).map(({ id }) => id);
// A pool or a replica keeps its name, even if an analysis agent has it too.
export const analysts = () => ANALYSTS.filter((name) => ![...pools(), ...replicas()].includes(name));

const poolOf = (address) => latest.status?.agents.find(({ id }) => id === address)?.type ?? address;

// Returns the payload types that a recipient accepts, the usual one first.
export function payloadTypes(address) {
  if (analysts().includes(address)) return ["analyze", "chat", "cancel"];
  return ["chat", ...(Object.hasOwn(WORK, poolOf(address)) ? WORK[poolOf(address)] : []), "cancel"];
}

export function remembersConversations(address) {
  return poolOf(address) === "planner" || Boolean(latest.status?.own_agents.includes(poolOf(address)));
}
