// The playground's documents: each is pasted `{text}`, or the `{collection, name}` of a stored one.

import { call, route } from "./api.js";
import { button, byId, element, show, styled } from "./dom.js";
import { failure } from "./widgets.js";

const list = byId("documents");
const entries = new WeakMap();

export const promptDocuments = () => [...list.children].map((node) => entries.get(node));

export function setPromptDocuments(documents) {
  list.replaceChildren(...documents.map(render));
}

export const isPasted = (entry) => "text" in entry;

/** As the parts of a message. */
export const documentParts = () =>
  promptDocuments()
    .filter((entry) => entry.text !== "")
    .flatMap((entry) => [
      isPasted(entry) ? { type: "text", span: true, ...entry } : { type: "span", ...entry },
      { type: "text", text: "\n\n" },
    ]);

function render(given) {
  const entry = { ...given };
  const remove = () => {
    (node.nextElementSibling?.querySelector("button") ?? byId("add-document")).focus();
    node.remove();
  };
  const label = isPasted(entry) ? "Document, shared as a span" : `From the collection ${entry.collection}`;
  const heading = styled("div", "row", label, button("Remove", remove, { className: "quiet" }));
  const node = styled("div", "document", heading, isPasted(entry) ? pasted(entry) : stored(entry));
  entries.set(node, entry);
  return node;
}

function pasted(entry) {
  const oninput = (event) => (entry.text = event.target.value);
  return element("textarea", { rows: 4, ariaLabel: "Document", value: entry.text, oninput });
}

/** Its text is read each time that it is opened. */
function stored({ collection, name }) {
  const text = element("pre", { tabIndex: 0 });
  const node = styled("details", "stored", element("summary", {}, name), text);
  node.ontoggle = async () => {
    show(text, node.open && "Loading…");
    if (!node.open) return;
    const path = route("collections", collection, "documents", name);
    show(text, await call(path).then((row) => row.text, failure));
  };
  return node;
}

byId("add-document").onclick = () => {
  list.append(render({ text: "" }));
  list.lastChild.querySelector("textarea").focus();
};
byId("reorder").onclick = () => list.firstElementChild && list.append(list.firstElementChild);
