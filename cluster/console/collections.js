// The Collections screen: how far each is warmed, and which tiers hold its documents.

import { call, listCollections, route, wasCancelled } from "./api.js";
import { DocumentList } from "./document-list.js";
import { announce, byId, setEnabled, show, styled } from "./dom.js";
import { Feed } from "./feed.js";
import { bytes, count, goneNotice, percent, plural, retention } from "./format.js";
import { remember } from "./memory.js";
import { askAbout } from "./playground.js";
import { chips, detail, empty, figure, listEntry, meter, tagChip } from "./widgets.js";

const TIERS = ["device", "host", "disk"];
const WARMING = { running: "Warming", done: "Warming has ended", off: "Warming is off" };

const documents = new DocumentList(byId("collection-documents"));
const feed = new Feed({
  load: (signal) => listCollections(signal, true),
  draw,
  panes: ["collection-list", "collection-state"].map(byId),
  notice: byId("collections-notice"),
});
let collections = [];
let shownName = null;
/** The one whose Warm was pressed. */
let warmedName = null;
/** No other is shown in its place, or a click meant for it could act on that one. */
let wantedName = remember("collection", () => wantedName);

export function refresh() {
  feed.refresh();
  documents.refresh();
}

export function reset() {
  wantedName = warmedName = null;
  draw([]);
  byId("no-collections").hidden = true;
  feed.reset();
}

function draw(rows) {
  collections = rows;
  wantedName ??= rows[0]?.name ?? null;
  const shown = rows.find(({ name }) => name === wantedName);
  if (shownName !== (shown?.name ?? null)) {
    [shownName, warmedName] = [shown?.name ?? null, null];
    documents.open(shownName);
    announce(byId("collection-error"));
  }
  if (shown?.name === warmedName) announce(byId("collection-error"), shortfall(shown));
  announce(byId("collection-gone"), !shown && wantedName !== null && goneNotice(wantedName));
  byId("collection").hidden = !shown;
  byId("no-collections").hidden = rows.length > 0;
  byId("collection-lead-in").hidden = !shown?.lead_in;
  show(byId("collection-lead-in").lastElementChild, shown?.lead_in);
  show(byId("collection-list"), rows.length ? rows.map(listed) : empty("None yet."));
  show(byId("collection-name"), shownName);
  show(byId("collection-state"), shown && describe(shown));
  const mayWarm = shown && shown.warming !== "running" && shown.resident.any < shown.documents;
  setEnabled(byId("collection-warm"), mayWarm);
}

function listed({ name, documents: size, resident, warming }) {
  const note = `${plural(size, "document")} · ${warming === "running" ? "warming, " : ""}${count(resident.any)} cached`;
  const onclick = () => {
    wantedName = name;
    draw(collections);
  };
  return listEntry({ name, title: name, note, current: name === shownName, onclick });
}

function describe(row) {
  const { documents: size, resident } = row;
  const settings = [
    row.match ? "matched in any prompt" : "used only by name",
    row.anchor_ratio !== null && `anchor ratio ${row.anchor_ratio}`,
    row.anchor_depth !== null && `anchor depth ${row.anchor_depth}`,
    row.cache_salt ? `salt ${row.cache_salt}` : "no salt",
    row.lead_in === null ? "default lead-in" : row.lead_in ? "its own lead-in" : "empty lead-in",
    ...retention(row),
  ];
  const cached = `${count(resident.any)} of ${plural(size, "document")} cached`;
  const share = (tier) => meter({ [tier]: resident[tier] }, size, `${tier} ${count(resident[tier])}`);
  const room = `The tiers hold up to ${bytes(row.capacity_bytes)}`;
  const tiles = [
    figure(WARMING[row.warming], percent(resident.any, size), meter({ cached: resident.any }, size, cached)),
    styled("div", "figure", detail("Documents in each tier"), TIERS.map(share)),
    figure("Its KV", bytes(row.kv_bytes), detail(plural(row.tokens, "token")), detail(room)),
  ];
  const warnings = row.warnings.map((warning) => styled("p", "notice", warning));
  return [chips(settings.filter(Boolean).map(tagChip)), warnings, styled("div", "tiles", tiles)];
}

/** Why warming has ended with documents that are in no tier, if it has. */
function shortfall({ documents: size, resident, warming, warnings, kv_bytes, capacity_bytes }) {
  if (warming !== "done" || resident.any === size) return null;
  // The server's last warning only counts those documents.
  const reason =
    kv_bytes > capacity_bytes
      ? `It doesn't fit: its KV takes ${bytes(kv_bytes)}, and the tiers hold ${bytes(capacity_bytes)}.`
      : (warnings.at(-2) ?? "The tiers have no room to keep them.");
  return `Warming left ${plural(size - resident.any, "document")} uncached. ${reason}`;
}

async function warm(name) {
  warmedName = null;
  announce(byId("collection-error"));
  try {
    await call(route("collections", name), { method: "PATCH", json: { warm: "background" } });
    warmedName = name;
  } catch (error) {
    if (!wasCancelled(error))
      announce(byId("collection-error"), `${name} isn't being warmed: ${error.message}`);
  }
  refresh();
}

byId("collection-warm").onclick = () => warm(shownName);
byId("collection-try").onclick = () => askAbout(shownName);
