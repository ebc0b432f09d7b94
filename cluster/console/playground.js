// Sends a prompt with reuse and then without, and shows the two side by side.

import { Answer } from "./answer.js";
import { byId, element, styled, submitOnControlEnter } from "./dom.js";
import { Editor } from "./editor.js";
import { DOCUMENTS, PROMPT, QUESTION } from "./examples.js";

const form = byId("ask");
const fields = form.elements;
const documents = byId("documents");
const editor = new Editor(byId("pml-mode"), "PML prompt");
let running = null;

export function tryPrompt(text) {
  editor.text = text;
  fields.mode.value = "pml";
  showMode();
  location.hash = "playground";
}

function showMode() {
  for (const mode of ["documents", "pml"]) byId(`${mode}-mode`).hidden = fields.mode.value !== mode;
}

function addDocument(value) {
  const remove = element("button", { type: "button", className: "quiet", onclick: () => entry.remove() }, "Remove");
  const input = element("textarea", { rows: 4, ariaLabel: "Document", value });
  const entry = styled("div", "document", styled("div", "row", "Document, shared as a span", remove), input);
  documents.append(entry);
  return input;
}

function buildRequest() {
  const request = {
    max_tokens: fields.max_tokens.valueAsNumber,
    temperature: fields.temperature.valueAsNumber,
    // The same on both sides, so that only reuse can make them differ.
    seed: Math.floor(Math.random() * 2 ** 31),
  };
  if (fields.anchor_ratio.value) request.anchor_ratio = fields.anchor_ratio.valueAsNumber;
  if (fields.mode.value === "pml") {
    return ["v1/completions", { ...request, prompt: editor.text, prompt_format: "pml" }];
  }
  const texts = [...documents.querySelectorAll("textarea")].map((input) => input.value).filter(Boolean);
  const content = texts.flatMap((text) => [{ type: "text", text, span: true }, { type: "text", text: "\n\n" }]);
  content.push({ type: "text", text: fields.question.value });
  return ["v1/chat/completions", { ...request, messages: [{ role: "user", content }] }];
}

function verdict(reused, plain) {
  if (reused.ending.affix.spans.some((span) => span.source === "computed")) {
    return ["This run encoded its spans. Reorder them or ask something else, and run again."];
  }
  if (!plain) return ["Done."];
  const ratio = plain.firstTokenMs / reused.firstTokenMs;
  const change = ratio >= 1 ? `${ratio.toFixed(1)}× sooner` : `${(1 / ratio).toFixed(1)}× later`;
  const answers = reused.text === plain.text ? "The answers are the same." : "The answers differ.";
  return ["With reuse, the first token came ", element("strong", {}, change), `. ${answers}`];
}

async function run() {
  const [path, request] = buildRequest();
  const reused = new Answer("With reuse", "cache: true");
  const plain = fields.compare.checked ? new Answer("Without reuse", "cache: false") : null;
  byId("answers").replaceChildren(reused.card, plain?.card ?? "");
  // One after the other, or each would slow the other down.
  await reused.run(path, request, running.signal);
  await plain?.run(path, { ...request, cache: false }, running.signal);
  return verdict(reused, plain);
}

function setRunning(controller) {
  running = controller;
  byId("run").disabled = Boolean(running);
  byId("stop").hidden = !running;
}

form.onsubmit = async (event) => {
  event.preventDefault();
  const say = (...parts) => byId("verdict").replaceChildren(...parts);
  setRunning(new AbortController());
  editor.clearError();
  say("Running…");
  try {
    say(...(await run()));
  } catch (error) {
    say(running.signal.aborted ? "Stopped." : styled("span", "failed", error.message));
    if (error.line) editor.showError(error);
  }
  setRunning(null);
};
form.onchange = showMode;
byId("stop").onclick = () => running.abort();
byId("add-document").onclick = () => addDocument("").focus();
byId("reorder").onclick = () => documents.append(documents.firstElementChild ?? "");
submitOnControlEnter(form, byId("run"));

DOCUMENTS.forEach(addDocument);
fields.question.value = QUESTION;
editor.text = PROMPT;
showMode();
