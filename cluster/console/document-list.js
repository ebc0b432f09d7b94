// One collection's documents, a page at a time.

import { call, route } from "./api.js";
import { button, element, setEnabled, show, styled } from "./dom.js";
import { Feed } from "./feed.js";
import { count } from "./format.js";
import { table, tierChips } from "./widgets.js";

const PAGE_LENGTH = 50;

export class DocumentList {
  #collection = null;
  /** Where each page up to the shown one starts. */
  #starts = [];
  #next = null;
  #search = element("input", {
    type: "search",
    placeholder: "Name starts with",
    ariaLabel: "Name starts with",
    oninput: () => this.#seek(),
  });
  #back = button("Previous", () => this.#turnTo(this.#starts.slice(0, -1)));
  #forward = button("Next", () => this.#turnTo([...this.#starts, this.#next]));
  #feed;

  /** `nameCell(name)` gives what stands in the first column. */
  constructor(parent, nameCell = (name) => name) {
    const [pane, notice] = [styled("div", "documents"), styled("p", "notice")];
    parent.append(
      styled("div", "row", this.#search, styled("div", "actions", this.#back, this.#forward)),
      notice,
      pane,
    );
    const draw = (page) => this.#draw(pane, page, nameCell);
    this.#feed = new Feed({ load: (signal) => this.#load(signal), draw, panes: [pane], notice });
  }

  /** Null shows none. */
  open(collection) {
    this.#collection = collection;
    this.#search.value = "";
    this.#seek();
  }

  refresh() {
    if (this.#collection !== null) this.#feed.refresh();
  }

  #seek() {
    this.#turnTo([justBefore(this.#search.value)]);
  }

  #turnTo(starts) {
    this.#starts = starts;
    setEnabled(this.#back, starts.length > 1);
    setEnabled(this.#forward, false);
    this.#feed.reset();
    this.refresh();
  }

  #load(signal) {
    const query = new URLSearchParams({ limit: PAGE_LENGTH, after: this.#starts.at(-1) });
    return call(`${route("collections", this.#collection, "documents")}?${query}`, { signal });
  }

  #draw(pane, { data, next }, nameCell) {
    const start = this.#search.value;
    const rows = data
      .filter(({ name }) => name.startsWith(start))
      .map((row) => [nameCell(row.name), count(row.tokens), tierChips(row.resident)]);
    this.#next = next;
    setEnabled(this.#forward, Boolean(next?.startsWith(start)));
    show(
      pane,
      table(
        ["Document", "Tokens", "Held in"],
        rows,
        start ? "No name starts with that." : "It has no documents.",
      ),
    );
  }
}

/** The API lists the names after a given one, and a search must also find the name that equals it. */
function justBefore(start) {
  const characters = [...start];
  const last = characters.pop()?.codePointAt(0);
  return characters.join("") + (last ? String.fromCodePoint(last - 1, 0x10ffff) : "");
}
