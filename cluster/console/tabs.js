// Which screen is open. The address's fragment names it.

import { byId } from "./dom.js";

const links = [...document.querySelectorAll("nav a")];

export const currentTab = () => (links.find((link) => link.hash === location.hash) ?? links[0]).hash.slice(1);

/** The screen is visible on return, so that something in it can take the focus. */
export function openTab(name) {
  location.hash = name;
  showCurrent();
}

function showCurrent() {
  for (const link of links) {
    const name = link.hash.slice(1);
    byId(`${name}-view`).hidden = name !== currentTab();
    link.ariaCurrent = name === currentTab() ? "page" : null;
  }
}

window.addEventListener("hashchange", showCurrent);
showCurrent();
