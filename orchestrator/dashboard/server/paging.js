// A live list that is read from the server a page at a time.
import { call } from "./api.js";
import { h } from "../widgets/dom.js";
import { follow } from "./live.js";
import { redraw } from "../widgets/steady.js";
import { ofThisTab } from "../widgets/storage.js";

// `draw` is given the page and its pager, and may be async. `words` name the way to the list's start, and to its end.
export function pagedList(signal, list, size, draw, words = ["Newer", "Older"]) {
  const [live, place] = [h("div.column"), ofThisTab(`offset ${list}`)];
  let offset = place.get() ?? 0;

  function pager(total) {
    function turn(text, step) {
      const isPossible = () => offset + step >= 0 && offset + step < total;
      function onclick() {
        if (!isPossible()) return;
        place.set((offset += step));
        refresh();
      }
      return h("button.quiet", { "aria-disabled": !isPossible() && "true", "aria-label": `${text} ${list.replace("-", " ")}`, onclick }, text);
    }
    const range = `${offset + 1} to ${Math.min(offset + size, total)} of ${total.toLocaleString("en")}`;
    return total > size && h("div.buttons", { "data-key": "pager" }, h("span.dim.small", range), turn(words[0], -size), turn(words[1], size));
  }

  const refresh = follow(signal, async () => {
    const asked = offset;
    const page = await call("GET", `${list}?offset=${asked}&limit=${size}`);
    if (asked !== offset) return;
    if (!offset || offset < page.total) return redraw(live, await draw(page, pager(page.total)));
    place.set((offset = Math.max(Math.ceil(page.total / size) - 1, 0) * size)); // The list has shrunk.
    refresh();
  });
  return live;
}
