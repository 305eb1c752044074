// Fields, and forms that keep what was typed, say what is wrong with it, and are sent once.
import { h } from "./dom.js";
import { suspend } from "./steady.js";

export function field(label, name, attributes = {}) {
  return h("label", h("span", label), h("input", { name, autocomplete: "off", ...attributes }));
}

export function tickBox(label, name) {
  return h("label.tick-box", h("input", { type: "checkbox", name }), h("span", label));
}

export function codeBox(label, name, attributes = {}) {
  return h("textarea", { name, rows: 11, required: true, spellcheck: "false", wrap: "off", "aria-label": label, ...attributes });
}

const named = (form) => [...form.elements].filter((control) => control.name);

// Returns a form's values by name: text, or whether a box is ticked.
export function valuesOf(form) {
  return Object.fromEntries(named(form).map((control) => [control.name, control.type === "checkbox" ? control.checked : control.value]));
}

export function setValues(form, values) {
  for (const control of named(form).filter(({ name }) => name in values)) {
    control[control.type === "checkbox" ? "checked" : "value"] = values[control.name];
  }
}

// An error that belongs to the field of that name.
export const invalid = (name, message) => Object.assign(new Error(message), { field: name });

function checkFields(form) {
  const wrong = named(form).find((control) => !control.disabled && !control.validity.valid);
  if (wrong) throw invalid(wrong.name, `${wrong.ariaLabel ?? wrong.labels[0].firstChild.textContent}: ${wrong.validationMessage}`);
}

// Has `form` call `send` with its values, on its button or Ctrl+Enter. What that throws is shown in `alert`.
export function onSubmit(form, alert, send) {
  let isSending = false;
  async function sending() {
    [isSending, alert.textContent] = [true, ""];
    try {
      checkFields(form);
      await send(valuesOf(form));
    } catch (error) {
      alert.textContent = error.message;
      const control = error.field && form.elements[error.field];
      control?.closest("details")?.setAttribute("open", "");
      control?.focus();
    }
    isSending = false;
  }
  form.noValidate = true; // The browser's own check says nothing of a field that is out of sight.
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!isSending) suspend(form.querySelector("button:not([type=button])"), sending());
  });
  form.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    if (!event.repeat) form.requestSubmit();
  });
}
