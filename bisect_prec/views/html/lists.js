// The flat lists beside the tree: shares, grids, probes and the matches of a search.

const PAGE_ROWS = 100;
const itemOf = (entry) => ("node" in entry ? data.nodes[entry.node] : modulesByName.get(entry.module));
const placeOf = (item) => (item.module && !item.name.includes(item.module) ? item.module : "");
const fullName = (entry) => nameOf(itemOf(entry), itemOf(entry).name, placeOf(itemOf(entry)));

// A column is [title, text of an entry, class of an entry]. It sorts if the entries have a size of that title.
function makeList(id, { title, name = fullName, columns, order = null, above = [] }) {
  const [heads, rows] = [element("div", "row heads"), element("div", "rows")];
  let [entries, sorted, direction] = [[], [], 1];

  function head(className, key, sorts) {
    if (!sorts) return explained(element("span", className, key), key);
    const onClick = () => {
      [order, direction] = [key, key === order ? -direction : 1];
      show(entries);
      heads.querySelector("[aria-pressed]").focus({ preventScroll: true });
    };
    const made = button(className, onClick, key === order && (direction > 0 ? "↓" : "↑"), key);
    if (key === order) made.ariaPressed = "true";
    return explained(made, key);
  }

  function compare(first, second) {
    const [a, b] = [first, second].map((entry) => (order === title ? -itemOf(entry).span[0] : entry.sizes[order]));
    if (a === null || b === null) return (a === null) - (b === null);
    return direction * (Number(b) - Number(a) || 0);
  }

  function rowOf(entry) {
    const cells = columns.map(([key, text, style]) => element("span", `figure ${key} ${style?.(entry) ?? ""}`, text(entry)));
    const open = () => {
      go(itemOf(entry));
      showDetail();
    };
    return Object.assign(button("row", open, name(entry), ...cells), { item: itemOf(entry) });
  }

  function showMore() {
    rows.querySelector(".more")?.remove();
    rows.append(...sorted.slice(rows.children.length, rows.children.length + PAGE_ROWS).map(rowOf));
    const rest = sorted.length - rows.children.length;
    if (rest) rows.append(button("more", (event) => moveOn(event.target.previousSibling), `Show more (${counted(rest)} left)`));
    mark(chosen);
  }

  function show(given) {
    entries = given;
    sorted = order ? [...entries].sort(compare) : entries;
    const sizes = entries[0]?.sizes;
    const figures = columns.map(([key]) => head(`figure ${key}`, key, sizes && key in sizes));
    heads.replaceChildren(head("name", title, sizes), ...figures);
    rows.replaceChildren();
    rows.scrollTop = 0;
    showMore();
    if (!entries.length) rows.append(element("p", "dim", "Nothing is listed."));
  }

  // The list is one tab stop, and the arrow keys move within it. Several rows may lead to one node.
  function mark(item) {
    const all = [...rows.querySelectorAll(".row")];
    const stop = [document.activeElement, ...all].find((row) => rows.contains(row) && item && row.item === item) ?? all[0];
    for (const row of all) {
      row.ariaCurrent = item && row.item === item ? "true" : null;
      row.tabIndex = row === stop ? 0 : -1;
    }
  }

  function select(item, isCentred) {
    const place = panel.hidden ? -1 : sorted.findIndex((entry) => itemOf(entry) === item);
    while (place >= rows.querySelectorAll(".row").length) showMore();
    mark(item);
    if (place >= 0) keepInSight(rows.querySelector("[tabindex='0']"), isCentred);
  }

  function move(row) {
    if (!row?.item) return;
    row.focus({ preventScroll: true });
    step(row.item);
  }

  function moveOn(row) {
    if (row.nextSibling?.matches(".more")) showMore();
    move(row.nextSibling);
  }

  rows.addEventListener("keydown", (event) => {
    const act = {
      ArrowDown: () => moveOn(event.target),
      ArrowUp: () => move(event.target.previousSibling),
      Home: () => move(rows.firstChild),
    }[event.key];
    if (!act) return;
    event.preventDefault();
    act();
  });

  const panel = Object.assign(element("div", "panel", ...above, heads, rows), { id });
  return { panel, show, select, enter: () => move(rows.firstChild) };
}

const shareColumn = ["share", (entry) => itemOf(entry).share];
const errorColumn = ["error", (entry) => itemOf(entry).error, (entry) => itemOf(entry).colour];

function sharesList() {
  const choices = ["nodes", "modules"].map((kind) => button("choice", () => choose(kind), kind));
  const about = element("p", "dim", data.shares.about, ...(data.shares.modules.length ? [" List ", choices[0], " or ", choices[1], "."] : []));
  const columns = [shareColumn, errorColumn, ["effect", (entry) => entry.effect], ["from", (entry) => entry.basis, () => "dim"]];
  const list = makeList("shares", { title: "name", columns, order: data.shares.order, above: [about] });
  function choose(kind) {
    for (const choice of choices) choice.ariaPressed = String(choice.textContent === kind);
    list.show(data.shares[kind]);
  }
  choose("nodes");
  return list;
}

function gridsList() {
  const list = makeList("grids", {
    title: "tensor",
    name: (grid) => element("span", "name", ...breakable(grid.tensor), element("span", "below dim", grid.about)),
    columns: ["error", "clipped", "step", "from"].map((key) => [key, (grid) => grid[key]]),
    order: "error",
    above: [element("p", "dim", "The error that quantising alone gives each tensor, and where most of it comes from. A weight that is stored as integers is listed only with --reference, which has its true values.")],
  });
  list.show(data.grids);
  return list;
}

function probesList() {
  const list = makeList("probes", {
    title: "up to",
    name: (probe) => nameOf(itemOf(probe), itemOf(probe).name, probe.result),
    columns: [["place", (probe) => counted(probe.node)], ["verdict", (probe) => probe.verdict, (probe) => probe.verdict]],
    above: [element("p", "dim", data.probes.about)],
  });
  list.show(data.probes.rows);
  return list;
}

const matchesList = () => makeList("matches", { title: "name", columns: [...(data.hasShares ? [shareColumn] : []), errorColumn] });

// In the order of Links.search: that very name, the node that makes that tensor, and then the rest.
function matchesOf(query) {
  const words = query.toLowerCase().split(/\s+/);
  const distance = ({ name, tensor }) =>
    [name === query, tensor === query, name.toLowerCase() === query.toLowerCase(), name.includes(query), true].indexOf(true);
  const found = data.nodes.filter((node) => words.every((word) => node.keywords?.includes(word)));
  return found.sort((a, b) => distance(a) - distance(b));
}
