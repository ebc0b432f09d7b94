// Calls to the server that served this page.

const KEY = "affix.key";

/** Fires "refused" when the server wants a key, or another one. */
export const access = new EventTarget();

export const storedKey = () => sessionStorage.getItem(KEY) ?? "";
export const storeKey = (key) => sessionStorage.setItem(KEY, key);

export class ApiError extends Error {
  constructor({ message, code, line, column }, status) {
    super(message);
    Object.assign(this, { status, code, line, column });
  }
}

async function send(path, { headers = {}, ...options } = {}) {
  const key = storedKey();
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch((error) => {
    throw error.name === "AbortError" ? error : new ApiError({ message: "The server can't be reached." }, 0);
  });
  if (response.ok) return response;
  if (response.status === 401 && key === storedKey()) access.dispatchEvent(new Event("refused"));
  const body = await response.json().catch(() => null);
  throw new ApiError(body?.error ?? { message: `The server answered ${response.status}.` }, response.status);
}

export const call = async (path, options) => (await send(path, options)).json();

/** Yields the chunks of a streamed completion. */
export async function* stream(path, request, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const headers = { "Content-Type": "application/json" };
  const response = await send(path, { method: "POST", headers, body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unread + read.value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((text) => text.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error, response.status);
      yield chunk;
    }
  }
  throw new ApiError({ message: "The answer was cut off." }, response.status);
}
