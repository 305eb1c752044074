// What outlives a reload. If the browser refuses to store something, it lasts as long as the page, and leaving asks first.
import { toast } from "./toasts.js";

const unsaved = new Map();
addEventListener("beforeunload", (event) => unsaved.size && event.preventDefault());

function read(area, name) {
  try {
    return JSON.parse(window[area].getItem(name));
  } catch {
    return null;
  }
}

// Stores a value, or removes it if that is null. Returns whether it was stored.
function write(area, name, value) {
  try {
    if (value === null) window[area].removeItem(name);
    else window[area].setItem(name, JSON.stringify(value));
    return true;
  } catch {
    return value === null;
  }
}

function slot(name, areas) {
  return {
    get: () => unsaved.get(name) ?? areas.map((area) => read(area, name)).find((value) => value !== null) ?? null,
    set(value) {
      if (areas.map((area) => write(area, name, value))[0]) return void unsaved.delete(name);
      if (!unsaved.size) toast("The browser has no room to store this, so it will not survive a reload.", "bad");
      unsaved.set(name, value);
    },
  };
}

// A stored value that is the same in every tab.
export const shared = (name) => slot(name, ["localStorage"]);
export const ofThisTab = (name) => slot(name, ["sessionStorage"]);
// A stored value of which each tab has its own. A new tab starts from the one that was last edited.
export const draft = (name) => slot(`draft ${name}`, ["sessionStorage", "localStorage"]);

// Records with an `id`, newest first, which all tabs share. The oldest go when there are too many, or they are too large.
export function records(name, most, mostCharacters = 1_000_000) {
  const stored = shared(name);
  const all = () => stored.get() ?? [];
  function save(items) {
    let size = 0;
    stored.set(items.slice(0, most).filter((item, k) => (size += JSON.stringify(item).length) <= mostCharacters || k === 0));
  }
  return {
    all,
    add: (item) => save([item, ...all().filter(({ id }) => id !== item.id)]),
    update: (id, fields) => save(all().map((item) => (item.id === id ? { ...item, ...fields } : item))),
    remove: (id) => save(all().filter((item) => item.id !== id)),
  };
}
