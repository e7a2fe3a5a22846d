// Replaces the page's content for as long as the server marks it as live.
const PAUSE_MS = 2000;

function isInUse() {
  return document.hidden || !getSelection().isCollapsed || document.activeElement.closest("form");
}

async function refresh() {
  const response = await fetch(location.href);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const main = page.querySelector("main");
  if (!main) throw new Error(response.statusText);
  for (const details of document.querySelectorAll("details[id]")) {
    page.getElementById(details.id)?.toggleAttribute("open", details.open);
  }
  if (isInUse()) return;
  document.title = page.title;
  document.querySelector("main").replaceWith(main);
}

(async () => {
  while (document.querySelector("main[data-live]")) {
    await new Promise((wake) => setTimeout(wake, PAUSE_MS));
    if (isInUse()) continue;
    document.getElementById("stale").hidden = await refresh().then(() => true, () => false);
  }
})();
