// The header's model name and status light.

import { call, wasCancelled } from "./api.js";
import { byId, show } from "./dom.js";

const TIMEOUT_MS = 4000;

export async function refresh() {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  try {
    // The model comes first because it needs the key, and "Ready" is no use without one.
    showModel((await call("v1/models", { signal })).data[0].id);
    await call("health", { signal });
    showState("Ready");
  } catch (error) {
    if (!wasCancelled(error)) showState(stateAfter(error), error.message);
  }
}

export function reset() {
  showModel("");
  showState("Connecting");
}

function stateAfter({ status, code }) {
  if (code === "timeout") return "Not answering";
  return { 0: "Unreachable", 401: "Needs a key", 403: "Not allowed" }[status] ?? "Not ready";
}

function showModel(name) {
  show(byId("model"), name);
  byId("model").title = name;
}

function showState(state, cause = "") {
  const light = byId("health");
  show(light, state);
  [light.dataset.state, light.title] = [state, cause];
}
