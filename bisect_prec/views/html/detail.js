// All that is known of one node or module.

const MOST_LINKS = 12;

function detailOf(item) {
  const place = placeOf(item) && ` in ${item.module}`;
  const title = element("h3", "", item.name || item.label, item.op && element("span", "dim", ` ${item.op}${place}`));
  const facts = [
    ...(item.facts ?? []),
    ["", item.gauge && gauge(...item.gauge)],
    ["ULPs", item.ulps?.some(Boolean) && histogram(item)],
    ["reads", links(item.reads, "error")],
    ["feeds", links(item.feeds, "error")],
    ["adds most", links(item.adds, data.hasShares ? "share" : "local")],
  ].filter(([, content]) => content);
  const term = (label) => explained(element("dt", "", label), label);
  return [title, element("dl", "", ...facts.flatMap(([label, content]) => [term(label), element("dd", "", content)]))];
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

// One line for each bin that holds anything, so that it reads at any width.
function histogram({ ulps, format, sampled }) {
  const total = ulps.reduce((sum, count) => sum + count);
  const bins = ulps.map((count, position) => {
    const share = count < total / 100 ? "<1%" : `${Math.round((100 * count) / total)}%`;
    const cells = [element("span", "", data.bins[position]), bar(count / Math.max(...ulps)), element("span", "dim", share)];
    return count && element("div", `bin ${position === data.bins.length - 1 ? "red" : ""}`, ...cells);
  });
  const caption = `Errors in ${format ?? ""} ULPs${sampled ? ", of a sample and the worst element" : ""}`;
  return element("div", "histogram", element("div", "dim", caption), ...bins);
}

function links(indices, figure) {
  if (!indices?.length) return null;
  const lines = indices.slice(0, MOST_LINKS).map((index) => {
    const node = data.nodes[index];
    const link = button("", () => go(node), ...breakable(node.name), markOf(node));
    return element("div", "link", element("span", `figure ${figure === "error" ? node.colour : ""}`, node[figure]), link);
  });
  const rest = indices.length - MOST_LINKS;
  return element("div", "", ...lines, rest > 0 && element("div", "dim", `and ${counted(rest)} more`));
}
