// Shows one draft of a schema, and passes what is typed on to it.

import { announce, byId, element, setEnabled, show, submitOnControlEnter } from "./dom.js";
import { Editor } from "./editor.js";
import { sentence } from "./format.js";
import { failure } from "./widgets.js";

const form = byId("schema-form");
const fields = form.elements;
const editor = new Editor(byId("schema-editor"), "Schema");
let draft = null;

export const wantsWarming = () => fields.warm.checked;
export const focusName = () => fields.title.select();
export const focusText = () => editor.focus();

export function display(next) {
  if (next !== draft || !next.outcome) editor.clearError();
  draft = next;
  // Setting a field, even to what it holds, would move the caret and end its undo history.
  if (editor.text !== draft.text) editor.text = draft.text;
  if (fields.title.value.trim() !== draft.name) fields.title.value = draft.name;
  fields.pin.checked = draft.pin;

  const idle = !draft.activity;
  setEnabled(byId("schema-save"), idle);
  setEnabled(byId("schema-overwrite"), idle);
  setEnabled(byId("schema-discard"), idle && draft.edited);
  setEnabled(byId("schema-try"), idle && draft.namesStored);
  setEnabled(byId("schema-delete"), idle && draft.namesStored);
  const { activity, outcome } = draft;
  const status = outcome instanceof Error ? failure(outcome) : (activity ?? outcome ?? standing());
  show(byId("schema-status"), status);
  showRival();
  const warnings = draft.text === draft.stored?.source ? draft.stored.warnings : [];
  const paragraphs = warnings.map(({ message }) => element("p", {}, sentence(message)));
  announce(byId("schema-warnings"), paragraphs);
}

export function pointAtError() {
  if (draft.outcome?.line) editor.showError(draft.outcome);
  else if (/valid name/.test(draft.outcome?.message)) focusName();
}

/** `actions` has a function for an edit, for saving, and for each other button. */
export function listen(actions) {
  form.oninput = () => {
    const [name, text, pin] = [fields.title.value.trim(), editor.text, fields.pin.checked];
    const untouched = draft.untouched && name === draft.name && text === draft.text;
    const rival = name === draft.name ? draft.rival : null;
    Object.assign(draft, { name, text, pin, untouched, rival, outcome: null });
    actions.edit();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    actions.save();
  };
  for (const name of ["try", "delete", "discard", "overwrite"])
    byId(`schema-${name}`).onclick = () => actions[name]();
  byId("schema-theirs").onclick = () => actions.discard();
  submitOnControlEnter(form, byId("schema-save"));
}

function standing() {
  if (!draft.stored) return draft.untouched ? "An example, not saved." : "Not saved.";
  if (!draft.namesStored)
    return `Saving makes a copy under this name, and leaves ${draft.stored.name} as it is.`;
  return draft.edited ? "Edited, and not saved." : "This is the saved version.";
}

function showRival() {
  const { rival } = draft;
  byId("schema-conflict").hidden = !rival;
  const cause = draft.namesStored ? "was changed elsewhere after you opened it" : "already exists";
  show(byId("schema-conflict-cause"), rival && `The schema ${rival.name} ${cause}.`);
  show(byId("schema-rival"), rival?.source);
}
