// The error along the graph. It is drawn in pixels, for the width at hand, so that its labels keep their size.

const chart = (() => {
  const svg = byId("chart");
  const { limit, limitText, powers, ticks } = data.chart;
  const errors = data.chart.errors.map((error) => (error === null ? null : Number(error)));
  const [LEFT, RIGHT, LANE, FOOT, LEAST_BAR, LEAST_TICK_GAP] = [62, 8, 16, 44, 2, 14];
  const findings = [
    ...(data.crossing === null ? [] : [[data.crossing, "△", "yellow"]]),
    ...data.faults.map((index) => [index, "◆", "fault red"]),
    ...(data.culprit === null ? [] : [[data.culprit, "▼", "culprit red"]]),
  ];
  const hasInfinity = errors.includes(Infinity);
  const isMeasured = errors.some((error) => error !== null);
  let width, top, foot, selected, pointer;

  const xOf = (place) => LEFT + (width * place) / errors.length;
  function yOf(error) {
    const level = (Math.log10(error) - powers[0]) / (powers.length - 1);
    return foot - (foot - top) * Math.min(Math.max(level, 0), 1);
  }

  function shape(tag, className, attributes, text = "") {
    const made = document.createElementNS(svg.namespaceURI, tag);
    for (const [name, value] of Object.entries({ class: className, ...attributes })) made.setAttribute(name, value);
    made.textContent = text;
    return svg.appendChild(made);
  }

  const sideLabel = (y, text, kind = "") => shape("text", `dim ${kind}`, { x: LEFT - 6, y: y + 4, "text-anchor": "end" }, text);
  const rule = (y, kind) => shape("line", kind, { x1: LEFT, x2: LEFT + width, y1: y, y2: y });

  function columns() {
    const count = Math.max(Math.min(errors.length, Math.floor(width / LEAST_BAR)), 1);
    const startOf = (column) => Math.floor((column * errors.length) / count);
    return Array.from({ length: count }, (_, column) => [startOf(column), startOf(column + 1)]);
  }

  function drawBars() {
    for (const [start, stop] of columns()) {
      const known = errors.slice(start, stop).filter((error) => error !== null);
      const worst = Math.max(0, ...known.filter(Number.isFinite));
      const box = { x: xOf(start), width: xOf(stop) - xOf(start) };
      if (!known.length) shape("rect", "unknown", { ...box, y: top, height: foot - top });
      if (known.includes(Infinity)) shape("rect", "infinite", { ...box, y: top - LANE - 4, height: 8 });
      // A gap would read as no error.
      if (known.includes(Infinity) && !worst) shape("rect", "beyond", { ...box, y: top - LANE, height: foot - top + LANE });
      if (!worst) continue;
      const y = Math.min(yOf(worst), foot - 1);
      const colour = worst > limit ? "red" : worst > limit / 4 ? "yellow" : "green";
      shape("rect", `level ${colour}`, { ...box, y, height: foot - y });
    }
  }

  function drawAxes() {
    const every = Math.ceil((LEAST_TICK_GAP * (powers.length - 1)) / (foot - top));
    for (const power of powers.filter((power) => power % every === 0)) {
      rule(yOf(10 ** power), "rule");
      sideLabel(yOf(10 ** power), ticks[power]);
    }
    rule(yOf(limit), "limit");
    rule(foot, "axis");
    if (hasInfinity) sideLabel(top - LANE, "∞, NaN");
    const least = Math.max((errors.length * 70) / width, 1);
    const step = [1, 2, 5, 10].map((each) => each * 10 ** Math.floor(Math.log10(least))).find((each) => each >= least);
    for (let place = 0; place < errors.length && xOf(place + 0.5) < LEFT + width - 10; place += step) {
      const x = xOf(place + 0.5);
      shape("line", "axis", { x1: x, x2: x, y1: foot, y2: foot + 4 });
      shape("text", "dim tick", { x, y: foot + 26, "text-anchor": "middle" }, counted(place));
    }
    shape("text", "dim", { x: LEFT + width / 2, y: foot + 41, "text-anchor": "middle" }, "nodes, in graph order");
  }

  function drawFindings() {
    if (findings.length) sideLabel(8, data.faults.length ? "faults" : "found");
    for (const [index, marker, kind] of findings) {
      const made = shape("text", `marker ${kind}`, { x: xOf(index + 0.5), y: 13, "text-anchor": "middle" }, marker);
      made.addEventListener("click", (event) => {
        event.stopPropagation();
        go(data.nodes[index]);
      });
    }
  }

  function draw() {
    const box = svg.getBoundingClientRect();
    width = Math.max(box.width - LEFT - RIGHT, 1);
    [top, foot] = [8 + (findings.length ? LANE : 0) + (hasInfinity ? LANE : 0), box.height - FOOT];
    svg.replaceChildren();
    drawBars();
    drawAxes();
    drawFindings();
    pointer = shape("path", "", { id: "cursor" });
    if (selected) select(selected);
  }

  // Under the axis, where it cannot be taken for an error: a pointer for a node, a bracket for a module.
  function select(item) {
    selected = item;
    if (!pointer) return;
    const [from, to, y] = [xOf(item.span[0]), xOf(item.span[1] + 1), foot + 2];
    const bracket = item.children ? `M${from},${y}v12H${to}v-12h-1v9H${from + 1}v-9z` : "";
    pointer.setAttribute("d", `${bracket}M${(from + to) / 2},${y}l6,11h-12z`);
    byId("selection").textContent = `▲ ${item.name || item.label}`;
  }

  function nodeAt(event) {
    const box = svg.getBoundingClientRect();
    const [x, isInLane] = [event.clientX - box.left, event.clientY - box.top < top];
    const [start, stop] = columns().find(([, end]) => xOf(end) > x) ?? columns().at(-1);
    const sizes = errors.slice(start, stop).map((error) => (error === Infinity && !isInLane ? 0 : (error ?? -1)));
    return data.nodes[start + sizes.indexOf(Math.max(...sizes))];
  }

  function drawLegend() {
    const keys = [
      ["green", "■", "small"],
      ["yellow", "■", "near the limit"],
      ["red", "■", "over it"],
      ["", "╌", `limit, ${limitText}`],
      hasInfinity && ["infinite", "■", "infinite or NaN"],
      errors.includes(null) && ["unknown", "■", "not measured"],
      data.culprit !== null && ["red", "▼", data.culpritWord],
      data.faults.length > 1 && ["red", "◆", "fault"],
      data.crossing !== null && ["yellow", "△", "first crossing"],
      ["accent", "▲", "selected"],
    ];
    const key = ([colour, sign, text]) => element("span", "", element("b", colour, sign), ` ${text}`);
    byId("legend").append(...keys.filter(Boolean).map(key));
  }

  if (isMeasured) {
    draw();
    drawLegend();
    new ResizeObserver(draw).observe(svg);
    svg.addEventListener("click", (event) => go(nodeAt(event)));
  } else {
    svg.replaceWith(element("p", "dim", data.chart.ifEmpty));
  }
  return { select };
})();
