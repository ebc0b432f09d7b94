// The frame: tabs, health, the API key, and refreshing whichever view is open.

import { access, call, storeKey, storedKey } from "./api.js";
import * as cluster from "./cluster.js";
import { byId } from "./dom.js";
import * as playground from "./playground.js";
import * as schemas from "./schemas.js";

const REFRESH_MS = 2000;
const views = new Map(Object.entries({ cluster, playground, schemas }));
const keyDialog = byId("key-dialog");
const keyField = byId("key-form").elements.key;
let locked = false;

const currentView = () => (views.has(location.hash.slice(1)) ? location.hash.slice(1) : "cluster");

function navigate() {
  const current = currentView();
  for (const name of views.keys()) {
    byId(`${name}-view`).hidden = name !== current;
    document.querySelector(`nav a[href="#${name}"]`).ariaCurrent = name === current ? "page" : null;
  }
}

async function refresh() {
  const state = await call("health").then(
    () => (locked ? "Needs a key" : "Ready"),
    (error) => (error.status ? "Not ready" : "Unreachable"),
  );
  byId("health").textContent = byId("health").dataset.state = state;
  if (!locked) await Promise.allSettled([showModel(), views.get(currentView()).refresh?.()]);
}

async function showModel() {
  const [model] = (await call("v1/models")).data;
  byId("model").textContent = byId("model").title = model.id;
}

async function keepRefreshing() {
  if (!document.hidden) await refresh();
  setTimeout(keepRefreshing, REFRESH_MS);
}

function askForKey(reason) {
  if (keyDialog.open) return;
  byId("key-reason").textContent = reason;
  keyField.value = storedKey();
  keyDialog.showModal();
  keyField.select();
}

access.addEventListener("refused", () => {
  locked = true;
  askForKey(storedKey() ? "The server refused that key." : "This server needs an API key.");
});
byId("key-open").onclick = () => askForKey("Sent with every request. Leave it empty to send none.");
byId("key-cancel").onclick = () => keyDialog.close();
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  storeKey(keyField.value.trim());
  locked = false;
  keyDialog.close();
  // Another key may be another tenant's.
  schemas.detach();
  refresh();
};
window.addEventListener("hashchange", () => {
  navigate();
  refresh();
});

navigate();
keepRefreshing();
