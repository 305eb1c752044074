// A form that holds code and its options. It survives a reload, and whatever replaces the code can be undone.
// A file's name, and the options that describe a problem, go when that code goes.
import { h, patch } from "../widgets/dom.js";
import { filePicker, onDrop, textOf } from "../widgets/files.js";
import { codeBox, field, setValues, valuesOf } from "../widgets/forms.js";
import { formValues, optionsPanel } from "./options.js";
import { draft } from "../widgets/storage.js";

const MOST_EARLIER = 8;
const MOST_EARLIER_CHARACTERS = 500_000;

// `state` is { values, isCopy, earlier }. A copy is an example or a run as it came, and is not worth setting aside.
function replaced(state, values, isCopy) {
  const { values: old, earlier = [] } = state;
  const isWorthKeeping = !state.isCopy && (old?.source?.trim() || old?.kernel?.trim());
  const others = earlier.filter((one) => ![old, values].some((known) => JSON.stringify(known) === JSON.stringify(one)));
  let size = 0;
  const fits = (one, k) => (size += JSON.stringify(one).length) <= MOST_EARLIER_CHARACTERS || k === 0;
  return { values, isCopy, earlier: (isWorthKeeping ? [old, ...others] : others).slice(0, MOST_EARLIER).filter(fits) };
}

// Fills in a form that is not on the page.
export function prefill(name, values) {
  draft(name).set(replaced(draft(name).get() ?? {}, values, false));
}

// `boxes` are { name, label, placeholder, filename: { name, label, blank }, upload, hasOptions }.
// Returns the parts to lay out within `form`, and `start`, to be called once they are there.
export function codeForm(name, form, boxes, options) {
  const [stored, panel] = [draft(name), optionsPanel(options)];
  const [alert, notice] = [h("p.bad", { role: "alert" }), h("div.buttons", { tabindex: -1 })];
  // Limits on spending stay, since dropping one could cost money.
  const blankOptions = formValues(options.filter((option) => !option.budget), {});
  const blanksOf = (box) => ({ [box.filename.name]: "", ...(box.hasOptions && blankOptions) });
  let [state, dropped] = [stored.get() ?? {}, null];

  function save(next) {
    stored.set((state = next));
    alert.textContent = "";
    show();
  }

  function show() {
    panel.update(state.values ?? {});
    const small = (text, key, onclick) => h("button.link.small", { type: "button", "data-key": key, onclick }, text);
    const putBack = (values, k) => small(titleOf(values), `earlier ${k}`, () => replace(values));
    patch(notice,
      dropped && [h("span.dim.small", { role: "status" }, "This is new code, so the name and options were cleared."), small("Keep them", "keep", keepDropped)],
      state.earlier?.length > 0 && [h("span.dim.small", "Put back an earlier draft:"), state.earlier.map(putBack)]);
  }

  function titleOf(values) {
    const lines = boxes.reduce((count, box) => count + values[box.name].trim().split("\n").length, 0);
    return `${boxes.map((box) => values[box.filename.name] || box.filename.blank).join(" and ")} (${lines} ${lines === 1 ? "line" : "lines"})`;
  }

  function keepDropped() {
    setValues(form, dropped);
    dropped = null;
    save({ ...state, values: valuesOf(form) });
  }

  function replace(values, isCopy = false, lost = null) {
    setValues(form, values);
    dropped = lost;
    save(replaced(state, valuesOf(form), isCopy));
  }

  // With no `text`, the box already holds the new code.
  function newCode(box, { text, filename = "", isCopy = false } = {}) {
    const old = state.values ?? {};
    const blanks = old[box.name]?.trim() ? blanksOf(box) : {};
    const lost = Object.keys(blanks).filter((key) => old[key] && !(filename && key === box.filename.name));
    const values = { ...blanks, ...(text !== undefined && { [box.name]: text, [box.filename.name]: filename }) };
    replace(values, isCopy, lost.length ? Object.fromEntries(lost.map((key) => [key, old[key]])) : null);
  }

  function parts(box) {
    const area = codeBox(box.label, box.name, { placeholder: box.placeholder });
    const take = ([file]) => textOf(file).then((text) => newCode(box, { text, filename: file.name }), (error) => (alert.textContent = error.message));
    let isWhole = false;
    area.addEventListener("beforeinput", () => {
      const { value, selectionStart: start, selectionEnd: end } = area;
      isWhole = Boolean(value.trim()) && !(value.slice(0, start) + value.slice(end)).trim();
    });
    area.addEventListener("input", (event) => {
      if (!isWhole && (area.value || !state.values?.[box.name]?.trim())) return;
      event.stopPropagation();
      newCode(box);
    });
    onDrop(area, take);
    const nameField = field(box.filename.label, box.filename.name, { placeholder: box.filename.blank, maxlength: 200 });
    return { area, nameField, picker: filePicker(box.upload, take, { accept: ".py,.txt" }) };
  }

  function start() {
    setValues(form, state.values ?? {});
    form.addEventListener("input", ({ target }) => target.name && save({ ...state, values: valuesOf(form), isCopy: false }));
    show();
  }

  return { boxes: boxes.map(parts), options: panel.node, alert, notice, newCode, start };
}
