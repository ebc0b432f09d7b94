// Lists and edits the caller's schemas.

import { call } from "./api.js";
import { byId, element, plural, show, styled, submitOnControlEnter } from "./dom.js";
import { Editor } from "./editor.js";
import { SCHEMA, SCHEMA_NAME } from "./examples.js";
import { tryPrompt } from "./playground.js";

const form = byId("schema-form");
const fields = form.elements;
const editor = new Editor(byId("schema-editor"), "Schema");
let names = [];
let openName = null;
let cleanText = "";

const pathOf = (name) => `v1/schemas/${encodeURIComponent(name)}`;
const summary = (row) => `${plural(row.spans.length, "span")} · ${plural(row.tokens, "token")}`;
const mayDiscard = () => editor.text === cleanText || confirm("Discard the changes to this schema?");

export async function refresh() {
  try {
    const rows = (await call("v1/schemas")).data;
    names = rows.map((row) => row.name);
    show(byId("schema-list"), ...(rows.length ? rows.map(listed) : [styled("p", "empty", "None yet.")]));
  } catch (error) {
    show(byId("schema-list"), styled("p", "failed", error.message));
  }
}

/** Keeps the text, as a draft of no stored schema. */
export function detach() {
  setOpen(null);
}

function listed(row) {
  const onclick = () => mayDiscard() && attempt("", async () => load(await call(pathOf(row.name))));
  return element(
    "button",
    { type: "button", ariaCurrent: String(row.name === openName), onclick },
    styled("span", "clip", row.name),
    styled("span", "muted", summary(row) + (row.pinned ? " · pinned" : "")),
  );
}

function load({ name, source, pinned }, stored = true) {
  editor.text = source;
  cleanText = editor.text;
  fields.title.value = name;
  fields.pin.checked = pinned;
  setOpen(stored ? name : null);
}

function setOpen(name) {
  openName = name;
  byId("schema-delete").disabled = byId("schema-try").disabled = name === null;
}

function say(message, failed = false) {
  byId("schema-status").textContent = message;
  byId("schema-status").classList.toggle("failed", failed);
}

/** Runs an action, and shows the message that it returns or the error that it throws. */
async function attempt(progress, action) {
  say(progress);
  editor.clearError();
  byId("schema-save").disabled = true;
  try {
    say((await action()) ?? "");
  } catch (error) {
    say(error.message, true);
    if (error.line) editor.showError(error);
  }
  byId("schema-save").disabled = false;
  await refresh();
}

async function save() {
  const [name, body] = [fields.title.value.trim(), editor.text];
  if (!/[^.]/.test(name) || name.includes("/")) throw new Error("A name can't hold a slash, or be only dots.");
  if (name !== openName && names.includes(name) && !confirm(`Replace the schema ${name}?`)) return "";
  // An edit keeps the pins and the expiry that the schema has, unless the box was changed.
  const stored = name === openName ? await call(pathOf(name)).catch(() => null) : null;
  const query = new URLSearchParams({ warm: fields.warm.checked });
  if (fields.pin.checked !== stored?.pinned) query.set("pin", fields.pin.checked);
  if (stored?.expires) query.set("ttl", Math.max(1, stored.expires - Date.now() / 1000));
  const row = await call(`${pathOf(name)}?${query}`, { method: "PUT", body });
  cleanText = body;
  setOpen(name);
  return `Saved: ${summary(row)}.`;
}

async function remove() {
  const name = openName;
  if (!confirm(`Delete the schema ${name}?`)) return "";
  await call(pathOf(name), { method: "DELETE" });
  detach();
  return "Deleted. Save to bring it back.";
}

/** A prompt to start from: it imports each module, and the first member of each union. */
function promptFor(name, source) {
  const path = [{ lines: [] }];
  const tags = source.replace(/<!--.*?-->|<!\[CDATA\[.*?]]>/gs, "").matchAll(/<(\/?)(module|union)\b([^<>]*?)(\/?)>/g);
  for (const [, closes, tag, attributes, empty] of tags) {
    if (!closes) path.push({ tag, name: attributes.match(/\bname\s*=\s*["']?([^"'\s]+)/)?.[1], lines: [] });
    if ((closes || empty) && path.length > 1) {
      const { tag, name, lines } = path.pop();
      const whole = lines.length ? `<${name}>${lines.join("")}</${name}>` : `<${name}/>`;
      path.at(-1).lines.push(...(tag === "union" ? lines.slice(0, 1) : [whole]));
    }
  }
  const body = [...path[0].lines, "<user>What matters most here?</user>"].map((line) => `  ${line}\n`);
  return `<prompt schema="${name}">\n${body.join("")}</prompt>`;
}

function startNew() {
  load({ name: names.includes(SCHEMA_NAME) ? "" : SCHEMA_NAME, source: SCHEMA, pinned: false }, false);
}

form.onsubmit = (event) => {
  event.preventDefault();
  attempt(fields.warm.checked ? "Encoding…" : "Saving…", save);
};
byId("schema-delete").onclick = () => attempt("", remove);
byId("schema-new").onclick = () => mayDiscard() && attempt("", startNew);
byId("schema-try").onclick = () => tryPrompt(promptFor(openName, cleanText));
window.addEventListener("beforeunload", (event) => {
  if (editor.text !== cleanText) event.preventDefault();
});
submitOnControlEnter(form, byId("schema-save"));
startNew();
