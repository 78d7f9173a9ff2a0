"use strict";
// The report's nodes and modules, and the pieces that show one. Text from the model only ever becomes text nodes.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const nodesByName = new Map(data.nodes.map((node) => [node.name, node]));
const modulesByName = new Map();
const counted = (count) => count.toLocaleString("en");

function adopt(module) {
  modulesByName.set(module.name, module);
  module.children = module.children.map((child) => (typeof child === "number" ? data.nodes[child] : adopt(child)));
  for (const child of module.children) child.parent = module;
  return module;
}

data.nodes.forEach((node, index) => (node.span = [index, index]));
adopt(data.root);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

function button(className, onClick, ...children) {
  const made = element("button", className, ...children);
  made.addEventListener("click", onClick);
  return made;
}

function explained(made, term) {
  if (Object.hasOwn(data.terms, term)) made.title = data.terms[term];
  return made;
}

// A long name wraps after a slash or an underscore. Cut short, it would look like its neighbours.
function breakable(name) {
  return name.split(/(?<=[/_])/).flatMap((part) => [part, document.createElement("wbr")]);
}

function markOf(item) {
  if (!item.mark) return null;
  return element("span", `mark ${/^(culprit|fault)/.test(item.mark) ? "red" : "yellow"}`, `◀ ${item.mark}`);
}

function nameOf(item, label, below) {
  const repeatsOp = item.children || label.toLowerCase().includes(item.op.toLowerCase());
  const aside = item.children ? ` (${counted(item.count)})` : !repeatsOp && ` ${item.op}`;
  const hides = item.hides && element("span", "mark hides red", `◁ ${item.hides}`);
  const parts = [...breakable(label), aside && element("span", "dim", aside), markOf(item), hides];
  return element("span", "name", ...parts, below && element("span", "below dim", ...breakable(below)));
}

function bar(part) {
  const filled = element("span", "");
  filled.style.width = `${100 * Math.min(part ?? 0, 1)}%`;
  return element("span", "bar", filled);
}

// Scrolls the list alone: scrollIntoView would move the page too.
function keepInSight(row, isCentred) {
  const list = row.closest(".rows");
  const [top, room] = [row.offsetTop, list.clientHeight - row.offsetHeight];
  if (top >= list.scrollTop && top <= list.scrollTop + room) return;
  list.scrollTop = isCentred ? top - room / 2 : top < list.scrollTop ? top : top - room;
}

// The page's scroll-padding keeps it from under the sticky chart.
const showOnPage = (part) => part?.scrollIntoView({ block: "nearest" });
