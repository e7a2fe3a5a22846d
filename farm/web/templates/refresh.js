// Keeps the page current for as long as the server marks it as live. It changes only what differs, so that
// scrolling, focus, a selection, typed text and opened lists all stay.
const PAUSE_MS = 2000;
const TIMEOUT_MS = 8000;
const main = document.querySelector("main");
const stale = document.getElementById("stale");

function update(node, wanted) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    // Adding to a text keeps a selection in it, as replacing it would not.
    if (wanted.data.startsWith(node.data)) node.appendData(wanted.data.slice(node.length));
    else node.data = wanted.data;
    return;
  }
  if (node.isEqualNode(wanted) || node.matches("form")) return;
  for (const name of new Set([...node.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  updateChildren(node, [...wanted.childNodes]);
}

// A child is known again by its id, or else by its place.
function updateChildren(parent, wantedChildren) {
  const ids = new Set(wantedChildren.map((child) => child.id));
  for (const child of [...parent.children]) if (child.id && !ids.has(child.id)) child.remove();
  const known = new Map([...parent.children].filter((child) => child.id).map((child) => [child.id, child]));
  let next = parent.firstChild;
  const dropNext = () => {
    const dropped = next;
    next = next.nextSibling;
    dropped.remove();
  };
  for (const wanted of wantedChildren) {
    let node = known.get(wanted.id);
    while (node && next && !next.id) dropNext();
    if (!wanted.id && next && !next.id && next.nodeName === wanted.nodeName) node = next;
    if (node && node === next) next = next.nextSibling;
    else parent.insertBefore(node ?? wanted, next);
    if (node) update(node, wanted);
  }
  while (next) dropNext();
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const wanted = page.querySelector("main");
  if (!wanted || (!response.ok && !main.querySelector("#problem"))) {
    return page.getElementById("problem")?.textContent ?? `The server answers: ${response.statusText}.`;
  }
  const focused = document.activeElement;
  const root = document.documentElement;
  const followsLog = main.querySelector("#log") && scrollY > 0 && scrollY + innerHeight >= root.scrollHeight - 4;
  document.title = page.title;
  update(main, wanted);
  if (focused.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
  if (followsLog) scrollTo(scrollX, root.scrollHeight);
  keepAddress();
}

// The server gives all times in UTC.
const utc = (date) => `${date.toISOString().slice(0, 19).replace("T", " ")} UTC`;

// "last" may soon mean another build.
function keepAddress() {
  if (main.dataset.address) history.replaceState(null, "", main.dataset.address + location.search + location.hash);
}

// After Back, a browser would show what was typed over a table that it does not filter.
addEventListener("pageshow", () => document.querySelector("form")?.reset());
keepAddress();

(async () => {
  let updated = new Date();
  while (main.hasAttribute("data-live")) {
    await new Promise((wake) => setTimeout(wake, PAUSE_MS));
    if (document.hidden) await new Promise((wake) => addEventListener("visibilitychange", wake, { once: true }));
    const trouble = await refresh().catch(() => "The server does not answer.");
    if (trouble) stale.textContent = `This page is not current: it is from ${utc(updated)}. ${trouble}`;
    else updated = new Date();
    stale.hidden = !trouble;
  }
})();
