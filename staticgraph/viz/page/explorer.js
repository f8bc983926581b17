"use strict";
// The tables are made by tables.py. Text reaches the page only through `make`, as text nodes.

const MAX_LINKS = 40;
const $ = (id) => document.getElementById(id);
const tables = JSON.parse($("data").textContent);
const [nodes, values, panes, boxes] = ["nodes", "values", "panes", "boxes"].map((name) => rowsOf(tables[name]));
const state = { pane: panes[0], node: null, found: new Set(), zoom: 1, history: [] };

function rowsOf(columns) {
  const rows = [];
  for (const [name, { cells, picks }] of Object.entries(columns)) {
    (picks ? picks.map((pick) => cells[pick]) : cells).forEach((cell, i) => ((rows[i] ??= {})[name] = cell));
  }
  return rows;
}

// Numbers become references, and each link gets its reverse.
for (const pane of panes) Object.assign(pane, { parent: panes[pane.parent], boxes: [], count: 0, seconds: 0 });
for (const node of nodes) Object.assign(node, { outputs: [], gradients: [] });
for (const value of values) Object.assign(value, { node: nodes[value.node], users: new Set(), gradients: [] });
for (const value of values) {
  value.node.outputs.push(value);
  value.gradientOf = values[value.gradientOf];
  value.gradientOf?.gradients.push(value);
}
for (const box of boxes) {
  Object.assign(box, { pane: panes[box.pane], opens: panes[box.opens], node: nodes[box.node] });
  box.pane.boxes.push(box);
  if (!box.isPort) (box.opens ?? box.node).box = box;
}
for (const node of nodes) {
  node.operands = node.operands.map((operand) => (typeof operand === "number" ? values[operand] : operand));
  for (const operand of node.operands) operand.users?.add(node);
  node.forward = node.forward.map((number) => nodes[number]);
  for (const forward of node.forward) forward.gradients.push(node);
  for (const pane of trailOf(node.box.pane)) {
    pane.count += node.kind === "op" || node.kind === "kernel";
    pane.seconds += node.seconds;
  }
}
const totalSeconds = nodes.reduce((total, node) => total + node.seconds, 0);

function trailOf(pane) {
  return pane ? [...trailOf(pane.parent), pane] : [];
}

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children.flat().filter(Boolean));
  return element;
}

function button(className, onclick, ...children) {
  return Object.assign(make("button", className, ...children), { onclick });
}

const share = (seconds) => `${((100 * seconds) / totalSeconds).toFixed(1)}%`;
const isDeclared = (node) => ["data", "parameter", "state"].includes(node.kind);
const colourOf = (node) => (isDeclared(node) ? node.kind : node.box.pane.role);
const secondsOf = (box) => (box.isPort ? 0 : (box.opens ?? box.node).seconds);
const shownPanes = () => panes.filter((pane) => pane.view === state.pane.view);

// Moving about

function go(pane, node = null) {
  const isElsewhere = pane.view !== state.pane.view;
  if (isElsewhere || node !== state.node) state.history.push([state.pane, state.node]);
  const left = state.pane;
  Object.assign(state, { pane, node });
  show(isElsewhere, node?.box ?? trailOf(left).find((inner) => inner.parent?.view === pane.view)?.box);
}

const select = (node) => go(node.box.pane, node);

function back() {
  go(...state.history.pop());
  state.history.pop();
  $("back").disabled = !state.history.length;
}

function show(isNewView, focus) {
  const main = $("panes").parentElement;
  $("back").disabled = !state.history.length;
  $("trail").replaceChildren(...trailOf(state.pane).map((pane) => button("", () => go(pane), pane.title)));
  drawPanes();
  if (isNewView) {
    zoom(1);
    zoom(Math.max(0.6, Math.min(1, main.clientWidth / ($("panes").offsetWidth + 1))));
    state.pane.element.scrollIntoView({ block: "nearest", inline: "nearest" });
    main.scrollTop = 0;
  }
  focus?.element.scrollIntoView({ block: isNewView ? "center" : "nearest", inline: "nearest" });
  $("panel").replaceChildren(...(state.node ? aboutNode(state.node) : aboutView()).flat().filter(Boolean));
}

function zoom(factor) {
  $("panes").style.zoom = state.zoom = Math.min(2, Math.max(0.2, factor));
}

