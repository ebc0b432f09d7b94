// A PML editor with line numbers, which shows an error where it is.

import { element, styled } from "./dom.js";

const TAG = /(<\/?[A-Za-z][^<>]*>)/;

const highlight = (piece, index) => (index % 2 ? styled("span", "tag", piece) : piece);
const render = (text) => styled("div", "line", text.split(TAG).map(highlight));

export class Editor {
  #lines = styled("div", "lines");
  #input;
  #shown = [];

  constructor(parent, label) {
    this.#input = element("textarea", { ariaLabel: label, spellcheck: false, oninput: () => this.#update() });
    this.#lines.ariaHidden = "true";
    parent.append(styled("div", "editor", styled("div", "sheet", this.#lines, this.#input)));
  }

  get text() {
    return this.#input.value;
  }

  set text(value) {
    this.#input.value = value;
    this.#input.setSelectionRange(0, 0);
    this.#update();
  }

  focus() {
    this.#input.focus();
  }

  /** Marks a place until the next edit. Both numbers count from 1, and columns count characters. */
  showError({ message, line, column }) {
    this.#update();
    const index = Math.min(line, this.#shown.length) - 1;
    const before = [...this.#shown[index]].slice(0, column - 1).join("");
    const [, culprit, after] = this.#shown[index].slice(before.length).match(/^(\S*)(.*)$/s);
    const problem = styled("div", "problem", message);
    const row = styled("div", "line wrong", before, element("u", {}, culprit), after, problem);
    this.#lines.children[index].replaceWith(row);
    const offset = [...this.#shown.slice(0, index), before].join("\n").length;
    this.#shown[index] = null;
    this.#input.focus({ preventScroll: true });
    this.#input.setSelectionRange(offset, offset);
    problem.scrollIntoView({ block: "nearest" });
  }

  clearError() {
    this.#update();
  }

  /** Redraws only the lines that changed, so that typing stays quick in a long schema. */
  #update() {
    const [old, lines] = [this.#shown, this.text.split("\n")];
    const most = Math.min(old.length, lines.length);
    let [head, tail] = [0, 0];
    while (head < most && old[head] === lines[head]) head++;
    while (head + tail < most && old.at(-1 - tail) === lines.at(-1 - tail)) tail++;
    const stale = new Range();
    stale.setStart(this.#lines, head);
    stale.setEnd(this.#lines, old.length - tail);
    stale.deleteContents();
    const fresh = new DocumentFragment();
    for (const text of lines.slice(head, lines.length - tail)) fresh.append(render(text));
    stale.insertNode(fresh);
    this.#shown = lines;
  }
}
