const COLOURS = ["#1f6fb2", "#d9822b", "#7a4fa3"];
const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [560, 170, 46, 26, 22];
const byId = (id) => document.getElementById(id);
const rows = [...byId("layers").tBodies[0].rows];

function draw(svg, name, attributes, text = "") {
  const shape = document.createElementNS(svg.namespaceURI, name);
  for (const [key, value] of Object.entries(attributes)) shape.setAttribute(key, value);
  shape.textContent = text;
  svg.append(shape);
}

function range(values) {
  const low = values.reduce((a, b) => Math.min(a, b));
  const high = values.reduce((a, b) => Math.max(a, b));
  return [low, high > low ? high : low + 1];
}

// Each of `lines` is the [step, value] pairs of one GEMM.
function chart(svg, title, lines) {
  svg.replaceChildren();
  svg.setAttribute("viewBox", `0 0 ${WIDTH} ${HEIGHT}`);
  const points = lines.flat();
  draw(svg, "text", { x: 0, y: 12 }, points.length ? title : `${title}: not measured`);
  if (!points.length) return;
  const [first, last] = range(points.map(([step]) => step));
  const [low, high] = range(points.map(([, value]) => value));
  const x = (step) => LEFT + ((step - first) / (last - first)) * (WIDTH - LEFT - 8);
  const y = (value) => TOP + ((high - value) / (high - low)) * (HEIGHT - TOP - BOTTOM);
  for (const value of [low, (low + high) / 2, high]) {
    draw(svg, "line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) });
    draw(svg, "text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, +value.toPrecision(3));
  }
  draw(svg, "text", { x: LEFT, y: HEIGHT - 4 }, `step ${first}`);
  draw(svg, "text", { x: WIDTH, y: HEIGHT - 4, "text-anchor": "end" }, last);
  lines.forEach((line, gemm) => {
    if (!line.length) return;
    const [colour, placed] = [COLOURS[gemm], line.map(([step, value]) => [x(step), y(value)])];
    draw(svg, "text", { x: 280 + 92 * gemm, y: 12, fill: colour }, GEMMS[gemm]);
    draw(svg, "polyline", { points: placed.join(" "), stroke: colour });
    for (const [cx, cy] of placed) draw(svg, "circle", { cx, cy, r: 1.6, fill: colour });
  });
}

function worstAtEachStep(layers, column, worse) {
  return GEMMS.map((_, gemm) => {
    const byStep = new Map();
    for (const point of layers.flatMap((layer) => layer[gemm])) {
      byStep.set(point[0], worse(point[column], byStep.get(point[0]) ?? point[column]));
    }
    return [...byStep].sort(([a], [b]) => a - b);
  });
}

// Without an index, all layers.
function select(index) {
  for (const each of [...byId("map").children, ...rows]) {
    each.classList.toggle("selected", each.dataset.layer === index);
  }
  if (!TRENDS.length) return;
  const layers = index ? [TRENDS[index]] : TRENDS;
  byId("subject").textContent = index ? rows[index].cells[0].textContent : "the worst of all layers";
  byId("all").hidden = !index;
  chart(byId("sqnr"), "SQNR, dB", worstAtEachStep(layers, 1, Math.min));
  chart(byId("underflow"), "Underflow, % of an operand", worstAtEachStep(layers, 2, Math.max));
}

function arrange() {
  const wanted = byId("filter").value.toLowerCase();
  const shown = rows.filter((row) => row.textContent.toLowerCase().includes(wanted));
  if (byId("worst-first").checked) shown.sort((a, b) => a.dataset.rank - b.dataset.rank);
  byId("layers").tBodies[0].replaceChildren(...shown);
  byId("shown").textContent = `${shown.length} of ${rows.length}`;
}

function pick(event) {
  const index = event.target.closest("[data-layer]")?.dataset.layer;
  if (!index) return;
  if (!rows[index].isConnected) {
    byId("filter").value = "";
    arrange();
  }
  select(index);
  const box = byId("layers").parentElement;
  if (event.currentTarget.id === "map") box.scrollTop = rows[index].offsetTop - box.clientHeight / 3;
}

byId("map").onclick = byId("layers").onclick = pick;
byId("layers").onkeydown = (event) => void (event.key === "Enter" && pick(event));
byId("filter").oninput = byId("worst-first").onchange = arrange;
byId("all")?.addEventListener("click", () => select());
select();
