// The playground's documents: each is pasted `{text}`, an `{image}` as a data URL, or the `{collection, name}` of a stored one.

import { call, route } from "./api.js";
import { announce, button, byId, element, show, styled } from "./dom.js";
import { failure } from "./widgets.js";

const list = byId("documents");
const entries = new WeakMap();
const IMAGE_TYPES = ["image/png", "image/jpeg", "image/webp"];

export const promptDocuments = () => [...list.children].map((node) => entries.get(node));

export function setPromptDocuments(documents) {
  list.replaceChildren(...documents.map(render));
}

export const isPasted = (entry) => !("collection" in entry);

/** As the parts of a message. */
export const documentParts = () =>
  promptDocuments()
    .filter((entry) => entry.text !== "")
    .flatMap((entry) => {
      if (entry.image) return { type: "image_url", image_url: { url: entry.image }, span: true };
      const part = isPasted(entry) ? { type: "text", span: true, ...entry } : { type: "span", ...entry };
      return [part, { type: "text", text: "\n\n" }];
    });

function render(given) {
  const entry = { ...given };
  const remove = () => {
    (node.nextElementSibling?.querySelector("button") ?? byId("add-document")).focus();
    node.remove();
  };
  const kind = entry.image ? "Image" : "Document";
  const label = isPasted(entry) ? `${kind}, shared as a span` : `From the collection ${entry.collection}`;
  const heading = styled("div", "row", label, button("Remove", remove, { className: "quiet" }));
  const node = styled("div", "document", heading, isPasted(entry) ? pasted(entry) : stored(entry));
  entries.set(node, entry);
  return node;
}

const preview = (src) => element("img", { src, alt: "The image" });

function pasted(entry) {
  if (entry.image) return preview(entry.image);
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
    show(text, await call(path).then((row) => row.text ?? preview(row.image), failure));
  };
  return node;
}

const dataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} can't be read.`));
    if (IMAGE_TYPES.includes(file.type)) reader.readAsDataURL(file);
    else reject(new Error(`${file.name} isn't a PNG, JPEG or WebP image.`));
  });

async function addImages(files) {
  const results = await Promise.allSettled(files.map(dataUrl));
  list.append(...results.flatMap(({ value }) => (value ? render({ image: value }) : [])));
  announce(byId("image-notice"), results.flatMap(({ reason }) => reason?.message ?? []).join(" "));
}

byId("add-image").onclick = () => byId("image-file").click();
byId("image-file").onchange = ({ target }) => {
  addImages([...target.files]);
  target.value = ""; // Or the same file couldn't be chosen again.
};
document.addEventListener("paste", ({ clipboardData }) => {
  // Word processors put a picture of the text beside it.
  const onlyFiles = clipboardData.files.length && !clipboardData.types.includes("text/plain");
  if (onlyFiles && byId("documents-mode").checkVisibility()) addImages([...clipboardData.files]);
});
byId("add-document").onclick = () => {
  list.append(render({ text: "" }));
  list.lastChild.querySelector("textarea").focus();
};
byId("reorder").onclick = () => list.firstElementChild && list.append(list.firstElementChild);
