// The dialog in which a collection's documents are chosen for a prompt.

import { listCollections } from "./api.js";
import { DocumentList } from "./document-list.js";
import { announce, byId, element, setEnabled, show } from "./dom.js";
import { Feed } from "./feed.js";
import { goneNotice, plural } from "./format.js";
import { empty } from "./widgets.js";

const dialog = byId("picker");
const documents = new DocumentList(byId("picker-documents"), checkbox);
const feed = new Feed({
  load: async (signal) => (await listCollections(signal)).map(({ name }) => name),
  draw: showCollections,
  panes: [byId("picker-collections")],
  notice: byId("picker-notice"),
});
let collection = null;
/** The one to open once the server has listed them. */
let wanted = null;
/** In the order of choosing, from any page and any collection. */
let chosen = [];

/** Calls `use` with the `{collection, name}` of each chosen document, unless it is cancelled. */
export function pickDocuments(firstCollection, use) {
  reset();
  wanted = firstCollection;
  byId("picker-form").onsubmit = (event) => {
    event.preventDefault();
    dialog.close(); // First, since closing moves the focus.
    use(chosen);
  };
  dialog.showModal();
  feed.refresh();
}

export function refresh() {
  if (!dialog.open) return;
  feed.refresh();
  documents.refresh();
}

export function reset() {
  setChosen([]);
  feed.reset();
  openCollection((wanted = null));
  announce(byId("picker-gone"));
}

function showCollections(names) {
  const used = new Set([wanted ?? collection, ...chosen.map((entry) => entry.collection)]);
  const gone = [...used].filter((name) => name !== null && !names.includes(name));
  if (gone.length) {
    announce(byId("picker-gone"), gone.map(goneNotice).join(" "));
    setChosen(chosen.filter((entry) => names.includes(entry.collection)));
  }
  const shown = [wanted, collection, ...names].find((name) => names.includes(name)) ?? null;
  const menu = element(
    "select",
    { name: "collection", ariaLabel: "Collection", onchange: () => openCollection(menu.value) },
    names.map((name) => new Option(name, name, false, name === shown)),
  );
  const none = empty("There are no collections yet. Load one with affix collection sync.");
  show(byId("picker-collections"), shown === null ? none : menu);
  if (collection === null) menu.focus();
  if (shown !== collection) openCollection(shown);
  wanted = null;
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
  return element("label", { className: "check" }, box, element("span", {}, name));
}

function setChosen(entries) {
  chosen = entries;
  show(byId("picker-add"), chosen.length ? `Add ${plural(chosen.length, "document")}` : "Add");
  setEnabled(byId("picker-add"), chosen.length > 0);
}

byId("picker-cancel").onclick = () => dialog.close();
