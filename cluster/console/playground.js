// The Playground screen: sends a prompt with reuse and then without, and shows the two side by side.

import { Answer, verdict } from "./answer.js";
import { listCollections, wasCancelled } from "./api.js";
import { announce, byId, setEnabled, show, submitOnControlEnter } from "./dom.js";
import { Editor } from "./editor.js";
import { DOCUMENTS, PROMPT, QUESTION } from "./examples.js";
import { remember } from "./memory.js";
import * as picker from "./picker.js";
import { documentParts, isPasted, promptDocuments, setPromptDocuments } from "./prompt-documents.js";
import { openTab } from "./tabs.js";
import { failure } from "./widgets.js";

const TYPED_FIELDS = ["mode", "question", "max_tokens", "temperature", "anchor_ratio"];
const form = byId("ask");
const fields = form.elements;
const editor = new Editor(byId("pml-editor"), "PML prompt");
let running = null;
/** Whether the PML prompt was made from a stored schema, and so holds its names. */
let fromSchema = false;

export function tryPrompt(text, note) {
  [editor.text, fromSchema] = [text, true];
  startAfresh("pml", note);
  editor.focus();
}

export function askAbout(collection) {
  picker.pickDocuments(collection, (chosen) => {
    // The stock examples would only be in the way. What the user pasted stays.
    const kept = promptDocuments().filter((entry) => !DOCUMENTS.includes(entry.text));
    const isNew = ({ collection, name }) =>
      !kept.some((entry) => entry.collection === collection && entry.name === name);
    setPromptDocuments([...kept, ...chosen.filter(isNew)]);
    if (fields.question.value === QUESTION) fields.question.value = "";
    startAfresh("documents");
    fields.question.focus();
  });
}

/** Drops what came from the server, and keeps what was typed. */
export function reset() {
  if (fromSchema) [editor.text, fromSchema] = [PROMPT, false];
  setPromptDocuments(promptDocuments().filter(isPasted));
  picker.reset();
  clearResults();
}

function startAfresh(mode, note) {
  fields.mode.value = mode;
  showMode();
  clearResults();
  announce(byId("pml-note"), note);
  openTab("playground");
}

function clearResults() {
  running?.abort();
  setRunning(null);
  editor.clearError();
  announce(byId("pml-note"));
  show(byId("answers"));
  say("Run a prompt to see where its tokens come from.");
}

function showMode() {
  for (const mode of ["documents", "pml"]) byId(`${mode}-mode`).hidden = fields.mode.value !== mode;
}

const say = (...parts) => show(byId("verdict"), parts);

function buildRequest() {
  const request = {
    max_tokens: fields.max_tokens.valueAsNumber,
    temperature: fields.temperature.valueAsNumber,
    // The same on both sides, so that only reuse can make them differ.
    seed: Math.floor(Math.random() * 2 ** 31),
  };
  if (fields.anchor_ratio.value) request.anchor_ratio = fields.anchor_ratio.valueAsNumber;
  if (fields.mode.value === "pml")
    return ["v1/completions", { ...request, prompt: editor.text, prompt_format: "pml" }];
  const content = [...documentParts(), { type: "text", text: fields.question.value }];
  return ["v1/chat/completions", { ...request, messages: [{ role: "user", content }] }];
}

/** The collections of the prompt's stored documents, as they are now. */
async function collectionsUsed(signal) {
  const names = new Set(promptDocuments().flatMap((entry) => entry.collection ?? []));
  if (fields.mode.value === "pml" || !names.size) return [];
  const rows = await listCollections(signal);
  return [...names].flatMap((name) => rows.find((row) => row.name === name) ?? []);
}

async function compare(signal) {
  const [path, request] = buildRequest();
  const collections = await collectionsUsed(signal);
  signal.throwIfAborted();
  // KV is found only under the salt that it was computed under.
  const salt = collections[0]?.cache_salt;
  if (salt) request.cache_salt = salt;
  const reused = new Answer("With reuse", salt ? `cache_salt: ${salt}` : "cache: true");
  const plain = fields.compare.checked ? new Answer("Without reuse", "cache: false") : null;
  byId("answers").replaceChildren(reused.card, plain?.card ?? "");
  // In a narrow window, the answers are below the form.
  byId("verdict").scrollIntoView({ block: "nearest" });
  // One after the other, or each would slow the other down.
  await reused.run(path, request, signal);
  await plain?.run(path, { ...request, cache: false }, signal);
  return [verdict(reused, plain), collections.map((row) => whyComputed(row, collections[0], reused))];
}

function whyComputed({ name, cache_salt }, first, answer) {
  if (!answer.ending.affix.spans.some((span) => span.collection === name && span.source === "computed"))
    return null;
  return cache_salt === first.cache_salt
    ? ` Documents of ${name} were in no tier that this replica reads, or were quicker to compute than to load.`
    : ` A request has one salt. This one has that of ${first.name}, and ${name} is cached under another.`;
}

async function run() {
  const controller = new AbortController();
  setRunning(controller);
  editor.clearError();
  say("Running…");
  const outcome = await compare(controller.signal).catch((error) => error);
  if (running !== controller) return; // The pane has been cleared since.
  setRunning(null);
  if (!(outcome instanceof Error)) return say(outcome);
  for (const card of byId("answers").querySelectorAll(".answer:has(.output:empty):not(:has(.prompt))"))
    card.remove();
  say(wasCancelled(outcome) ? "Stopped." : failure(outcome));
  if (outcome.line) editor.showError(outcome);
}

function setRunning(controller) {
  running = controller;
  if (document.activeElement === byId("stop")) byId("run").focus();
  setEnabled(byId("run"), !running);
  byId("stop").hidden = !running;
}

function snapshot() {
  const typed = Object.fromEntries(TYPED_FIELDS.map((name) => [name, fields[name].value]));
  return {
    typed,
    compare: fields.compare.checked,
    documents: promptDocuments(),
    pml: editor.text,
    fromSchema,
  };
}

function restore(state) {
  for (const [name, value] of Object.entries(state.typed)) fields[name].value = value;
  [fields.compare.checked, editor.text, fromSchema] = [state.compare, state.pml, state.fromSchema];
  setPromptDocuments(state.documents);
  showMode();
  clearResults();
}

form.onsubmit = (event) => {
  event.preventDefault();
  run();
};
form.onchange = showMode;
byId("stop").onclick = () => running.abort();
byId("pick-documents").onclick = () => askAbout(null);
submitOnControlEnter(form, byId("run"));

const examples = {
  typed: { question: QUESTION },
  compare: true,
  documents: DOCUMENTS.map((text) => ({ text })),
  pml: PROMPT,
  fromSchema: false,
};
restore(remember("playground", snapshot) ?? examples);
