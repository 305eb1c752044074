// Scaling, starting and stopping a deployment. Each says what it really did.
import { call, path } from "../server/api.js";
import { counted } from "../widgets/format.js";

let queue = Promise.resolve();

// Presses are taken in turn, each from what the one before it left, so that none is lost.
function inTurn(name, work) {
  const done = queue.then(async () => {
    const { deployments, agents } = await call("GET", "status");
    const found = deployments.find(({ spec }) => spec.name === name);
    if (!found) throw new Error(`${name} no longer exists.`);
    return work(found, agents.filter(({ deployment }) => deployment === name).length);
  });
  queue = done.catch(() => {});
  return done;
}

function described(name, { min, max }) {
  return min === max ? `${name} is set to ${counted(max, "replica")}.` : `${name} is set to between ${min} and ${counted(max, "replica")}, as its backlog needs.`;
}

// Adds or removes one replica. A range keeps its other end where it can.
function stepped({ min, max }, count, step) {
  if (min === max) return { min: min + step, max: max + step };
  if (step > 0) return { min: count + 1, max: Math.max(max, count + 1) };
  return count > min ? { min, max: count - 1 } : { min: min - 1, max };
}

export function scale(name, step) {
  return inTurn(name, async ({ spec, desired }, count) => {
    if (count + step < 0) return `${name} has no replica to remove.`;
    const replicas = stepped(spec.replicas, count, step);
    await call("POST", path`deployments/${name}/scale`, replicas);
    return described(name, replicas) + (count && !desired ? " It is stopped until you start it." : "");
  });
}

// A deployment that is scaled to none gets one replica, or there would be nothing to start.
export function start(name) {
  return inTurn(name, async ({ spec }, count) => {
    const replicas = { min: 1, max: Math.max(spec.replicas.max, 1) };
    if (!count) await call("POST", path`deployments/${name}/scale`, replicas);
    await call("POST", path`agents/${name}/start`);
    return `Asked ${name} to start.${count ? "" : ` ${described(name, replicas)}`}`;
  });
}
