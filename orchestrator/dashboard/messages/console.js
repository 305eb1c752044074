// The Console: the message form, and below it what was sent and what came back.
import { call, cancel, path } from "../server/api.js";
import { approvalItem, decide } from "./approvals.js";
import { messageForm } from "./compose.js";
import { card, empty, h, pill } from "../widgets/dom.js";
import { exchanges, fetchReplies, inFlight, replyTo } from "./exchanges.js";
import { duration, stateOf, toneOf } from "../widgets/format.js";
import { follow } from "../server/live.js";
import { gistOf } from "./replies.js";
import { action, redraw } from "../widgets/steady.js";
import { verdictDetail } from "../runs/verdicts.js";
import { whyWaiting } from "../server/waiting.js";

const mayNeedAnAnswer = (exchange) => (replyTo(exchange) ? replyTo(exchange).payload.reference && !exchange.decision : !exchange.gone);

export function consolePage(root, signal) {
  const history = h("div.column", { tabindex: -1 });
  let approvals = null; // Null until it is known which are pending.
  function show() {
    const sent = exchanges.all().map((exchange) => exchangeCard(exchange, approvals));
    redraw(history, sent.length ? sent : card("Replies", null, empty("Nothing sent yet", "Say hello to any agent, and it tells you what it accepts.")));
  }
  const refresh = follow(signal, async () => {
    await fetchReplies();
    approvals = exchanges.all().some(mayNeedAnAnswer) ? (await call("GET", "approvals?limit=1000")).items : null;
    show();
  });
  root.append(h("div.page-head", h("h1", "Console")), messageForm(signal, show, refresh), history);
  show();
}

// Returns a message's state and, if it has no reply, the reason.
function standing(exchange, asked) {
  const reply = replyTo(exchange);
  if (reply) return [stateOf(reply)];
  if (exchange.gone) return ["expired", "The stack no longer has its result."];
  if (inFlight.has(exchange.id)) return ["sending"];
  if (!exchange.follow) return ["not delivered", "The stack does not have this message. Sending it again is safe."];
  if (asked.length) return ["waiting", "It waits for your answer."];
  if (exchange.run) return ["running", "Its run is in progress."];
  return ["waiting", whyWaiting(exchange.to, ...(["plan", "generate", "verify"].includes(exchange.kind) ? ["runner"] : []))];
}

function draftButtons({ id, decision }, approvals) {
  if (decision) return h("span.dim", { "data-key": "decision" }, decision === "approved" ? "Confirmed." : "Denied; nothing was run.");
  if (approvals && !approvals.some((approval) => approval.id === id)) return h("span.dim", { "data-key": "decision" }, "This was answered elsewhere, or has expired.");
  return [action("button.primary", "Confirm and optimise", () => decide(id, true)), action("button", "Deny", () => decide(id, false))];
}

function exchangeCard(exchange, approvals) {
  const { id, to, kind, text, follow: accepted } = exchange;
  const reply = replyTo(exchange);
  const asked = reply ? [] : (approvals ?? []).filter((approval) => approval.message === accepted);
  const [state, reason] = standing(exchange, asked);
  const run = exchange.run ?? reply?.payload.run_id;
  return h("article.card", { "data-key": id, tabindex: -1, "aria-label": `${kind} to ${to}` },
    h("div.card-head", { "data-key": "head" }, h("h2", `${kind} to ${to}`), pill(`${state}${reply?.duration_s ? ` in ${duration(reply.duration_s * 1000)}` : ""}`, toneOf(state))),
    h("pre.prose.scroll.dim", { "data-key": "sent" }, text),
    h("div", { "data-key": "said", role: "status" }, reply ? gistOf(reply) && h("pre.prose.reply", gistOf(reply)) : reason),
    reply?.payload.verdict?.gates && verdictDetail(reply.payload),
    asked.map(approvalItem),
    h("div.buttons", { "data-key": "buttons" },
      reply?.payload.reference && draftButtons(exchange, approvals),
      run && h("a", { "data-key": "run", href: path`#/runs/${run}` }, "Open the run"),
      ["waiting", "running"].includes(state) && action("button", "Cancel", () => cancel(accepted))),
    reply && h("details", { "data-key": "envelope", "data-same": reply.id }, h("summary", "The envelope"), h("pre.prose.scroll", { tabindex: 0 }, JSON.stringify(reply, null, 2))));
}
