// Toasts, and dialogs that ask, confirm or show.
import { h } from "./dom.js";

export function toast(text, tone = "") {
  const node = h("p.toast", { class: tone }, text);
  document.getElementById("toasts").append(node);
  setTimeout(() => node.remove(), tone ? 8000 : 3500);
}

export async function attempt(action, done) {
  try {
    await action();
    if (done) toast(done);
  } catch (error) {
    toast(error.message, "bad");
  }
}

export function field(label, name, attributes = {}) {
  return h("label", label, h("input", { name, autocomplete: "off", ...attributes }));
}

// With a `submit`, it stays open and shows the error until that succeeds.
export function dialog(title, content, { verb, submit, danger } = {}) {
  const problem = h("p.bad", { role: "alert" });
  const onsubmit = async (event) => {
    event.preventDefault();
    try {
      await submit(Object.fromEntries(new FormData(event.target)));
      node.close();
    } catch (error) {
      problem.textContent = error.message;
    }
  };
  const node = h(
    "dialog",
    { "aria-label": title, class: !submit && "wide", onclose: () => node.remove() },
    h("form", { onsubmit }, h("h2", title), content, problem,
      h("div.buttons.end",
        h("button", { type: "button", onclick: () => node.close() }, submit ? "Cancel" : "Close"),
        submit && h("button", { class: danger ? "danger" : "primary" }, verb))),
  );
  document.body.append(node);
  node.showModal();
  return node;
}
