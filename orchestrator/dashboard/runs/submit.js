// The form that starts a run, from pasted text, a file, an example or an earlier run.
import { call, path, submit } from "../server/api.js";
import { codeForm, prefill } from "./code-form.js";
import { h } from "../widgets/dom.js";
import { onSubmit, tickBox } from "../widgets/forms.js";
import { follow } from "../server/live.js";
import { formValues, requestFields, RUN_OPTIONS } from "./options.js";

export const PROBLEM_BOX = {
  name: "source",
  label: "The problem's code",
  placeholder: "class Model(torch.nn.Module):\n    def forward(self, x): ...\n\ndef get_inputs():\n    return [torch.randn(1024, 4096)]",
  filename: { name: "filename", label: "Name", blank: "problem.py" },
  upload: "Upload a file",
  hasOptions: true,
};
let isRetrying = false;

export function editAndRetry(order) {
  prefill("run", { source: order.source, filename: order.filename ?? "", ...formValues(RUN_OPTIONS, order), airgap: Boolean(order.airgap) });
  isRetrying = true;
  location.hash = "#/runs";
}

function exampleList(signal, choose) {
  const list = h("select", { "aria-label": "Start from an example" }, h("option", { value: "" }, "An example…"));
  let files;
  follow(signal, async () => {
    if (files) return;
    files = (await call("GET", "examples")).items;
    list.append(...files.map((file) => h("option", file.name)));
  });
  list.addEventListener("change", () => list.value && choose(files[list.selectedIndex - 1]));
  return list;
}

export function addRunForm(root, signal) {
  const form = h("form.card", { "aria-label": "New run" });
  const { boxes: [box], options, alert, notice, newCode, start } = codeForm("run", form, [PROBLEM_BOX], RUN_OPTIONS);
  const examples = exampleList(signal, ({ name, text }) => newCode(PROBLEM_BOX, { text, filename: name, isCopy: true }));
  examples.addEventListener("blur", () => (examples.value = "")); // So that the same one can be picked again.
  form.append(
    h("div.card-head", h("h2", "New run"), h("div.buttons", examples, box.picker)),
    box.area, notice, h("div.fields", box.nameField), options, alert,
    h("div.buttons", h("button.primary", "Optimise"), h("span.dim.small", "or Ctrl+Enter"), tickBox(["Use no language model ", h("code", "--airgap")], "airgap")),
  );
  start();
  onSubmit(form, alert, async (values) => {
    const order = { source: values.source, filename: values.filename.trim() || "problem.py", airgap: values.airgap, ...requestFields(RUN_OPTIONS, values) };
    const { id } = await submit("runs", order);
    if (signal.aborted) return;
    form.inert = true; // The view changes a moment later.
    location.hash = path`#/runs/${id}`;
  });
  root.append(form);
  if (isRetrying) box.area.focus();
  [options.open, isRetrying] = [isRetrying, false];
}
