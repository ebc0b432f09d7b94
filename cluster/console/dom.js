// Building blocks. Text only ever enters the page as text nodes, never as markup.

export const byId = (id) => document.getElementById(id);

/** Children may be nested in arrays. False and null ones are left out. */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of present(children)) node.append(child);
  return node;
}

export const styled = (tag, className, ...children) => element(tag, { className }, ...children);

export const button = (label, onclick, properties = {}) =>
  element("button", { type: "button", onclick, ...properties }, label);

/**
 * Leaves an unchanged part of the page alone, so that a selection in it survives.
 * In a changed one, the focus stays with the control of the same `name`.
 */
export function show(parent, ...children) {
  const fresh = element("div", {}, children);
  const same = (child, index) => child.isEqualNode(parent.childNodes[index]);
  if (fresh.childNodes.length === parent.childNodes.length && [...fresh.childNodes].every(same)) return;
  const focused = parent.contains(document.activeElement) && document.activeElement.name;
  parent.replaceChildren(...fresh.childNodes);
  if (focused) parent.querySelector(`[name="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
}

/** Shows the element only while it has something to say. */
export function announce(parent, ...children) {
  show(parent, children);
  parent.hidden = !parent.hasChildNodes();
}

/** Unlike `disabled`, this lets a button keep the focus. */
export function setEnabled(control, enabled) {
  control.ariaDisabled = String(!enabled);
}

export function submitOnControlEnter(form, control) {
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) control.click();
  });
}

const present = (children) => children.flat(Infinity).filter(Boolean);

function ignoreIfDisabled(event) {
  if (!event.target.closest?.('[aria-disabled="true"]')) return;
  event.preventDefault();
  event.stopPropagation();
}

document.addEventListener("click", ignoreIfDisabled, { capture: true });
