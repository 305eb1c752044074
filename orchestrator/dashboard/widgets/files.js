// Reading the files that a person picks or drops.
import { h } from "./dom.js";

const MOST_BYTES = 2_000_000;

async function bytesOf(file) {
  if (file.size > MOST_BYTES) throw new Error(`${file.name} is over the page's limit of 2 MB for a file.`);
  return new Uint8Array(await file.arrayBuffer());
}

export async function textOf(file) {
  const bytes = await bytesOf(file);
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(bytes);
  } catch {
    throw new Error(`${file.name} is not UTF-8; save it as UTF-8, and choose it again.`);
  }
}

export async function base64Of(file) {
  return btoa(Array.from(await bytesOf(file), (byte) => String.fromCharCode(byte)).join(""));
}

// A button that has `take` called with the chosen files.
export function filePicker(text, take, attributes = {}) {
  function onchange() {
    const files = [...input.files];
    input.value = "";
    if (files.length) take(files);
  }
  const input = h("input", { type: "file", hidden: true, onchange, ...attributes });
  return [h("button", { type: "button", onclick: () => input.click() }, text), input];
}

export function onDrop(node, take) {
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  node.addEventListener("dragover", (event) => hasFiles(event) && event.preventDefault());
  node.addEventListener("drop", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    take([...event.dataTransfer.files]);
  });
}
