// Joins the parts: the selection and its address, the tabs, the search and the buttons.

const [detail, search, notice, explorer] = ["detail", "search", "notice", "explorer"].map(byId);
// Browsers limit how often the address may change, and a held key would pass that.
const ADDRESS_DELAY_MS = 150;
// So much of the detail comes into sight when a node is opened.
const DETAIL_PIXELS = 260;
let chosen, addressTimer;

const matches = matchesList();
const views = new Map(
  [
    ["Tree", tree],
    ["Shares", sharesList()],
    data.grids.length && ["Quantised tensors", gridsList()],
    data.probes.rows.length && ["Probes", probesList()],
    ["Matches", matches],
  ].filter(Boolean),
);

function showView(shown) {
  for (const view of views.values()) {
    view.panel.hidden = view !== shown;
    view.tab.ariaSelected = String(view === shown);
  }
  if (shown === tree && chosen) tree.select(chosen, true);
}

function select(item, isCentred) {
  chosen = item;
  notice.hidden = true;
  for (const view of [chart, ...views.values()]) view.select(item, isCentred);
  detail.replaceChildren(...detailOf(item));
  detail.scrollTop = 0;
}

const showSelection = () => showOnPage(byId("lists").querySelector(".panel:not([hidden]) [aria-current][tabindex='0']"));

// On a narrow screen it lies under the lists.
function showDetail() {
  scrollBy(0, Math.max(detail.getBoundingClientRect().top + DETAIL_PIXELS - innerHeight, 0));
  showSelection();
}

const addressOf = (item) => `#${item.children ? "module" : "node"}=${encodeURIComponent(item.name).replaceAll("%2F", "/")}`;

// A move to a neighbour. Unlike a jump, it leaves no entry in the browser's history.
function step(item) {
  select(item, false);
  showSelection();
  clearTimeout(addressTimer);
  addressTimer = setTimeout(() => history.replaceState(null, "", addressOf(item)), ADDRESS_DELAY_MS);
}

function go(item) {
  const hasFocus = (part) => part.contains(document.activeElement);
  const [fromDetail, keepsFocus] = [hasFocus(detail), ["lists", "tools"].map(byId).some(hasFocus)];
  clearTimeout(addressTimer);
  if (location.hash !== addressOf(item)) history.pushState(null, "", addressOf(item));
  select(item, true);
  if (fromDetail && detail.getBoundingClientRect().top < byId("plot").getBoundingClientRect().bottom) detail.scrollIntoView();
  if (!keepsFocus) tree.focus();
}

function followAddress() {
  const [, kind, spelled] = location.hash.match(/^#(node|module)=(.*)$/) ?? [];
  let name = spelled;
  try {
    name = decodeURIComponent(spelled);
  } catch {
    // A lone % is part of the name.
  }
  const item = kind && (kind === "node" ? nodesByName : modulesByName).get(name);
  clearTimeout(addressTimer);
  if (item || data.start !== null) select(item || data.nodes[data.start], true);
  if (kind && !item) Object.assign(notice, { hidden: false, textContent: `This report has no ${kind} ${name}.` });
  return kind;
}

function goToCulprit() {
  if (data.culprit === null) return;
  showView(tree);
  go(data.nodes[data.culprit]);
  tree.focus();
  showSelection();
}

// Faults come in order of harm, and crossings in graph order.
function following(direction) {
  const here = chosen.span[0] - (chosen.children ? 0.5 : 0);
  const stops = data.faults.length ? data.faults : data.crossings;
  if (stops.includes(here)) return stops.at((stops.indexOf(here) + direction) % stops.length);
  const ahead = stops.filter((index) => !data.faults.length && (index - here) * direction > 0);
  return (ahead.length ? ahead : stops).at(direction > 0 ? 0 : -1);
}

function showMatches() {
  const query = search.value.trim();
  const found = query ? matchesOf(query) : [];
  matches.show(found.map((node) => ({ node: node.span[0] })));
  Object.assign(matches.tab, { hidden: !query, textContent: `Matches (${counted(found.length)})` });
  showView(query ? matches : tree);
  return found;
}

for (const [title, view] of views) {
  view.tab = Object.assign(button("", () => showView(view), title), { role: "tab", hidden: view === matches });
  byId("tabs").append(view.tab);
  byId("lists").append(view.panel);
}
showView(tree);
if (followAddress()) explorer.scrollIntoView();
addEventListener("hashchange", followAddress);

let entered;
search.addEventListener("input", () => {
  entered = null;
  showMatches();
});
search.addEventListener("keydown", (event) => {
  if (event.key === "Enter") {
    const found = showMatches();
    entered = found[(found.indexOf(entered) + 1) % found.length];
    if (entered) go(entered);
    showSelection();
  } else if (event.key === "ArrowDown" && showMatches().length) {
    event.preventDefault();
    matches.enter();
  }
});

Object.assign(byId("culprit"), { hidden: data.culprit === null, textContent: data.culpritWord });
byId("culprit").addEventListener("click", goToCulprit);
for (const [id, word, direction] of [["previous", "Previous", -1], ["next", "Next", 1]]) {
  const hidden = data.faults.length ? data.faults.length < 2 : !data.crossings.length;
  Object.assign(byId(id), { hidden, textContent: `${word} ${data.faults.length ? "fault" : "crossing"}` });
  byId(id).addEventListener("click", () => {
    go(data.nodes[following(direction)]);
    showSelection();
  });
}

byId("findings").addEventListener("click", (event) => {
  const link = event.target.closest("[data-node]");
  if (!link) return;
  showView(tree);
  go(data.nodes[link.dataset.node]);
  explorer.scrollIntoView();
});

document.addEventListener("keydown", (event) => {
  if (event.target === search || event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.key === "c") goToCulprit();
  if (event.key === "/") {
    event.preventDefault();
    search.focus();
    search.select();
  }
});
