// The playground's documents: each is pasted `{text}`, or the `{collection, name}` of a stored one.

import { button, byId, element, styled } from "./dom.js";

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
    : [`From the collection ${entry.collection}`, styled("span", "stored", entry.name)];
  const node = styled(
    "div",
    "document",
    styled("div", "row", label, button("Remove", remove, { className: "quiet" })),
    body,
  );
  entries.set(node, entry);
  return node;
}

byId("add-document").onclick = () =>
  list
    .appendChild(render({ text: "" }))
    .querySelector("textarea")
    .focus();
byId("reorder").onclick = () => list.firstElementChild && list.append(list.firstElementChild);
