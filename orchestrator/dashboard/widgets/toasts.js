// Short notices of what an action did.
import { h } from "./dom.js";

export function toast(text, tone = "") {
  const node = h("p.toast", { class: tone }, text);
  document.getElementById("toasts").append(node);
  setTimeout(() => node.remove(), tone ? 10_000 : 5000);
}

// Shows what `work` returns, if that is text, or the error that it ends in.
export async function reporting(work) {
  try {
    const said = await work();
    if (typeof said === "string") toast(said);
  } catch (error) {
    toast(error.message, "bad");
  }
}
