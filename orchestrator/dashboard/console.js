// Sends any message to any agent, and shows what comes back.
import { call, follow, latest, newKey, path } from "./api.js";
import { pools } from "./deployments.js";
import { attempt } from "./dialogs.js";
import { card, empty, h, patch, pill } from "./dom.js";
import { duration } from "./format.js";

const exchanges = []; // They outlive a visit to another view.
const TEMPLATES = {
  chat: "Say something. Describe an operator to the planner, and it writes the reference for you to confirm.",
  plan: '{"problem": "<the text of a problem file>"}',
  design: '{"partition": ..., "machine": ...}',
  generate: '{"prepared": ..., "graph": ..., "schedules": ...}',
  verify: '{"problem": "<text>", "kernel": "<text>"}',
  optimize: '{"source": "<the text of a problem file>"}',
  cancel: '{"id": "<a message or a run>"}',
};

export function consolePage(root, signal) {
  const recipient = h("select", { name: "to" });
  const text = h("textarea", { name: "text", rows: 4, required: true, placeholder: TEMPLATES.chat, "aria-label": "The message" });
  const kind = h("select", { name: "kind", onchange: () => (text.placeholder = TEMPLATES[kind.value]) }, Object.keys(TEMPLATES).map((name) => h("option", name)));
  const [problem, history] = [h("p.bad", { role: "alert" }), h("div.column", { "aria-live": "polite" })];
  let isSending = false;

  async function onsubmit(event) {
    event.preventDefault();
    if (isSending) return;
    [isSending, problem.textContent] = [true, ""];
    try {
      const payload = kind.value === "chat" ? { message: text.value } : JSON.parse(text.value);
      const sent = { id: newKey(), to: recipient.value, kind: kind.value, text: text.value };
      const answer = await call("POST", path`v1/agents/${sent.to}/messages?wait_s=0.5`, { id: sent.id, sender: "console", payload_type: sent.kind, payload });
      exchanges.unshift({ ...sent, reply: answer.payload && answer });
      text.value = "";
      refresh();
    } catch (error) {
      problem.textContent = error instanceof SyntaxError ? `The payload of a ${kind.value} is JSON, and this is not: ${error.message}` : error.message;
    }
    isSending = false;
  }

  const form = h(
    "form.card",
    { onsubmit, onkeydown: (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && form.requestSubmit() },
    h("div.fields", h("label", "To", recipient), h("label", "Type", kind)),
    text,
    problem,
    h("div.buttons", h("button.primary", "Send"), h("span.dim.small", "or Ctrl+Enter")),
  );
  root.append(h("div.page-head", h("h1", "Console")), form, history);
  const refresh = follow(signal, async () => {
    const option = (name) => h("option", { "data-key": name }, name);
    // The chosen one stays listed even if it has gone, so that a message is refused and not sent to another.
    const replicas = new Set([...(latest.status?.agents ?? []).map((agent) => agent.id), recipient.value].filter((name) => name && !pools().includes(name)));
    patch(recipient, h("optgroup", { label: "Pools" }, pools().map(option)), h("optgroup", { label: "Replicas" }, [...replicas].map(option)));
    const show = () => patch(history, exchanges.length ? exchanges.map(exchange) : card("Replies", null, empty("Nothing sent yet", "Say hello to any agent, and it tells you what it accepts.")));
    show();
    for (const waiting of exchanges.filter((one) => !one.reply)) {
      const answer = await call("GET", path`messages/${waiting.id}`);
      waiting.reply = answer.payload && answer;
    }
    show();
  });
}

function exchange({ id, to, kind, text, reply }) {
  const payload = reply?.payload ?? {};
  const gist = (payload.message || (payload.data != null ? JSON.stringify(payload.data, null, 2) : null)) ?? payload.diagnosis ?? payload.reason ?? payload.sketch ?? payload.receipt?.summary;
  const confirm = () => attempt(async () => (location.hash = path`#/runs/${(await call("POST", path`approvals/${id}`, { approve: true })).started}`));
  return h(
    "article.card",
    { "data-key": id },
    h("div.card-head", h("h2", `${kind} to ${to}`), reply ? pill(`${reply.payload_type}${reply.duration_s ? ` in ${duration(reply.duration_s * 1000)}` : ""}`, reply.payload_type === "error" ? "bad" : "good") : pill("waiting", "busy")),
    h("pre.prose.scroll.dim", text),
    gist && h("pre.prose.reply", String(gist)),
    h("div.buttons",
      payload.reference && h("button.primary", { onclick: confirm }, "Confirm and optimise"),
      kind === "optimize" && h("a", { href: path`#/runs/${id}` }, "Open the run"),
      !reply && h("button", { onclick: () => attempt(() => call("POST", path`messages/${id}/cancel`)) }, "Cancel")),
    reply && h("details", h("summary", "The envelope"), h("pre.prose.scroll", { tabindex: 0 }, JSON.stringify(reply, null, 2))),
  );
}
