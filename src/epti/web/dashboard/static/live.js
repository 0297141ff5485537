// Periodic page refresh and incremental search. Every page also works without JavaScript.
//
// The server renders and escapes all HTML. A refresh fetches the page again, and updates the
// elements that have the attribute data-live.

"use strict";

const rootElement = document.documentElement;
const REFRESH_INTERVAL_MS = Math.min(Number(rootElement.dataset.interval), 10) * 1000;
const FETCH_TIMEOUT_MS = 15000;
const SEARCH_DEBOUNCE_MS = 120;

// Apply the stored theme before the first paint, to avoid a flash of the default theme.
try {
  rootElement.dataset.theme = localStorage.getItem("theme") ?? "";
} catch {
  // localStorage is disabled, so the system's theme applies.
}

function switchTheme() {
  const isSystemThemeDark = matchMedia("(prefers-color-scheme: dark)").matches;
  // Store the system's theme as "", so that the page follows later changes of that setting.
  const oppositeTheme = isSystemThemeDark ? "light" : "dark";
  rootElement.dataset.theme = rootElement.dataset.theme === oppositeTheme ? "" : oppositeTheme;
  localStorage.setItem("theme", rootElement.dataset.theme);
}

function showLocalTimes(page) {
  for (const element of page.querySelectorAll("time")) {
    const time = new Date(element.dateTime);
    const isToday = time.toDateString() === new Date().toDateString();
    element.title = element.textContent;
    element.textContent = isToday ? time.toLocaleTimeString() : time.toLocaleString();
  }
}

// Replace only the nodes that differ, to preserve focus, text selection and pending clicks.
function patchNode(oldNode, newNode) {
  if (oldNode.isEqualNode(newNode)) {
    return;
  }
  const hasSameTagAndAttributes = oldNode.cloneNode().isEqualNode(newNode.cloneNode());
  const newChildren = [...newNode.childNodes];
  if (!hasSameTagAndAttributes) {
    oldNode.replaceWith(newNode);
  } else if (oldNode.childNodes.length === newChildren.length) {
    [...oldNode.childNodes].forEach((child, index) => patchNode(child, newChildren[index]));
  } else {
    oldNode.replaceChildren(...newChildren);
  }
}

// Return the identity of a link across updates: its URL, and the table row or list item around it.
function getLinkKey(link) {
  return `${link.closest("[data-key]")?.dataset.key} ${link.getAttribute("href")}`;
}

// Patch `liveElement`. If that replaces the focused link, focus its replacement. If the link no
// longer exists, focus `liveElement`, so that the Tab key does not restart at the top of the page.
function patchAndRestoreFocus(liveElement, newElement) {
  const focusedElement = document.activeElement;
  const hasFocus = liveElement.contains(focusedElement);
  const linkKey = getLinkKey(focusedElement);
  const findLinks = () =>
    [...liveElement.querySelectorAll("a")].filter((link) => getLinkKey(link) === linkKey);
  const linkIndex = hasFocus ? findLinks().indexOf(focusedElement) : -1;
  patchNode(liveElement, newElement);
  if (hasFocus && !focusedElement.isConnected) {
    const links = findLinks();
    (links[linkIndex] ?? links.at(-1) ?? liveElement).focus({ preventScroll: true });
  }
}

function updatePage(page) {
  showLocalTimes(page);
  document.title = page.title;
  const liveElements = [...document.querySelectorAll("[data-live]")];
  if (liveElements.every((element) => page.getElementById(element.id))) {
    liveElements.forEach((element) => patchAndRestoreFocus(element, page.getElementById(element.id)));
  } else {
    location.reload();
  }
}

let refreshTimer;
let latestRequestId = 0;

async function refreshPage() {
  clearTimeout(refreshTimer);
  const requestId = ++latestRequestId;
  let responseText = null;
  try {
    const signal = AbortSignal.timeout(FETCH_TIMEOUT_MS);
    const response = await fetch(location.href, { signal });
    // Display a 4xx page too, such as the 404 page of a removed VM.
    responseText = response.status < 500 ? await response.text() : null;
  } catch {
    // The request failed or timed out.
  }
  if (requestId !== latestRequestId) {
    return;
  }
  if (!document.hidden) {
    refreshTimer = setTimeout(refreshPage, REFRESH_INTERVAL_MS);
  }
  const page = new DOMParser().parseFromString(responseText ?? "", "text/html");
  const isOnline = page.getElementById("offline") !== null;
  document.getElementById("offline").hidden = isOnline;
  rootElement.classList.toggle("stale", !isOnline);
  if (isOnline) {
    updatePage(page);
  }
}

function scheduleSearch(form) {
  const query = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  history.replaceState(null, "", `${location.pathname}?${query}`.replace(/\?$/, ""));
  clearTimeout(refreshTimer);
  latestRequestId++;
  refreshTimer = setTimeout(refreshPage, SEARCH_DEBOUNCE_MS);
}

addEventListener("DOMContentLoaded", () => {
  showLocalTimes(document);
  const themeButton = document.getElementById("theme");
  themeButton.hidden = false;
  themeButton.addEventListener("click", switchTheme);

  const form = document.querySelector("form[role=search]");
  form?.addEventListener("input", () => scheduleSearch(form));
  form?.addEventListener("submit", (event) => event.preventDefault());
  addEventListener("keydown", (event) => {
    if (form && event.key === "/" && !form.contains(event.target)) {
      event.preventDefault();
      form.elements.q.focus();
    }
  });

  if (document.querySelector("[data-live]")) {
    refreshTimer = setTimeout(refreshPage, REFRESH_INTERVAL_MS);
    document.addEventListener("visibilitychange", () => document.hidden || refreshPage());
  }
});
