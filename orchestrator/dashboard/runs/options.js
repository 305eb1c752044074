// The options of a run and of a verdict. Each shows its command-line flag, since that is how advice names it.
import { h } from "../widgets/dom.js";
import { filePicker, onDrop, textOf } from "../widgets/files.js";
import { codeBox, field, invalid, tickBox } from "../widgets/forms.js";

const number = (attributes) => ({ type: "number", placeholder: "default", ...attributes });
// An option with no `input` is a box to tick. `budget` is its name in the request's `budget`.
// One with a `filename` is a file's text, and that option holds the file's name.
const OF_A_PROBLEM = [
  { name: "set", label: "Sizes", flag: "--set", input: { placeholder: "rows=64 n=512" }, read: sizesIn },
  { name: "fit", label: "Shrink to fit", flag: "--fit", input: { placeholder: "64MB" } },
  { name: "dsl", label: "DSL", flag: "--dsl", input: { placeholder: "cpp, triton, cuda…" } },
  { name: "target", label: "Target", flag: "--target", input: { placeholder: "avx2, sm_90…" } },
  { name: "timeout", label: "Seconds a call", flag: "--timeout", input: number({ min: 0.001, max: 3600, step: "any", placeholder: "60" }) },
  { name: "eval", label: "Eval mode", flag: "--eval" },
  { name: "tf32", label: "Allow TF32", flag: "--tf32" },
  { name: "freeze", label: "The weights will not change", flag: "--freeze" },
  { name: "backward", label: "For training: gradients too", flag: "--backward" },
  { name: "max_autotune", label: "Time max-autotune too", flag: "--max-autotune" },
];
export const RUN_OPTIONS = [
  ...OF_A_PROBLEM,
  { name: "fresh", label: "Ignore remembered kernels", flag: "--fresh" },
  { name: "attempts", label: "Model attempts", flag: "--attempts", input: number({ min: 1, max: 200 }), budget: "attempts" },
  { name: "tool_calls", label: "Tool calls an attempt", flag: "--max-tool-calls", input: number({ min: 0, max: 200 }), budget: "tool_calls" },
  { name: "usd", label: "Most dollars", flag: "--max-usd", input: number({ min: 0.0001, step: "any" }), budget: "usd" },
  { name: "tokens", label: "Most tokens", flag: "--max-tokens", input: number({ min: 1 }), budget: "tokens" },
  { name: "seconds", label: "Search seconds", flag: "--max-time", input: number({ min: 0.001, step: "any" }), budget: "seconds" },
  { name: "parallel", label: "Attempts at once", flag: "--parallel", input: number({ min: 1, max: 8 }), budget: "parallel" },
  { name: "budget_s", label: "Run seconds", flag: "budget_s", input: number({ min: 0.001, step: "any", placeholder: "1800" }) },
  { name: "kernel_filename", label: "Your kernel's name", flag: "kernel_filename", input: { placeholder: "kernel.py", maxlength: 200 } },
  { name: "kernel", label: "Start from your kernel", flag: "--from", input: { placeholder: "class ModelNew(torch.nn.Module): ..." }, filename: "kernel_filename" },
];
export const VERDICT_OPTIONS = [
  ...OF_A_PROBLEM,
  { name: "seed", label: "Seed", flag: "--seed", input: number({ min: 0, max: 2 ** 31 - 1, placeholder: "random" }) },
  { name: "allow_ops", label: "Leave to PyTorch", flag: "--allow-op", input: { placeholder: "mm, topk" }, read: (text) => text.split(/[\s,]+/).filter(Boolean) },
  { name: "untimed", label: "Do not time it", flag: "--no-timing" },
];