// The picture

function drawPanes() {
  const shown = shownPanes();
  const hottest = $("heat").firstChild.checked ? Math.max(0, ...shown.flatMap((pane) => pane.boxes.map(secondsOf))) : 0;
  $("panes").replaceChildren(...shown.map((pane) => (pane.element = drawPane(pane, hottest))));
}

function drawPane(pane, hottest) {
  const svgElement = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const svg = svgElement("svg");
  const canvas = make("div", "canvas", svg);
  Object.assign(canvas.style, { width: `${pane.layout.size[0]}px`, height: `${pane.layout.size[1]}px` });
  Object.assign(svg.style, { width: "100%", height: "100%" });
  const edges = pane.layout.edges.map(([source, target, isCarry, path]) => {
    const element = svg.appendChild(svgElement("path"));
    element.setAttribute("d", path);
    element.setAttribute("class", isCarry ? "edge carry" : "edge");
    return { element, ends: [pane.boxes[source], pane.boxes[target]] };
  });
  const light = (box) => edges.forEach(({ element, ends }) => element.classList.toggle("lit", ends.includes(box)));
  pane.boxes.forEach((box, i) => {
    const [left, top, width, height] = pane.layout.boxes[i].map((length) => `${length}px`);
    box.element = canvas.appendChild(drawBox(box, hottest));
    Object.assign(box.element.style, { left, top, width, height });
    Object.assign(box.element, { onmouseenter: () => light(box), onmouseleave: () => light(state.node?.box) });
  });
  light(state.node?.box);
  const time = totalSeconds ? ` · ${share(pane.seconds)} of the time` : "";
  const size = `${pane.count.toLocaleString("en")} ${nodes[0].kind === "kernel" ? "kernel" : "op"}${pane.count === 1 ? "" : "s"}`;
  const note = pane.isThinned && make("p", "", "Edges that only skip ahead are left out");
  return make("section", "pane", make("h2", "", pane.heading, make("small", "", size + time)), canvas, note);
}

function drawBox(box, hottest) {
  const { node, opens, isPort } = box;
  const isTimed = hottest > 0 && !isPort && !(node && isDeclared(node));
  const element = button(
    `box ${node ? colourOf(node) : opens.role}`,
    () => (opens ? go(opens) : select(node)),
    isTimed && secondsOf(box) > 0 && make("em", "", share(secondsOf(box))),
    make("b", "", box.title),
    box.lines.map((line) => make("span", "", line)),
  );
  const heat = isTimed ? secondsOf(box) / hottest : 0;
  const flags = {
    folded: opens, port: isPort, argument: node?.kind === "argument", timed: isTimed,
    selected: node && !isPort && node === state.node, found: state.found.has(box),
  };
  element.classList.add(...Object.keys(flags).filter((flag) => flags[flag]));
  element.style.setProperty("--heat", heat);
  element.title = [box.title, ...box.lines].join("\n");
  return element;
}

// The panel

function placeOf(node) {
  const { pane } = node.box;
  const layers = trailOf(pane).slice(1).map((inner) => inner.title);
  const isOnlyOpOfLayer = !isDeclared(node) && !node.box.title.startsWith(node.type);
  return [pane.heading, ...layers, ...(isOnlyOpOfLayer ? [node.box.title] : [])].join(" › ");
}

function link(node, note = "") {
  const title = isDeclared(node) ? node.box.title : node.type;
  const label = [make("b", "", title), " ", make("span", "type", note), make("small", "", placeOf(node))];
  return button(`link ${colourOf(node)}`, () => select(node), label);
}

const valueLink = (value) => link(value.node, value.type);

function section(title, items, draw) {
  const more = items.length > MAX_LINKS && make("p", "", make("small", "", `and ${items.length - MAX_LINKS} more`));
  return items.length ? [make("h3", "", title), ...items.slice(0, MAX_LINKS).map((item) => draw(item)), more] : [];
}

