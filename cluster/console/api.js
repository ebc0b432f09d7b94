// Calls to the server that served this page.

import { byName } from "./format.js";

const KEY = "affix.key";
const UNREACHABLE = "The server can't be reached.";

/** Fires "refused" the first time that the server turns down a key, or the lack of one. */
export const access = new EventTarget();
let keyInUse = new AbortController();
let refused = false;

export const storedKey = () => sessionStorage.getItem(KEY) ?? "";

/** Also cancels the calls made with the last key, so that none of their answers arrives late. */
export function useKey(key) {
  sessionStorage.setItem(KEY, key);
  keyInUse.abort();
  [keyInUse, refused] = [new AbortController(), false];
}

export class ApiError extends Error {
  constructor({ message, code, line, column }, status = 0) {
    super(message);
    Object.assign(this, { status, code, line, column });
  }
}

export const wasCancelled = (error) => error.name === "AbortError";

/** A path under `v1/`, whose names may hold any character. */
export const route = (...names) => `v1/${names.map(encodeURIComponent).join("/")}`;

/** Browsers say only "network error" or "failed to fetch". */
const explain = (message) => (error) => {
  if (wasCancelled(error)) throw error;
  if (error.name === "TimeoutError")
    throw new ApiError({ message: "The server isn't answering.", code: "timeout" });
  throw new ApiError({ message });
};

async function send(path, { headers = {}, json, body, signal, ...options } = {}) {
  const key = storedKey();
  const response = await fetch(path, {
    ...options,
    headers: {
      ...headers,
      ...(key && { Authorization: `Bearer ${key}` }),
      ...(json && { "Content-Type": "application/json" }),
    },
    body: json ? JSON.stringify(json) : body,
    signal: AbortSignal.any([keyInUse.signal, signal].filter(Boolean)),
    cache: "no-store",
  }).catch(explain(UNREACHABLE));
  if (response.ok) return response;
  throw await refusal(response);
}

async function refusal(response) {
  const body = await response.json().catch((error) => {
    if (wasCancelled(error)) throw error;
  });
  const error = body?.error ?? { message: `The server answered ${response.status}.` };
  if (response.status === 401) {
    error.message = storedKey() ? "The server refused that key." : "This server needs an API key.";
    if (!refused) access.dispatchEvent(new CustomEvent("refused", { detail: error.message }));
    refused = true;
  }
  return new ApiError(error, response.status);
}

export const call = async (path, options) => (await send(path, options)).json().catch(explain(UNREACHABLE));

/** Without `resident`, the server needn't look at every document. */
export async function listCollections(signal, resident = false) {
  const { data } = await call(`v1/collections?resident=${resident}`, { signal });
  return data.sort((a, b) => byName(a.name, b.name));
}

/** Yields the chunks of a streamed completion. */
export async function* stream(path, request, signal) {
  const lost = "The connection to the server was lost before the answer ended.";
  const json = { ...request, stream: true, stream_options: { include_usage: true } };
  const response = await send(path, { method: "POST", json, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(explain(lost));
  let unread = "";
  for (let read = await next(); !read.done; read = await next()) {
    const lines = (unread + read.value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((text) => text.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error, response.status);
      yield chunk;
    }
  }
  throw new ApiError({ message: lost });
}
