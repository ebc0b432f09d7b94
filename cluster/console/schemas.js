// The Schemas screen: the list of schemas and drafts, and what its buttons do.

import { call, wasCancelled } from "./api.js";
import { announce, byId, show } from "./dom.js";
import { Draft, readSchema, readSchemaIfAny, schemaSize } from "./draft.js";
import { SCHEMA_NAME, exampleSchema } from "./examples.js";
import { Feed } from "./feed.js";
import { byName, retention } from "./format.js";
import { remember } from "./memory.js";
import { tryPrompt } from "./playground.js";
import * as form from "./schema-form.js";
import { empty, listEntry } from "./widgets.js";

const feed = new Feed({ load, draw, panes: [byId("schema-list")], notice: byId("schemas-notice") });
/** What the server last listed, or null. */
let rows = null;
/** The shown one, and any that is edited or busy. */
let drafts = [];
let shown;
/** Counts the choices of a schema, so that a slow one can't replace a later one. */
let choices = 0;

export const refresh = () => feed.refresh();

export const mayReset = () =>
  !drafts.some((draft) => draft.edited && !draft.ownWork) ||
  confirm("Changing the key discards your unsaved edits to stored schemas. Go on?");

/** Keeps only the drafts that were typed from the start. */
export function reset() {
  feed.reset();
  rows = null;
  drafts = drafts.filter((draft) => draft.ownWork && draft.edited).map((draft) => new Draft(draft.toJSON()));
  announce(byId("schemas-error"));
  choose(drafts[0] ?? example());
}

async function load(signal) {
  const [draft, base] = [shown, shown.stored];
  const { data } = await call("v1/schemas", { signal });
  const etag = data.find(({ name }) => name === base?.name)?.etag;
  if (base && etag !== base.etag && etag !== (draft.rival?.etag ?? null)) {
    const latest = await readSchemaIfAny(base.name);
    // The difference may be this page's own save.
    if (draft.stored === base && !draft.activity && latest?.etag !== base.etag) draft.reconcile(latest);
  }
  return data.sort((a, b) => byName(a.name, b.name));
}

function draw(listed) {
  rows = listed;
  // The stock text must never stand under a stored schema's name.
  if (shown.untouched && !shown.activity && !shown.rival && isTaken(shown.name)) choose(example());
  else render();
}

const isTaken = (name) => Boolean(rows?.some((row) => row.name === name));

const draftOf = (name) => drafts.find((draft) => draft.stored?.name === name);

function example() {
  let name = SCHEMA_NAME;
  for (let number = 2; isTaken(name); number++) name = `${SCHEMA_NAME}-${number}`;
  return new Draft({ name, text: exampleSchema(name), untouched: true });
}

function choose(draft) {
  choices++;
  shown = draft;
  drafts = [...new Set([...drafts, draft])].filter((each) => each === shown || each.edited || each.activity);
  render();
}

async function open(name) {
  announce(byId("schemas-error"));
  if (draftOf(name)) return choose(draftOf(name));
  const choice = ++choices;
  try {
    const stored = await readSchema(name);
    if (choice === choices) choose(new Draft().adopt(stored));
  } catch (error) {
    if (!wasCancelled(error)) announce(byId("schemas-error"), `${name} can't be opened: ${error.message}`);
  }
}

function render() {
  form.display(shown);
  const listed = new Set(rows?.map((row) => draftOf(row.name)));
  const unlisted = drafts.filter((draft) => !listed.has(draft) && (draft.edited || draft.activity));
  show(byId("draft-list"), unlisted.map(draftEntry));
  if (rows) show(byId("schema-list"), rows.length ? rows.map(storedEntry) : empty("None saved yet."));
}

function storedEntry(row) {
  const { name } = row;
  const draft = draftOf(name);
  const note = [schemaSize(row), ...retention(row), draft && pendingState(draft)].filter(Boolean).join(" · ");
  return listEntry({ name, title: name, note, current: draft === shown, onclick: () => open(name) });
}

const draftEntry = (draft) =>
  listEntry({
    name: `draft ${draft.id}`,
    title: draft.name || "Unnamed",
    note: pendingState(draft),
    current: draft === shown,
    onclick: () => choose(draft),
  });

function pendingState({ activity, edited, outcome, stored }) {
  if (activity || !edited) return activity;
  if (outcome instanceof Error) return "saving failed";
  return stored ? "edited" : "not saved";
}

/** Runs `action` on the draft that is shown now, whichever is shown when it ends. */
async function attempt(activity, action) {
  const draft = shown;
  [draft.activity, draft.outcome] = [activity, null];
  render();
  draft.outcome = await action(draft).catch((error) => error);
  draft.activity = null;
  // The example was worth saving to someone, so it is kept until that works.
  draft.untouched = false;
  render();
  if (draft === shown) form.pointAtError();
  refresh();
}

const save = (...over) =>
  attempt(form.wantsWarming() ? "Encoding…" : "Saving…", (draft) => draft.save(form.wantsWarming(), ...over));

async function tryOut(draft) {
  const { name, sample_prompt: prompt } = await readSchema(draft.stored.name);
  if (prompt === null) throw new Error("This schema is no longer valid. Save it to see why.");
  if (draft === shown)
    tryPrompt(prompt, draft.edited && `This uses ${name} as it was saved. Your unsaved edits aren't in it.`);
}

function discard() {
  if (!confirm("Discard your unsaved text?")) return;
  drafts = drafts.filter((draft) => draft !== shown);
  const version = shown.rival ?? shown.stored;
  choose(version ? (draftOf(version.name) ?? new Draft().adopt(version)) : example());
  form.focusText();
}

form.listen({
  edit: render,
  save,
  discard,
  overwrite() {
    form.focusText();
    save(shown.rival);
  },
  try: () => attempt("Opening…", tryOut),
  delete: () =>
    confirm(`Delete the schema ${shown.stored.name}?`) && attempt("Deleting…", (draft) => draft.delete()),
});
byId("schema-new").onclick = () => {
  choose(example());
  form.focusName();
};
// Session storage outlasts a reload, but not the tab.
window.addEventListener("beforeunload", (event) => {
  if (drafts.some((draft) => draft.edited)) event.preventDefault();
});

const left = remember("schemas", () => ({ drafts, shown: drafts.indexOf(shown) }));
drafts = left?.drafts.map((state) => new Draft(state)) ?? [];
choose(drafts[left?.shown] ?? example());