// `rows=64 shape=(2, 3)` as { rows: "64", shape: "(2, 3)" }. No part of the text is ever passed over.
function sizesIn(typed) {
  const text = typed.replace(/(^|\s)--set[\s=]/g, " ");
  // Separators count only outside quotes and brackets, so those are blanked out first.
  let bare = text.replace(/"[^"]*"|'[^']*'/g, (quoted) => "#".repeat(quoted.length));
  for (let before; before !== bare; ) [before, bare] = [bare, bare.replace(/[([{][^()[\]{}]*[)\]}]/g, (inner) => "#".repeat(inner.length))];
  const pair = /[\s,;]*([\p{L}_][\p{L}\p{N}_]*)\s*=\s*([^\s,;=:]+(?:\s*(?:[-+*/,]|\*\*|\/\/|<<)\s*\d[^\s,;=:]*)*)(?=[\s,;]|$)/duy;
  const sizes = new Map();
  for (let at = 0; /[^\s,;]/.test(bare.slice(at)); at = pair.lastIndex) {
    const found = pair.exec(bare);
    if (!found) throw invalid("set", `Sizes: “${text.slice(at).replace(/^[\s,;]+/, "").split(/\s/)[0]}” is not NAME=VALUE, as in rows=64 n=512.`);
    if (sizes.has(found[1])) throw invalid("set", `Sizes: ${found[1]} is given twice.`);
    sizes.set(found[1], text.slice(...found.indices[2]));
  }
  return Object.fromEntries(sizes);
}

function fileOption({ name, label, flag, input, filename }) {
  const [area, fault] = [codeBox(label, name, { ...input, required: false, rows: 5 }), h("span.bad", { "aria-live": "polite" })];
  function fill(text, file) {
    [area.value, area.form.elements[filename].value, fault.textContent] = [text, file.name, ""];
    area.dispatchEvent(new Event("input", { bubbles: true }));
  }
  const take = ([file]) => textOf(file).then((text) => fill(text, file), (error) => (fault.textContent = error.message));
  onDrop(area, take);
  return [h("div.buttons", h("span.dim", `${label} `, h("code", flag)), filePicker("Upload a kernel", take, { accept: ".py,.txt" }), fault), area];
}

// The closed panel still lists what is set, once `update` has been given the form's values.
export function optionsPanel(options) {
  const label = (option) => [`${option.label} `, h("code", option.flag)];
  const inForce = h("code.in-force");
  const node = h("details", h("summary", "Options ", inForce),
    h("div.fields", options.filter(({ input, filename }) => input && !filename).map((option) => field(label(option), option.name, option.input))),
    h("div.buttons", options.filter(({ input }) => !input).map((option) => tickBox(label(option), option.name))),
    options.filter(({ filename }) => filename).map(fileOption));
  function update(values) {
    const isSet = ({ name }) => values[name] && !options.some(({ filename }) => filename === name);
    const shown = ({ name, flag, input, filename }) => (filename ? `${flag} ${values[filename] || "kernel.py"}` : input ? `${flag} ${values[name]}` : flag);
    inForce.textContent = options.filter(isSet).map(shown).join("  ");
  }
  return { node, update };
}

// Turns a form's values into the fields of a request.
export function requestFields(options, values) {
  const fields = {};
  for (const { name, input, read, budget, filename } of options) {
    const given = input ? values[name].trim() : values[name];
    if (!given) continue;
    const value = filename ? values[name] : read ? read(given) : input?.type === "number" ? Number(given) : given;
    if (budget) fields.budget = { ...fields.budget, [budget]: value };
    else fields[name] = value;
  }
  return fields;
}

// Turns a request back into a form's values. An option that the request lacks is blank.
export function formValues(options, request) {
  const sizes = Object.entries(request.set ?? {}).map(([name, value]) => `${name}=${pythonOf(value)}`).join(" ");
  const valueOf = ({ name, input, budget }) => (name === "set" ? sizes : input ? String((budget ? request.budget?.[budget] : request[name]) ?? "") : Boolean(request[name]));
  return Object.fromEntries(options.map((option) => [option.name, valueOf(option)]));
}

function pythonOf(value) {
  if (Array.isArray(value)) return `[${value.map((part) => (typeof part === "string" ? JSON.stringify(part) : pythonOf(part))).join(", ")}]`;
  return typeof value === "string" ? value : ({ true: "True", false: "False", null: "None" }[value] ?? JSON.stringify(value));
}
