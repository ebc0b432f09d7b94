// The Collections screen: how far each is warmed, and which tiers hold its documents.

import { call, route, wasCancelled } from "./api.js";
import { DocumentList } from "./document-list.js";
import { announce, byId, element, setEnabled, show, styled } from "./dom.js";
import { Feed } from "./feed.js";
import { bytes, count, percent, plural, retention } from "./format.js";
import { remember } from "./memory.js";
import { askAbout } from "./playground.js";
import { chip, chips, empty, figure, listEntry, meter } from "./widgets.js";

const TIERS = ["device", "host", "disk"];
const WARMING = { running: "Warming", done: "Warming has ended", off: "Warming is off" };

const documents = new DocumentList(byId("collection-documents"));
const feed = new Feed({
  load: async (signal) => (await call("v1/collections", { signal })).data,
  draw,
  panes: ["collection-list", "collection-state"].map(byId),
  notice: byId("collections-notice"),
});
let collections = [];
let shownName = null;
/** It is shown as soon as the server lists it. */
let wantedName = remember("collection", () => wantedName);

export function refresh() {
  feed.refresh();
  documents.refresh();
}

export function reset() {
  wantedName = null;
  draw([]);
  byId("no-collections").hidden = true;
  feed.reset();
}

function draw(rows) {
  collections = rows;
  const shown = rows.find(({ name }) => name === wantedName) ?? rows[0];
  if (shownName !== (shown?.name ?? null)) {
    shownName = wantedName = shown?.name ?? null;
    documents.open(shownName);
    announce(byId("collection-error"));
  }
  byId("collection").hidden = !shown;
  byId("no-collections").hidden = Boolean(shown);
  show(byId("collection-list"), shown ? rows.map(listed) : empty("None yet."));
  show(byId("collection-name"), shownName);
  show(byId("collection-state"), shown && describe(shown));
  setEnabled(
    byId("collection-warm"),
    shown && shown.warming !== "running" && shown.resident.any < shown.documents,
  );
}

function listed({ name, documents: size, resident, warming }) {
  const detail = `${plural(size, "document")} · ${warming === "running" ? "warming, " : ""}${count(resident.any)} cached`;
  const onclick = () => {
    wantedName = name;
    draw(collections);
  };
  return listEntry({ name, title: name, detail, current: name === shownName, onclick });
}

function describe(row) {
  const { documents: size, resident } = row;
  const detail = (text) => element("span", {}, text);
  const settings = [
    row.match ? "matched in any prompt" : "used only by name",
    row.anchor_ratio !== null && `anchor ratio ${row.anchor_ratio}`,
    row.anchor_depth !== null && `anchor depth ${row.anchor_depth}`,
    ...retention(row),
  ];
  const progress = meter(
    { cached: resident.any },
    size,
    `${count(resident.any)} of ${plural(size, "document")} cached`,
  );
  return [
    chips(settings.filter(Boolean).map((setting) => chip("", setting))),
    row.warnings.map((warning) => styled("p", "notice", warning)),
    styled(
      "div",
      "tiles",
      figure(WARMING[row.warming], percent(resident.any, size), progress),
      styled(
        "div",
        "figure",
        detail("Documents in each tier"),
        TIERS.map((tier) => meter({ [tier]: resident[tier] }, size, `${tier} ${count(resident[tier])}`)),
      ),
      figure(
        "Its KV",
        bytes(row.kv_bytes),
        detail(plural(row.tokens, "token")),
        detail(`The tiers hold up to ${bytes(row.capacity_bytes)}`),
      ),
    ),
  ];
}

async function warm(name) {
  announce(byId("collection-error"));
  try {
    await call(route("collections", name), { method: "PATCH", json: { warm: "background" } });
  } catch (error) {
    if (!wasCancelled(error))
      announce(byId("collection-error"), `${name} isn't being warmed: ${error.message}`);
  }
  refresh();
}

byId("collection-warm").onclick = () => warm(shownName);
byId("collection-try").onclick = () => askAbout(shownName);
