// One collection's documents, a page at a time.

import { call, route } from "./api.js";
import { button, element, setEnabled, show, styled } from "./dom.js";
import { Feed } from "./feed.js";
import { count } from "./format.js";
import { chips, table, tierChip } from "./widgets.js";

const PAGE_LENGTH = 50;

export class DocumentList {
  #collection = null;
  /** Where each page up to the shown one starts. */
  #starts = [];
  #next = null;
  #search = element("input", {
    type: "search",
    placeholder: "Search names",
    ariaLabel: "Search names",
    oninput: () => this.#turnTo([""]),
    // Enter would submit the form that the list is in.
    onkeydown: (event) => {
      if (event.key !== "Enter" || event.isComposing) return;
      event.preventDefault();
      this.refresh();
    },
  });
  #back = button("Previous", () => this.#turnTo(this.#starts.slice(0, -1)));
  #forward = button("Next", () => this.#turnTo([...this.#starts, this.#next]));
  #feed;

  /** `nameCell(name)` gives what stands in the first column. */
  constructor(parent, nameCell = (name) => name) {
    const [pane, notice] = [styled("div", "documents"), styled("p", "notice")];
    const controls = styled("div", "row", this.#search, styled("div", "actions", this.#back, this.#forward));
    parent.append(controls, notice, pane);
    const draw = (page) => this.#draw(pane, page, nameCell);
    this.#feed = new Feed({ load: (signal) => this.#load(signal), draw, panes: [pane], notice });
  }

  /** Null shows none. */
  open(collection) {
    this.#collection = collection;
    this.#search.value = "";
    this.#turnTo([""]);
  }

  refresh() {
    if (this.#collection !== null) this.#feed.refresh();
  }

  #turnTo(starts) {
    this.#starts = starts;
    setEnabled(this.#back, starts.length > 1);
    setEnabled(this.#forward, false);
    this.#feed.reset();
    this.refresh();
  }

  #load(signal) {
    const query = new URLSearchParams({ limit: PAGE_LENGTH, search: this.#search.value.trim() });
    if (this.#starts.length > 1) query.set("after", this.#starts.at(-1));
    return call(`${route("collections", this.#collection, "documents")}?${query}`, { signal });
  }

  #draw(pane, { data, next }, nameCell) {
    // This page's documents have been removed, and those after them.
    if (!data.length && this.#starts.length > 1) return this.#turnTo(this.#starts.slice(0, -1));
    const held = (row) => chips(row.resident.map(tierChip), "not cached");
    const rows = data.map((row) => [nameCell(row.name), count(row.tokens), held(row)]);
    this.#next = next;
    setEnabled(this.#forward, next !== null);
    const whenEmpty = this.#search.value.trim() ? "No name holds that." : "It has no documents.";
    show(pane, table(["Document", "Tokens", "Held in"], rows, whenEmpty));
  }
}
