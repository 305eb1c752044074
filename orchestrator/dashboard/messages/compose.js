// The Console's form, which sends any message to any agent.
import { newKey } from "../server/api.js";
import { h, patch } from "../widgets/dom.js";
import { send } from "./exchanges.js";
import { base64Of, filePicker } from "../widgets/files.js";
import { codeBox, field, invalid, onSubmit, setValues, tickBox, valuesOf } from "../widgets/forms.js";
import { follow, latest } from "../server/live.js";
import { analysts, payloadTypes, pools, remembersConversations, replicas } from "../server/recipients.js";
import { HOLD_MS } from "../widgets/steady.js";
import { draft } from "../widgets/storage.js";
import { toast } from "../widgets/toasts.js";

const TEMPLATES = {
  chat: "Say something. Describe an operator to the planner, and it writes the reference for you to confirm.",
  analyze: "A question, such as: where does the time go? With no files, the analyst says how to record some.",
  plan: '{"problem": "<the text of a problem file>"}',
  design: '{"partition": ..., "machine": ...}',
  generate: '{"prepared": ..., "graph": ..., "schedules": ...}',
  verify: '{"problem": "<text>", "kernel": "<text>"}',
  optimize: '{"source": "<the text of a problem file>"}',
  cancel: '{"id": "<a message or a run>"}',
};

function parsed({ kind, text }) {
  try {
    const payload = JSON.parse(text);
    if (payload?.constructor === Object) return payload;
  } catch {
    // Reported below, like JSON that is not an object.
  }
  throw invalid("text", `The payload of \`${kind}\` is a JSON object, such as ${TEMPLATES[kind]}`);
}

function inquiry({ text, pasted, device, explain }, attached) {
  const documents = (role) => attached.filter((file) => file.role === role).map(({ name, base64 }) => ({ name, base64 }));
  const files = [...documents("run"), ...(pasted.trim() ? [{ name: "pasted", text: pasted }] : [])];
  return { question: text, files, baseline: documents("baseline"), device: device.trim() || null, explain };
}

// Returns the payload, and how the history shows it.
function compose(values, { attached, session }) {
  const { to, kind, text } = values;
  if (kind === "chat") return { to, kind, text, payload: { message: text, ...(remembersConversations(to) && { session }) } };
  if (kind !== "analyze" || /^\s*\{/.test(text)) return { to, kind, text, payload: parsed(values) };
  const shown = [text, ...attached.map(({ name, role }) => `[${role}: ${name}]`), values.pasted];
  return { to, kind, text: shown.filter(Boolean).join("\n"), payload: inquiry(values, attached) };
}

// `onStored` is called when a message is in the history, and `onSettled` when sending it has ended.
export function messageForm(signal, onStored, onSettled) {
  const stored = draft("message");
  let state = { values: { to: "planner", kind: "chat" }, attached: [], session: newKey(), ...stored.get() };
  const [recipient, kind] = [h("select", { name: "to", "aria-label": "To" }), h("select", { name: "kind", "aria-label": "Type" })];
  const text = h("textarea", { name: "text", rows: 4, "aria-label": "The message" });
  const [alert, attachments] = [h("p.bad", { role: "alert" }), h("div.buttons", { tabindex: -1 })];

  function save(changes = {}) {
    stored.set((state = { ...state, values: valuesOf(form), ...changes }));
    show();
  }

  const attach = (role) => async (files) => {
    try {
      const read = await Promise.all(files.map(async (file) => ({ id: newKey(), role, name: file.name, base64: await base64Of(file) })));
      save({ attached: [...state.attached, ...read] });
    } catch (error) {
      alert.textContent = error.message;
    }
  };
  const evidence = h("div.column",
    codeBox("A trace, counters, a log, source or a receipt", "pasted", { rows: 4, required: false, placeholder: "Paste a trace, counters, a log, source or a receipt, or attach files." }),
    h("div.buttons", filePicker("Attach files", attach("run"), { multiple: true }), filePicker("Attach a baseline", attach("baseline"), { multiple: true }), attachments),
    h("div.fields", field("Device, if the files do not say", "device", { placeholder: "H100" })),
    tickBox("Have a model add an explanation", "explain"));
  function forget() {
    save({ session: newKey() });
    toast("Your next message starts a new conversation.");
  }
  const startOver = h("button.quiet", { type: "button", onclick: forget }, "New conversation");

  // The chosen recipient stays listed even if it has gone, so that a message is refused and not sent to another.
  function showChoices({ to, kind: chosen }) {
    const option = (name) => h("option", { "data-key": name }, name);
    const others = new Set([...replicas(), to].filter((name) => ![...pools(), ...analysts()].includes(name)));
    const group = (label, names) => h("optgroup", { label }, names.map(option));
    patch(recipient, group("Pools", pools()), group("Analysis", analysts()), group("Replicas", [...others]));
    patch(kind, [...new Set([...payloadTypes(to), chosen])].map(option));
    if (recipient.value !== to) recipient.value = to;
    if (kind.value !== chosen) kind.value = chosen;
  }

  function show() {
    const { to, kind: chosen } = state.values;
    showChoices(state.values);
    [text.placeholder, text.required, evidence.hidden] = [TEMPLATES[chosen], chosen !== "analyze", chosen !== "analyze"];
    startOver.hidden = chosen !== "chat" || !remembersConversations(to);
    const remove = (file) => () => save({ attached: state.attached.filter(({ id }) => id !== file.id) });
    patch(attachments, state.attached.map((file) =>
      h("button.quiet", { type: "button", "data-key": file.id, "aria-label": `Remove ${file.name}`, onclick: remove(file) }, `${file.role}: ${file.name} ✕`)));
  }

  const form = h("form.card", { "aria-label": "New message" },
    h("div.fields", h("label", "To", recipient), h("label", "Type", kind)),
    text, evidence, alert,
    h("div.buttons", h("button.primary", "Send"), h("span.dim.small", "or Ctrl+Enter"), startOver));
  form.addEventListener("input", ({ target }) => {
    const values = valuesOf(form);
    const [before, now] = [payloadTypes(state.values.to), payloadTypes(values.to)];
    if (target === recipient && (!now.includes(values.kind) || before[0] !== now[0])) values.kind = now[0];
    if (target.name) save({ values });
  });
  let sentAt = -Infinity;
  onSubmit(form, alert, async (values) => {
    const message = compose(values, state);
    // An analysis keeps its files for the next question, so a second press would otherwise ask with no question.
    if (!values.text && performance.now() - sentAt < HOLD_MS) return;
    save();
    await send(message, onStored).finally(onSettled);
    sentAt = performance.now();
    if (signal.aborted && JSON.stringify(stored.get()) !== JSON.stringify(state)) return; // A later visit has its own draft.
    if (text.value.startsWith(values.text)) text.value = text.value.slice(values.text.length); // More may have been typed meanwhile.
    save();
  });
  show();
  setValues(form, state.values);
  follow(signal, async () => latest.status && show());
  return form;
}
