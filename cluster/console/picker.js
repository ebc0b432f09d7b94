// The dialog in which a collection's documents are chosen for a prompt.

import { call } from "./api.js";
import { DocumentList } from "./document-list.js";
import { byId, element, setEnabled, show } from "./dom.js";
import { Feed } from "./feed.js";
import { plural } from "./format.js";
import { empty } from "./widgets.js";

const dialog = byId("picker");
const documents = new DocumentList(byId("picker-documents"), checkbox);
const feed = new Feed({
  load: async (signal) => (await call("v1/collections", { signal })).data.map(({ name }) => name),
  draw: showCollections,
  panes: [byId("picker-collections")],
  notice: byId("picker-notice"),
});
let collection = null;
/** In the order of choosing, from any page and any collection. */
let chosen = [];

/** Calls `use` with the `{collection, name}` of each chosen document, unless it is cancelled. */
export function pickDocuments(firstCollection, use) {
  reset();
  collection = firstCollection;
  byId("picker-form").onsubmit = (event) => {
    event.preventDefault();
    dialog.close(); // First, since closing moves the focus.
    use(chosen);
  };
  dialog.showModal();
  feed.refresh();
}

export function reset() {
  setChosen([]);
  feed.reset();
  openCollection(null);
}

function showCollections(names) {
  if (!names.length)
    return show(
      byId("picker-collections"),
      empty("There are no collections yet. Load one with affix collection sync."),
    );
  const menu = element(
    "select",
    { ariaLabel: "Collection" },
    names.map((name) => new Option(name, name, false, name === collection)),
  );
  menu.onchange = () => openCollection(menu.value);
  show(byId("picker-collections"), menu);
  menu.focus();
  openCollection(menu.value);
}

function openCollection(name) {
  collection = name;
  byId("picker-documents").hidden = name === null;
  documents.open(name);
}

function checkbox(name) {
  const isThis = (entry) => entry.collection === collection && entry.name === name;
  const box = element("input", { type: "checkbox", name: `document ${name}`, checked: chosen.some(isThis) });
  box.onchange = () =>
    setChosen(box.checked ? [...chosen, { collection, name }] : chosen.filter((entry) => !isThis(entry)));
  return element("label", { className: "check" }, box, name);
}

function setChosen(entries) {
  chosen = entries;
  show(byId("picker-add"), chosen.length ? `Add ${plural(chosen.length, "document")}` : "Add");
  setEnabled(byId("picker-add"), chosen.length > 0);
}

byId("picker-cancel").onclick = () => dialog.close();
