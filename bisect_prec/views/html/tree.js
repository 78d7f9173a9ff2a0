// The tree of modules. A row is made when it is first shown.

const tree = (() => {
  const rows = element("div", "rows");
  rows.id = "tree";
  rows.role = "tree";
  let current;

  function strip(item) {
    const cells = (item.strip ?? []).map(([eighths, colour]) => {
      const cell = element("i", colour);
      cell.style.height = `${eighths * 12.5}%`;
      return cell;
    });
    return element("span", "strip", ...cells);
  }

  function rowOf(item) {
    const error = element("span", `figure ${item.colour}`, item.error);
    const figures = data.hasShares
      ? [element("span", "figure share", item.share), bar(item.part), error]
      : [error, element("span", "figure", item.local)];
    item.row = element("div", "row", nameOf(item, item.label), ...figures, strip(item));
    Object.assign(item.row, { role: "treeitem", tabIndex: -1, title: item.name, item });
    if (item.children) item.row.ariaExpanded = "false";
    item.row.addEventListener("click", () => {
      if (item.children) setOpen(item, !isOpen(item));
      step(item);
      if (!item.children) showDetail();
    });
    return item.row;
  }

  const isOpen = (item) => item.row.ariaExpanded === "true";

  function setOpen(module, open) {
    if (!module.body) {
      module.body = element("div", "children");
      module.body.role = "group";
      for (const child of module.children) module.body.append(rowOf(child));
      module.row.after(module.body);
    }
    module.body.hidden = !open;
    module.row.ariaExpanded = String(open);
  }

  function openPathTo(item) {
    if (!item.parent) return;
    openPathTo(item.parent);
    setOpen(item.parent, true);
  }

  function select(item, isCentred) {
    openPathTo(item);
    if (current) Object.assign(current.row, { ariaCurrent: null, tabIndex: -1 });
    Object.assign(item.row, { ariaCurrent: "true", tabIndex: 0 });
    current = item;
    keepInSight(item.row, isCentred);
  }

  const focus = () => current?.row.focus({ preventScroll: true });

  rows.addEventListener("keydown", (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const shown = [...rows.querySelectorAll(".row")].filter((row) => row.offsetParent).map((row) => row.item);
    const here = shown.indexOf(current);
    const toggle = () => void (current.children && setOpen(current, !isOpen(current)));
    const move = {
      ArrowDown: () => shown[here + 1],
      ArrowUp: () => shown[here - 1],
      ArrowRight: () => (isOpen(current) ? current.children[0] : toggle()),
      ArrowLeft: () => (isOpen(current) ? toggle() : current.parent),
      Home: () => shown[0],
      End: () => shown.at(-1),
      Enter: () => (current.children ? toggle() : showDetail()),
      " ": toggle,
    }[event.key];
    if (!move) return;
    event.preventDefault();
    step(move() ?? current);
    focus();
  });

  const head = (term) => explained(element("span", "figure", term), term);
  const heads = data.hasShares ? [head("share"), element("span", "bar"), head("error")] : [head("error"), head("local")];
  const title = element("span", "name", data.treeTitle);
  rows.append(rowOf(data.root));
  const panel = element("div", "panel", element("div", "row heads", title, ...heads, element("span", "strip")), rows);
  return { panel, select, focus };
})();
