// The playground's documents: each is pasted `{text}`, or the `{collection, name}` of a stored one.

import { call, route } from "./api.js";
import { button, byId, element, show, styled } from "./dom.js";
import { sentence } from "./format.js";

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
  const [label, body] = isPasted(entry)
    ? [
        "Document, shared as a span",
        element("textarea", {
          rows: 4,
          ariaLabel: "Document",
          value: entry.text,
          oninput: () => (entry.text = body.value),
        }),
      ]
    : [`From the collection ${entry.collection}`, stored(entry)];
  const node = styled(
    "div",
    "document",
    styled("div", "row", label, button("Remove", remove, { className: "quiet" })),
    body,
  );
  entries.set(node, entry);
  return node;
}

/** Its text is read each time that it is opened. */
function stored({ collection, name }) {
  const text = element("pre", { tabIndex: 0 });
  const node = styled("details", "stored", element("summary", {}, name), text);
  node.ontoggle = async () => {
    show(text, node.open && "Loading…");
    if (!node.open) return;
    const read = await call(route("collections", collection, "documents", name)).then(
      (row) => row.text,
      (error) => styled("span", "failed", sentence(error.message)),
    );
    show(text, read);
  };
  return node;
}

byId("add-document").onclick = () =>
  list
    .appendChild(render({ text: "" }))
    .querySelector("textarea")
    .focus();
byId("reorder").onclick = () => list.firstElementChild && list.append(list.firstElementChild);
