// A part of the page that follows the server, and says so when it can't.

import { wasCancelled } from "./api.js";
import { announce, show } from "./dom.js";
import { sentence } from "./format.js";
import { empty } from "./widgets.js";

const PATIENCE_MS = 5000;
// A first look at a large collection takes minutes, but a dead connection must be given up.
const TIMEOUT_MS = 300_000;

export class Feed {
  #parts;
  #loading = null;
  #again = false;
  #heardAt = null;

  /** `draw` puts what `load(signal)` gives into the `panes`. `notice` tells of any trouble. */
  constructor({ load, draw, panes, notice }) {
    this.#parts = { load, draw, panes, notice };
    this.reset();
  }

  /** One load runs at a time, so an old answer never replaces a newer one. */
  async refresh() {
    this.#again = Boolean(this.#loading);
    if (this.#loading) return;
    const loading = (this.#loading = new AbortController());
    const slow = setTimeout(
      () => loading.signal.aborted || this.#doubt("The server hasn't answered yet."),
      PATIENCE_MS,
    );
    try {
      const data = await this.#parts.load(AbortSignal.any([loading.signal, AbortSignal.timeout(TIMEOUT_MS)]));
      loading.signal.throwIfAborted();
      this.#heardAt = new Date();
      this.#say(null);
      this.#parts.draw(data);
    } catch (error) {
      if (!wasCancelled(error) && !loading.signal.aborted) this.#doubt(sentence(error.message));
    }
    clearTimeout(slow);
    if (this.#loading !== loading) return;
    this.#loading = null;
    if (this.#again) this.refresh();
  }

  /** Forgets what it showed, and what it was waiting for. */
  reset() {
    this.#loading?.abort();
    this.#loading = this.#heardAt = null;
    this.#say(null);
    this.#fill("Loading…");
  }

  #doubt(cause) {
    const time = this.#heardAt?.toLocaleTimeString();
    if (!time) this.#fill("Unknown.");
    this.#say(time ? `${cause} What you see is stale: it is from ${time}.` : cause);
  }

  #say(trouble) {
    announce(this.#parts.notice, trouble);
    for (const pane of this.#parts.panes) pane.classList.toggle("stale", Boolean(trouble && this.#heardAt));
  }

  #fill(text) {
    for (const pane of this.#parts.panes) show(pane, empty(text));
  }
}
