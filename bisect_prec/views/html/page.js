"use strict";
// Rows and details are made when they are first shown. Text from the model only ever becomes text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const [tree, matches, detail, search, cursor] = ["tree", "matches", "detail", "search", "cursor"].map((id) =>
  document.getElementById(id),
);
const MOST_MATCHES = 200;
const MOST_LINKS = 12;
const BAR_PIXELS = 56;
let chosen = data.root;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

function adopt(module) {
  module.children = module.children.map((child) => (typeof child === "number" ? data.nodes[child] : adopt(child)));
  for (const child of module.children) child.parent = module;
  return module;
}

function rowOf(item, label) {
  const name = element("span", "name", label);
  if (item.children) name.append(element("span", "dim", ` (${item.count.toLocaleString("en")})`));
  else if (!label.toLowerCase().includes(item.op.toLowerCase())) name.append(element("span", "dim", ` ${item.op}`));
  const row = element(
    "button",
    "row",
    name,
    item.mark && element("span", item.mark === "culprit" ? "red" : "yellow", ` ◀ ${item.mark}`),
    element("span", `figure ${item.colour}`, item.total),
    element("span", "figure", item.local),
  );
  row.title = item.name;
  return row;
}

function treeRow(item) {
  item.row = rowOf(item, item.label);
  if (item.children) item.row.ariaExpanded = "false";
  item.row.addEventListener("click", () => {
    if (item.children) setOpen(item, item.row.ariaExpanded !== "true");
    choose(item);
  });
  return item.row;
}

function setOpen(module, isOpen) {
  if (!module.body) {
    module.body = element("div", "children");
    for (const child of module.children) module.body.append(treeRow(child));
    module.row.after(module.body);
  }
  module.body.hidden = !isOpen;
  module.row.ariaExpanded = String(isOpen);
}

function openPathTo(item) {
  if (!item.parent) return;
  openPathTo(item.parent);
  setOpen(item.parent, true);
}

function choose(item) {
  openPathTo(item);
  chosen.row.ariaCurrent = null;
  item.row.ariaCurrent = "true";
  chosen = item;
  detail.replaceChildren(...detailOf(item));
  if (cursor) {
    const [first, last] = item.span;
    const step = cursor.dataset.width / data.nodes.length;
    const width = Math.max((last + 1 - first) * step, 4);
    cursor.setAttribute("x", Number(cursor.dataset.left) + ((first + last + 1) * step - width) / 2);
    cursor.setAttribute("width", width);
  }
}

function go(index) {
  search.value = "";
  showMatches();
  choose(data.nodes[index]);
  tree.scrollTop = chosen.row.offsetTop - tree.clientHeight / 2;
}

function detailOf(item) {
  const place = item.module && !item.name.includes(item.module) ? ` in ${item.module}` : "";
  const title = element("h3", "", item.name, item.op && element("span", "dim", ` ${item.op}${place}`));
  const facts = [
    ...(item.facts ?? []),
    ["", item.gauge && gauge(...item.gauge)],
    [item.sampled ? "ULPs, in a sample" : "ULPs", item.ulps?.some(Boolean) && histogram(item.ulps)],
    ["reads", links(item.reads, "total")],
    ["feeds", links(item.feeds, "total")],
    ["adds most", links(item.adds, "local")],
  ].filter(([, content]) => content);
  const pairs = facts.flatMap(([label, content]) => [element("dt", "", label), element("dd", "", content)]);
  return [title, element("dl", "", ...pairs)];
}

function gauge(normal, reach, smallest, largest) {
  const filled = element("span", reach > 1 ? "red" : reach < normal ? "yellow" : "green");
  const subnormal = element("span", "subnormal");
  filled.style.width = `${100 * Math.min(Math.max(reach, 0.01), 1)}%`;
  subnormal.style.width = `${100 * normal}%`;
  const track = element("span", "track", filled, subnormal);
  track.title = "The largest magnitude, on a log scale between the format's limits. The striped part is subnormal.";
  return element("div", "gauge dim", smallest, track, largest);
}

function histogram(counts) {
  const total = counts.reduce((sum, count) => sum + count);
  const bins = counts.map((count, position) => {
    const bar = element("div", "bar");
    bar.style.height = `${Math.ceil((BAR_PIXELS * count) / Math.max(...counts))}px`;
    const share = count && (count < total / 100 ? "<1%" : `${Math.round((100 * count) / total)}%`);
    return element("div", "bin", element("span", "dim", share), bar, data.bins[position]);
  });
  return element("div", "histogram", ...bins);
}

function links(indices, figure) {
  if (!indices?.length) return null;
  const lines = indices.slice(0, MOST_LINKS).map((index) => {
    const node = data.nodes[index];
    const link = element("button", "", node.name);
    link.dataset.node = index;
    return element("div", "", element("span", `figure ${figure === "total" ? node.colour : ""}`, node[figure]), link);
  });
  return element("div", "", ...lines, more(indices.length - MOST_LINKS));
}

function more(count) {
  return count > 0 && element("div", "dim", `and ${count.toLocaleString("en")} more`);
}

function showMatches() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  tree.hidden = words.length > 0;
  matches.hidden = !tree.hidden;
  if (matches.hidden) return matches.replaceChildren();
  const found = data.nodes.filter((node) => words.every((word) => node.keywords.includes(word)));
  const rows = found.slice(0, MOST_MATCHES).map((node) => {
    const row = rowOf(node, node.name);
    row.dataset.node = node.span[0];
    return row;
  });
  matches.replaceChildren(element("div", "", ...rows, more(found.length - MOST_MATCHES), !found.length && "No match."));
}

function cross(direction) {
  const here = chosen.span[0] - (chosen.children ? 0.5 : 0);
  const ahead = data.crossings.filter((index) => (index - here) * direction > 0);
  go((ahead.length ? ahead : data.crossings).at(direction > 0 ? 0 : -1));
}

data.nodes.forEach((node, index) => {
  node.span = [index, index];
  node.keywords = `${node.name} ${node.op} ${node.module ?? ""}`.toLowerCase();
});
tree.append(treeRow(adopt(data.root)));
if (data.start !== null) go(data.start);

search.addEventListener("input", showMatches);
search.addEventListener("keydown", (event) => event.key === "Enter" && matches.querySelector(".row")?.click());
for (const [id, direction] of [["next", 1], ["previous", -1]]) {
  const button = document.getElementById(id);
  button.disabled = !data.crossings.length;
  button.addEventListener("click", () => cross(direction));
}
document.addEventListener("click", (event) => {
  const link = event.target.closest("[data-node]");
  if (!link) return;
  go(Number(link.dataset.node));
  detail.scrollIntoView({ block: "nearest" });
});
