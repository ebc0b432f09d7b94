// The frame: the API key, and refreshing whichever screen is open.

import { access, storedKey, useKey } from "./api.js";
import * as cluster from "./cluster.js";
import * as collections from "./collections.js";
import { byId } from "./dom.js";
import * as health from "./health.js";
import { storeSnapshots } from "./memory.js";
import * as picker from "./picker.js";
import * as playground from "./playground.js";
import * as schemas from "./schemas.js";
import { currentTab } from "./tabs.js";

const REFRESH_MS = 2000;
const screens = { cluster, playground, collections, schemas };
const keyDialog = byId("key-dialog");
const keyField = byId("key-form").elements.key;

const refreshScreen = () => screens[currentTab()].refresh?.();

async function keepRefreshing() {
  if (!document.hidden) {
    refreshScreen();
    picker.refresh();
    await health.refresh();
  }
  setTimeout(keepRefreshing, REFRESH_MS);
}

function askForKey(reason) {
  if (keyDialog.open) return;
  byId("key-reason").textContent = reason;
  keyField.value = storedKey();
  keyDialog.showModal();
  keyField.select();
}

/** Another key may be another tenant's, so nothing that the last one read may stay. */
function changeKey(key) {
  if (key === storedKey() || !schemas.mayReset()) return;
  useKey(key);
  for (const part of [health, ...Object.values(screens)]) part.reset();
  storeSnapshots();
  health.refresh();
  refreshScreen();
}

access.addEventListener("refused", (event) => askForKey(event.detail));
byId("key-open").onclick = () => askForKey("Sent with every request. Leave it empty to send none.");
byId("key-cancel").onclick = () => keyDialog.close();
byId("key-form").onsubmit = () => changeKey(keyField.value.trim());
window.addEventListener("hashchange", refreshScreen);

keepRefreshing();
