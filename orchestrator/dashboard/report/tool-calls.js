// What the agents' LLMs did with their tools: a line for each call, which opens to its arguments and its result.
import { listing } from "./attempts.js";
import { card, h } from "../widgets/dom.js";
import { clock, counted, duration } from "../widgets/format.js";

const EDIT_MARKS = { old: "-", new: "+" };

function callDetails(call, k, listings) {
  const plainRows = (text, mark = "") => text.split("\n").map((line) => [mark, null, [["", line]]]);
  const argument = ([name, value]) => [
    h("span.dim.small", name),
    listing(listings[`call ${k} ${name}`] ?? plainRows(value, EDIT_MARKS[name]), `${name} of call ${k + 1}`),
  ];
  const result = call.result && [
    h("span.dim.small", call.is_error ? "error" : "result"),
    h("pre.listing.output", { tabindex: 0, role: "region", "aria-label": `Result of call ${k + 1}` }, call.result),
  ];
  return h(
    "details.call",
    { "data-key": `call ${k}`, "data-same": `${call.at} ${call.summary}` },
    h("summary",
      h("span.dim", `${clock(call.at)} ${call.agent} ${call.attempt} `),
      h("code", { class: call.is_error && "bad" }, call.summary),
      h("span.dim.unbroken", call.duration_s ? ` ${duration(call.duration_s * 1000)}` : "")),
    Object.entries(call.arguments).map(argument),
    result,
  );
}

export function toolCalls({ tool_calls: calls, listings }) {
  if (!calls.length) return null;
  const aside = h("span.dim.small", `${counted(calls.length, "call")}; only the gates decide`);
  return card("Tool calls", aside, h("div", calls.map((call, k) => callDetails(call, k, listings))));
}
