// The form that starts a run, from pasted text, a file or an example.
import { call, newKey } from "./api.js";
import { field } from "./dialogs.js";
import { h } from "./dom.js";

const MOST_BYTES = 2_000_000;
let kept; // The whole form outlives a visit to another view: code that came back without its options would be a trap.
const PLACEHOLDER = "class Model(torch.nn.Module):\n    def forward(self, x): ...\n\ndef get_inputs():\n    return [torch.randn(1024, 4096)]";

async function textOf(file) {
  if (file.size > MOST_BYTES) throw new Error(`${file.name} is over the limit of 2 MB for a problem.`);
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { 0xff: "utf-16le", 0xfe: "utf-16be" }[bytes[0]] ?? "utf-8";
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    return new TextDecoder("windows-1252").decode(bytes);
  }
}

export function submitCard() {
  return (kept ??= submitForm());
}

function submitForm() {
  let key = newKey(); // So that a second click, or a retry, starts no second run.
  const problem = h("p.bad", { role: "alert" });
  const source = h("textarea", { name: "source", rows: 11, required: true, spellcheck: "false", wrap: "off", placeholder: PLACEHOLDER, "aria-label": "The problem's code" });
  const name = field("Name", "filename", { value: "problem.py", required: true, maxlength: 200 });
  const changed = () => {
    [key, problem.textContent] = [newKey(), ""];
  };
  const fill = (filename, text) => {
    [name.control.value, source.value] = [filename, text];
    changed();
  };
  const take = (file) => file && textOf(file).then((text) => fill(file.name, text), (error) => (problem.textContent = error.message));
  const picker = h("input", { type: "file", accept: ".py,.txt", hidden: true, onchange: () => take(picker.files[0]).then(() => (picker.value = "")) });
  const examples = h("select", { "aria-label": "Start from an example" }, h("option", { value: "" }, "An example…"));
  call("GET", "examples").then(({ items }) => {
    examples.append(...items.map((file) => h("option", file.name)));
    examples.onchange = () => examples.value && fill(examples.value, items[examples.selectedIndex - 1].text);
  }, () => {});
  source.ondragover = (event) => event.preventDefault();
  source.ondrop = (event) => event.dataTransfer.files.length && (event.preventDefault(), take(event.dataTransfer.files[0]));

  async function onsubmit(event) {
    event.preventDefault();
    const given = Object.fromEntries(new FormData(form));
    const budget = Object.fromEntries(["attempts", "usd"].filter((limit) => given[limit]).map((limit) => [limit, Number(given[limit])]));
    const order = { source: source.value, filename: given.filename, set: given.set.match(/\w+\s*=.*?(?=[,;\s]+\w+\s*=|$)/g) ?? given.set.split(/\s+/).filter(Boolean), fit: given.fit.trim() || null, budget };
    for (const flag of ["airgap", "eval", "freeze", "fresh"]) order[flag] = flag in given;
    try {
      const accepted = await call("POST", "runs", order, { "Idempotency-Key": key });
      key = newKey();
      location.hash = `#/runs/${encodeURIComponent(accepted.parent_id ?? accepted.id)}`;
    } catch (error) {
      problem.textContent = error.message;
    }
  }

  const tick = (label, flag) => h("label.tick-box", h("input", { type: "checkbox", name: flag }), label);
  const form = h(
    "form.card",
    { onsubmit, oninput: changed, "aria-label": "New run", onkeydown: (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && form.requestSubmit() },
    h("div.card-head", h("h2", "New run"), h("div.buttons", examples, h("button", { type: "button", onclick: () => picker.click() }, "Upload a file"), picker)),
    source,
    h("details", h("summary", "Options"),
      h("div.fields", name, field("Sizes", "set", { placeholder: "rows=64 n=512" }), field("Shrink to fit", "fit", { placeholder: "64MB" }),
        field("Model attempts", "attempts", { type: "number", min: 1, max: 200, placeholder: "default" }), field("Most dollars", "usd", { type: "number", min: 0.01, step: "any", placeholder: "default" })),
      h("div.buttons", tick("Eval mode", "eval"), tick("The weights will not change", "freeze"), tick("Ignore remembered kernels", "fresh"))),
    problem,
    h("div.buttons", h("button.primary", "Optimise"), tick("Use no language model", "airgap")),
  );
  return form;
}