function aboutNode(node) {
  const gradients = node.outputs.flatMap((value) => value.gradients);
  const differentiated = node.outputs.map((value) => value.gradientOf).filter(Boolean);
  const users = new Set(node.outputs.flatMap((value) => [...value.users]));
  return [
    make("h2", "", isDeclared(node) ? `${node.kind} ${node.box.title}` : node.type),
    make("p", "", make("small", "", placeOf(node))),
    node.partOf && make("p", "", `Part of ${node.partOf}`),
    node.seconds > 0 && make("p", "", `${share(node.seconds)} of the time, ${(node.seconds * 1e6).toFixed(1)} µs a run`),
    section("Line", node.lines, ([place, code]) => make("p", "", place, code && make("code", "", code))),
    section("Attrs", node.attrs, ([name, text]) => make("p", "", `${name} `, make("span", "type", text))),
    section("Results", node.outputs, ({ scope, name, type }) =>
      make("p", "value", make("small", "", scope), make("b", "", name), " ", make("span", "type", type))),
    section("Inputs", node.operands, (x) => (x.node ? valueLink(x) : make("p", "type", x))),
    section("Users", [...users], link),
    section("Gradient of the result", gradients, valueLink),
    section("Ops of its gradient", node.gradients, link),
    section("The result is the gradient of", differentiated, valueLink),
    section("Forward op", node.forward, link),
  ];
}

function aboutView() {
  const shown = new Set(shownPanes());
  const inside = nodes.filter((node) => trailOf(node.box.pane).some((pane) => shown.has(pane)));
  const slowest = inside.filter((node) => node.seconds > 0).sort((a, b) => b.seconds - a.seconds);
  const lines = new Map(inside.flatMap((node) => node.lines));
  const lineLink = ([place, code]) =>
    button("link data", () => search(($("search").value = place)), make("b", "", place), make("small", "", code));
  return [
    make("h2", "", state.pane.title),
    make("p", "", make("small", "", "Click a box with ▸ to open it, and any other to see its types, line and links. "
      + "Esc goes up a level, and / searches.")),
    section("Slowest", slowest.slice(0, 8), (node) => link(node, share(node.seconds))),
    section("Lines", [...lines].sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true })), lineLink),
  ];
}

// Searching

function textOf(node) {
  const names = node.outputs.map((value) => value.scope + value.name);
  const place = placeOf(node);
  const dotted = place.replaceAll(" › ", ".").replace(/(?<=\d): \w+| #\d+/g, ""); // as the keys of a state_dict are
  return (node.text ??= [node.type, node.partOf, ...names, place, dotted, ...node.lines.flat()].join("\n").toLowerCase());
}

function search(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  // train.py:8 is not train.py:80, and blocks.1 is not blocks.10.
  const patterns = words.map((word) => RegExp(word.replace(/\W/g, "\\$&") + (/\d$/.test(word) ? "(?!\\d)" : "")));
  const matches = words.length ? nodes.filter((node) => patterns.every((p) => p.test(node.text ?? textOf(node)))) : [];
  const rank = (node) => {
    const names = [node.type, ...node.outputs.flatMap((value) => [value.name, value.scope + value.name])];
    return names.some((name) => name.toLowerCase() === words.join(" ")) ? 0 : 1;
  };
  matches.sort((a, b) => rank(a) - rank(b));
  state.found = new Set(matches.flatMap((node) => [node.box, ...trailOf(node.box.pane).map((pane) => pane.box)]));
  if (!words.length) return show(false);
  drawPanes();
  const title = `${matches.length.toLocaleString("en")} ${matches.length === 1 ? "match" : "matches"}`;
  const links = section(title, matches, (node) => link(node, isDeclared(node) ? node.outputs[0].type : node.outputs[0]?.name)).filter(Boolean);
  $("panel").replaceChildren(...(matches.length ? links : [make("h3", "", "No match")]));
}

$("back").onclick = back;
$("smaller").onclick = () => zoom(state.zoom / 1.25);
$("larger").onclick = () => zoom(state.zoom * 1.25);
Object.assign($("heat"), { hidden: !totalSeconds, onchange: drawPanes });
$("search").oninput = $("search").onfocus = () => search($("search").value);
document.onkeydown = (event) => {
  if (event.target === $("search")) {
    if (event.key === "Enter") $("panel").querySelector(".link")?.click();
  } else if (event.key === "/") {
    event.preventDefault();
    $("search").select();
  } else if (event.key === "Escape") {
    go(state.node ? state.pane : (state.pane.parent ?? state.pane));
  }
};
if (panes.length) show(true);
else $("panel").append(make("h2", "", "The program is empty"));
