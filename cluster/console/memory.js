// Keeps what was typed across a reload, in this tab's session storage.

const snapshots = new Map();

/** Returns what `snapshot()` gave when the page was last left, or null. */
export function remember(name, snapshot) {
  const item = `affix.${name}`;
  snapshots.set(item, snapshot);
  return JSON.parse(sessionStorage.getItem(item));
}

/** False if something was too large for the browser's storage. */
export function storeSnapshots() {
  let whole = true;
  for (const [item, snapshot] of snapshots) {
    // First, so that a failure can't bring back an older state as if it were the last.
    sessionStorage.removeItem(item);
    try {
      sessionStorage.setItem(item, JSON.stringify(snapshot()));
    } catch {
      whole = false;
    }
  }
  return whole;
}

// A hidden tab may be discarded without another event.
document.addEventListener("visibilitychange", storeSnapshots);
window.addEventListener("beforeunload", (event) => {
  if (!storeSnapshots()) event.preventDefault();
});
