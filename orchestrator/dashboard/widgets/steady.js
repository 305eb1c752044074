// Keeps a double click, a repeated key or a list that has just moved from acting on something that was not aimed at.
import { h, patch } from "./dom.js";
import { reporting } from "./toasts.js";

export const HOLD_MS = 1200; // Longer than the slowest double click.
const REACTION_MS = 700;
const NEAR_PX = 12;
const CONTROLS = "button, a, summary, label, select, input";

const postponed = new Map();
let [heldUntil, pointer, lastClick] = [0, null, null];

// Live updates wait, so that a second press finds the same control.
export function holdStill() {
  heldUntil = performance.now() + HOLD_MS;
  setTimeout(function release() {
    if (performance.now() < heldUntil) return void setTimeout(release, 20);
    for (const [root, children] of postponed) redraw(root, children);
  }, HOLD_MS);
}

// `patch`, for a part of the page that follows the server. A button that it brings under the pointer is briefly off.
export function redraw(root, ...children) {
  if (performance.now() < heldUntil && root.hasChildNodes()) return void postponed.set(root, children);
  postponed.delete(root);
  const pointedAt = () => pointer && document.elementFromPoint(pointer.x, pointer.y)?.closest("button");
  const before = pointedAt();
  patch(root, children);
  const after = pointedAt();
  if (after && after !== before) suspend(after, pause(REACTION_MS));
}

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// This does not set `disabled`, which would drop the focus.
export async function suspend(control, until) {
  const count = (step) => (control.suspensions = (control.suspensions ?? 0) + step);
  count(1);
  control.ariaDisabled = "true";
  await Promise.allSettled([until]);
  if (!count(-1)) control.ariaDisabled = null;
}

// A button that changes something. It acts once however often it is pressed, and reports how that went.
export function action(selector, text, work, attributes = {}) {
  function onclick({ currentTarget }) {
    holdStill();
    suspend(currentTarget, Promise.all([reporting(work), pause(HOLD_MS)]));
  }
  return h(selector, { type: "button", "data-key": text, onclick, ...attributes }, text);
}

function isStray(event, control) {
  if (control?.ariaDisabled === "true") return true;
  if (!event.detail || !event.isTrusted) return false; // Not from a pointer.
  const [x, y, at] = [event.clientX, event.clientY, performance.now()];
  const isSecond = lastClick && at - lastClick.at < HOLD_MS && Math.hypot(x - lastClick.x, y - lastClick.y) < NEAR_PX;
  // A dialog has opened or closed under the pointer, or the view has changed.
  if (isSecond && control && control !== lastClick.control && control !== lastClick.control.control) return true;
  lastClick = control && { x, y, at, control };
  return false;
}

function onclick(event) {
  if (!isStray(event, event.target.closest(CONTROLS))) return;
  event.preventDefault();
  event.stopPropagation();
}

function onkeydown(event) {
  const isText = event.target.matches(event.key === "Enter" ? "textarea" : "textarea, input:not([type=checkbox])");
  const activates = event.key === "Enter" || (event.key === " " && event.target.matches(CONTROLS));
  if (event.repeat && activates && !isText) event.preventDefault();
}

export function guardAgainstStrayPresses() {
  addEventListener("click", onclick, true);
  addEventListener("keydown", onkeydown, true);
  for (const type of ["pointermove", "pointerdown"]) addEventListener(type, (event) => (pointer = { x: event.clientX, y: event.clientY }), true);
  addEventListener("keyup", ({ key }) => key === "Tab" && (pointer = null), true);
}
