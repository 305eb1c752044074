// Dialogs that ask, confirm or show.
import { h } from "./dom.js";
import { onSubmit, setValues, valuesOf } from "./forms.js";
import { ofThisTab } from "./storage.js";
import { toast } from "./toasts.js";

function open(title, content, buttons, attributes = {}) {
  const form = h("form", h("h2", title), content, h("div.buttons.end", buttons));
  const node = h("dialog", { "aria-label": title, onclose: () => node.remove(), ...attributes }, form);
  document.body.append(node);
  node.showModal();
  return node;
}

// Returns a signal of its closing. The focus starts on the content, so that a second Enter does not close it.
export function showDialog(title, content) {
  const closed = new AbortController();
  const region = h("div.column", { tabindex: -1, autofocus: true }, content);
  const node = open(title, region, h("button", { type: "button", onclick: () => node.close() }, "Close"), { class: "wide" });
  node.addEventListener("close", () => closed.abort());
  return closed.signal;
}

// It stays open and shows the error until `submit` succeeds, which is given the values and those that it opened with,
// and returns what to announce. Edits that a reload or Back interrupts are there when it is next opened.
export function askDialog(title, content, { verb, submit, danger }) {
  const [alert, edits] = [h("p.bad", { role: "alert" }), ofThisTab(`dialog ${title}`)];
  const dismiss = () => {
    edits.set(null);
    node.close();
  };
  const node = open(title, [content, alert], [h("button", { type: "button", onclick: dismiss }, "Cancel"), h("button", { class: danger ? "danger" : "primary" }, verb)]);
  const form = node.firstChild;
  const before = valuesOf(form);
  setValues(form, edits.get() ?? {});
  form.addEventListener("input", () => edits.set(Object.fromEntries(Object.entries(valuesOf(form)).filter(([name, value]) => value !== before[name]))));
  node.addEventListener("cancel", dismiss);
  onSubmit(form, alert, async (values) => {
    toast(await submit(values, before));
    dismiss();
  });
}
