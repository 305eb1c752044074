// Building and updating the page. Strings only ever become text nodes and attribute values, never markup.

const SVG_TAGS = new Set(["svg", "g", "line", "path", "circle", "text", "title"]);
const HANDLERS = ["onclick", "onsubmit", "onchange", "oninput", "onkeydown", "onclose"];

// h("a.button.quiet", { href }, "text", child, [more]). False, null and undefined are left out.
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  const className = [...classes, attributes.class].filter(Boolean).join(" ");
  for (const [name, value] of Object.entries({ ...attributes, class: className || null })) {
    // What a handler returns is dropped, since `false` would cancel the event.
    if (HANDLERS.includes(name)) node[name] = (event) => void value(event);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...present(rest));
  return node;
}

function present(children) {
  return children.flat(Infinity).filter((child) => child !== false && child != null && child !== "");
}

// Makes `parent`'s children like these, reusing nodes so that focus, selection and scrolling survive an update.
// A node with the same `data-same` as before is left as it is. If the focused node goes, the focus goes to the nearest
// region around it, and never to a neighbour, which a second Enter would press.
export function patch(parent, ...children) {
  const refuges = [];
  for (let node = document.activeElement; node && node !== document.body; node = node.parentElement.closest("[tabindex]")) refuges.push(node);
  patchChildren(parent, children);
  const refuge = refuges.find((node) => node.isConnected);
  if (refuge && refuge !== document.activeElement) refuge.focus({ preventScroll: true });
}

function patchChildren(parent, children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : document.createTextNode(child)));
  const keyed = new Map([...parent.children].filter((old) => old.dataset.key).map((old) => [old.dataset.key, old]));
  const staying = new Set(wanted.map((fresh) => fresh.dataset?.key));
  for (const [key, old] of keyed) if (!staying.has(key)) old.remove();
  let here = parent.firstChild;
  for (const fresh of wanted) {
    const old = fresh.dataset?.key ? keyed.get(fresh.dataset.key) : here?.dataset?.key ? null : here;
    const node = old?.nodeName === fresh.nodeName ? morph(old, fresh) : fresh;
    if (node === here) here = here.nextSibling;
    else parent.insertBefore(node, here);
  }
  while (here) {
    const next = here.nextSibling;
    here.remove();
    here = next;
  }
}

function morph(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
  } else if (!old.dataset.same || old.dataset.same !== fresh.dataset.same) {
    const isOwn = (name) => name === "open" || (name === "aria-disabled" && old.suspensions);
    for (const { name } of [...old.attributes]) if (!isOwn(name) && !fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    for (const name of HANDLERS) old[name] = fresh[name];
    patchChildren(old, [...fresh.childNodes]);
  }
  return old;
}

export function pill(text, tone = "") {
  return h("span.pill", { class: tone }, text);
}

export function card(title, aside, ...content) {
  return h("section.card", { "data-key": title, "aria-label": title, tabindex: -1 }, h("div.card-head", h("h2", title), aside), content);
}

export function empty(title, ...advice) {
  return h("div.empty", h("strong", title), h("p", advice));
}

export function stat(label, value, note, tone = "") {
  return h("div.stat", h("span.dim", label), h("strong", { class: tone }, value), h("span.dim.small", note));
}

// A heading that ends in a space is over numbers. On a phone each row becomes a block, labelled by the headings.
export function table(headings, rows) {
  const kind = (heading) => (heading.endsWith(" ") ? "number" : heading === "Actions" ? "actions" : null);
  const cell = (content, k) => h("td", { "data-label": headings[k].trim(), class: kind(headings[k]) }, content);
  return h(
    "table",
    h("thead", h("tr", headings.map((heading) => h("th", { scope: "col", class: kind(heading) }, h("span", heading.trim()))))),
    h("tbody", rows.map(({ key, cells, kind: rowKind }) => h("tr", { "data-key": key, class: rowKind }, cells.map(cell)))),
  );
}

export function saveFile(name, text) {
  const url = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  h("a", { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 10_000);
}
