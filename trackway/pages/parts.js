"use strict";
// What both pages are built from. Strings only ever become text nodes or attribute values.

const content = JSON.parse(document.getElementById("content").textContent);
const COLOURS = ["#2f7ed8", "#e8710a", "#1e9e55", "#d93a3a", "#8e63ce", "#a5714e", "#d857b0", "#14a5b5"];
const SVG_TAGS = new Set(["svg", "rect", "path", "line", "title"]);

const colour = (index) => COLOURS[index % COLOURS.length];
const whole = (value) => value.toLocaleString("en");
const short = (value) => (value === null ? "not finite" : String(Number(value.toPrecision(4))));

function make(tag, attributes, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== null && value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child !== null && child !== ""));
  return node;
}

function section(id, title, note, ...children) {
  return make("section", { id }, make("h2", {}, title), note && make("p", { class: "note" }, note), ...children);
}

function showPage(subtitle, sections) {
  const links = sections.map((own) => make("a", { href: `#${own.id}` }, own.firstChild.textContent));
  document.body.append(
    make("header", {}, make("h1", {}, content.title), make("p", { class: "note" }, subtitle)),
    make("nav", {}, links),
    make("main", {}, sections),
  );
}

// The first `left` columns are words, and the rest are numbers.
function table([heading, ...rows], left = 1) {
  const row = (tag, cells) =>
    make("tr", {}, cells.map((cell, at) => make(tag, { class: at < left ? null : "number" }, cell)));
  return make("div", { class: "scrolls" }, make("table", {}, row("th", heading), rows.map((cells) => row("td", cells))));
}

function histogram(title, { low, high, counts, outside }) {
  const tallest = Math.max(1, ...counts);
  const slots = Math.max(counts.length, 5);
  const bars = counts.map((count, at) => {
    const height = count && Math.max(2, (100 * count) / tallest); // A rare value stays visible.
    const x = counts.length > 1 ? (at * (slots - 1)) / (counts.length - 1) : 2;
    return make("rect", { x, y: 100 - height, width: 0.9, height }, make("title", {}, whole(count)));
  });
  const ends = counts.length ? [short(low), short(high)] : ["no values", ""];
  return make(
    "figure",
    { class: "histogram" },
    make("figcaption", { title }, title),
    make("svg", { viewBox: `0 0 ${slots} 100`, preserveAspectRatio: "none" }, bars),
    make(
      "div",
      { class: "ends" },
      make("span", {}, ends[0]),
      make("span", { class: "warning" }, outside ? `${whole(outside)} off scale` : ""),
      make("span", {}, ends[1]),
    ),
  );
}

const histograms = (pairs) => make("div", { class: "grid" }, pairs.map((pair) => histogram(...pair)));
