// The view in which a person has a kernel of their own judged.
import { submit } from "../server/api.js";
import { codeForm } from "./code-form.js";
import { h } from "../widgets/dom.js";
import { onSubmit } from "../widgets/forms.js";
import { requestFields, VERDICT_OPTIONS } from "./options.js";
import { PROBLEM_BOX } from "./submit.js";
import { showVerdict, verdictList } from "./verdicts.js";

const BOXES = [
  { ...PROBLEM_BOX, filename: { ...PROBLEM_BOX.filename, label: "The problem's name" }, upload: "Upload a problem" },
  {
    name: "kernel",
    label: "The kernel's code",
    placeholder: "class ModelNew(torch.nn.Module):\n    def forward(self, x): ...",
    filename: { name: "kernel_filename", label: "The kernel's name", blank: "kernel.py" },
    upload: "Upload a kernel",
  },
];

export function judgePage(root, signal) {
  const form = h("form.card", { "aria-label": "Judge a kernel" });
  const { boxes, options, alert, notice, start } = codeForm("verdict", form, BOXES, VERDICT_OPTIONS);
  const column = (title, box) => h("div.column", h("div.card-head", h("h2", title), box.picker), box.area, h("div.fields", box.nameField));
  form.append(
    h("div.pair", column("The problem", boxes[0]), column("Your kernel", boxes[1])),
    notice, options, alert,
    h("div.buttons", h("button.primary", "Judge"), h("span.dim.small", "or Ctrl+Enter")),
  );
  start();
  onSubmit(form, alert, async (values) => {
    const { untimed, ...fields } = requestFields(VERDICT_OPTIONS, values);
    const [problem, kernel] = [values.filename.trim() || "problem.py", values.kernel_filename.trim() || "kernel.py"];
    const request = { problem: values.source, kernel: values.kernel, problem_filename: problem, kernel_filename: kernel, timing: !untimed, ...fields };
    const { id } = await submit("verdicts", request);
    if (!signal.aborted) showVerdict({ id, kernel, problem });
  });
  root.append(h("div.page-head", h("h1", "Judge a kernel"), h("p.dim", "It goes through the same gates as Fusewright's own kernels.")), form, verdictList(signal));
}
