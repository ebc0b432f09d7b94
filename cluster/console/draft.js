// A schema as it is being edited. Each has its own state, so a slow save can't touch another.

import { ApiError, call, route } from "./api.js";
import { plural } from "./format.js";

export const schemaSize = (row) => `${plural(row.spans.length, "span")} · ${plural(row.tokens, "token")}`;

export const readSchema = (name) => call(route("schemas", name));

/** Null if there is none. */
export const readSchemaIfAny = (name) =>
  readSchema(name).catch((error) => {
    if (error.status !== 404) throw error;
    return null;
  });

const STORED = { untouched: false, ownWork: false };
let draftsMade = 0;

export class Draft {
  id = ++draftsMade;
  name = "";
  text = "";
  pin = false;
  /** The server's version that it started from, or null if it is stored nowhere. */
  stored = null;
  /** Whether it is still the stock example, which nobody would miss. */
  untouched = false;
  /** Whether all of it was typed here, with nothing read from the server. */
  ownWork = true;
  /** A version that someone else stored under its name. */
  rival = null;
  /** What it is waiting for, such as "Saving…". */
  activity = null;
  /** What came of that: a message, or an error. */
  outcome = null;

  constructor(state) {
    Object.assign(this, state);
  }

  get edited() {
    const { stored } = this;
    return stored
      ? this.text !== stored.source || this.name !== stored.name || this.pin !== stored.pinned
      : !this.untouched;
  }

  /** Whether its name box still names the schema that it came from. */
  get namesStored() {
    return this.name === this.stored?.name;
  }

  toJSON() {
    const { name, text, pin, stored, untouched, ownWork } = this;
    return { name, text, pin, stored, untouched, ownWork };
  }

  /** Drops any edits. */
  adopt(stored) {
    const fields = { name: stored.name, text: stored.source, pin: stored.pinned };
    return Object.assign(this, fields, STORED, { stored, rival: null, outcome: null });
  }

  /** Takes in what the server has now, which is null after a deletion. No edit is lost. */
  reconcile(latest) {
    if (!latest) {
      this.stored = this.rival = null;
      this.outcome = "It was deleted elsewhere. Save to bring it back.";
    } else if (latest.source === this.stored.source || latest.source === this.text) {
      const pin = this.pin === this.stored.pinned ? latest.pinned : this.pin;
      Object.assign(this, { stored: latest, pin, rival: null });
    } else if (!this.edited) {
      this.adopt(latest).outcome = "It was changed elsewhere. This is the new version.";
    } else if (this.namesStored) this.rival = latest;
  }

  /** Replaces only the version `over`, or with null, only makes a new schema. */
  async save(warm, over = this.namesStored ? this.stored : null) {
    const { name, text, pin } = this;
    // Neither could be sent as a part of a URL's path.
    if (!/[^.]/.test(name) || name.includes("/"))
      throw new ApiError({ message: `'${name}' isn't a valid name: use letters, digits, _, . and -` });
    const query = new URLSearchParams({ warm });
    // An edit keeps the expiry that the schema has, and its pins unless the box was changed.
    if (pin !== Boolean(over?.pinned)) query.set("pin", pin);
    if (over?.expires) query.set("ttl", Math.max(1, over.expires - Date.now() / 1000));
    const headers = over ? { "If-Match": over.etag } : { "If-None-Match": "*" };
    try {
      const row = await call(`${route("schemas", name)}?${query}`, { method: "PUT", headers, body: text });
      Object.assign(this, { stored: { warnings: [], ...row, source: text }, rival: null, ...STORED });
      return `Saved: ${schemaSize(row)}.`;
    } catch (error) {
      if (error.status !== 412) throw error;
      const latest = await readSchemaIfAny(name);
      if (latest && latest.source === over?.source) {
        // Only its pins or expiry had changed.
        if (this.namesStored) this.reconcile(latest);
        return this.save(warm, latest);
      }
      this.rival = latest;
      if (!latest && this.namesStored) this.stored = null;
      throw new ApiError({
        message: latest ? "Not saved." : "Not saved: it was deleted elsewhere. Save again to bring it back.",
      });
    }
  }

  async delete() {
    const { name, etag } = this.stored;
    await call(route("schemas", name), { method: "DELETE", headers: { "If-Match": etag } });
    Object.assign(this, { stored: null, rival: null });
    return "Deleted. Save to bring it back.";
  }
}
