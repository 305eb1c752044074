// Requests that wait for a person's yes or no.
import { call, path } from "../server/api.js";
import { card, h } from "../widgets/dom.js";
import { exchanges } from "./exchanges.js";
import { ago } from "../widgets/format.js";
import { pagedList } from "../server/paging.js";
import { action } from "../widgets/steady.js";

// Giving the same answer again changes nothing, and names the same run.
export async function decide(id, approve) {
  const { started, state, agent, tool } = await call("POST", path`approvals/${id}`, { approve });
  exchanges.update(id, { decision: state, run: started });
  if (started) location.hash = path`#/runs/${started}`;
  return `${approve ? "Approved" : "Denied"}: ${agent}, ${tool}.`;
}

export function approvalItem({ id, agent, tool, reason, arguments: given, deadline }) {
  return h("article.request", { "data-key": `approval ${id}` },
    h("strong", `${agent} asks to ${tool}`),
    h("p.prose", reason),
    Object.entries(given).map(([name, value]) => [h("span.dim.small", name), h("pre.prose.scroll", { tabindex: 0 }, typeof value === "string" ? value : JSON.stringify(value, null, 2))]),
    h("div.buttons", action("button.primary", "Approve", () => decide(id, true)), action("button", "Deny", () => decide(id, false)),
      h("span.dim.small", `Unanswered, it is denied ${ago(new Date(deadline * 1000).toISOString())}.`)));
}

export function approvalList(signal) {
  const draw = ({ items }, pager) => card("Pending approvals", items.length ? pager : h("span.dim", "None. An agent that needs a yes or a no asks here."), items.map(approvalItem));
  return pagedList(signal, "approvals", 10, draw, ["Earlier", "Later"]);
}
