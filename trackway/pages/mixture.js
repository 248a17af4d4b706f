// The page of a mixture.

const { tables, shown } = content.rows;
const datasetColour = (name) => colour(content.datasets.findIndex(([own]) => own === name));

function shareBar(title, parts) {
  const segments = parts.map(([name, share, label]) =>
    make("div", { style: `flex: ${share}; background: ${datasetColour(name)}`, title: `${name}: ${label}` }, `${name} ${label}`),
  );
  return make("figure", {}, make("figcaption", {}, title), make("div", { class: "bar" }, segments));
}

// Blue below zero and red above, so that a wrong scale shows at a glance.
function valueTable([name, columns], rows, masked) {
  const isMasked = new Set(masked);
  const cell = (value, place) => {
    const tint = `background: rgb(${value < 0 ? "47 126 216" : "217 58 58"} / ${Math.min(0.7, Math.abs(value) / 5)})`;
    const look = isMasked.has(place) ? { class: "number masked" } : { class: "number", style: tint };
    return make("td", { ...look, title: value }, short(value));
  };
  const heading = make("tr", {}, columns.map((column) => make("th", { class: "number" }, column)));
  const body = rows.map((row, at) => make("tr", {}, row.map((value, column) => cell(value, at * row.length + column))));
  return make(
    "figure",
    { "data-key": name },
    make("figcaption", {}, name),
    make("div", { class: "scrolls" }, make("table", { class: "values" }, heading, body)),
  );
}

function cameras(row) {
  const figures = row.cameras.map(([name, frames, isPresent]) =>
    make("figure", { "data-key": name }, make("figcaption", {}, isPresent ? name : `${name} (masked)`), frames.map((src) => make("img", { src, alt: name }))),
  );
  return make("div", { class: "frames" }, figures);
}

const detail = make("div", { id: "row" });
const cards = shown.map((row) => {
  const first = row.cameras.find(([, , isPresent]) => isPresent)?.[1].at(-1);
  return make(
    "button",
    { class: "card", style: `border-color: ${datasetColour(row.dataset)}`, title: row.dataset, onclick: () => open(row) },
    first ? make("img", { src: first, alt: "" }) : null,
    String(row.row),
  );
});

function open(row) {
  cards.forEach((card, at) => card.setAttribute("aria-pressed", shown[at] === row));
  detail.replaceChildren(
    make("h3", {}, `Row ${row.row}: ${row.dataset}, episode ${row.episode}, step ${row.step}`),
    ...row.scalars.map(([name, text]) => make("p", { "data-key": name }, make("span", { class: "note" }, `${name} `), text)),
    cameras(row),
    ...tables.map((own, at) => valueTable(own, row.values[at], row.masked[at])),
  );
}

open(shown[0]);
const count = shown.length < content.size ? `${shown.length} of its ${content.size} rows` : `all ${content.size} rows`;
showPage("A mixture, and one batch as the model gets it", [
  section(
    "shares",
    "Shares",
    "",
    shareBar("Over a run", content.datasets.map(([name, share]) => [name, share, `${(100 * share).toFixed(1)}%`])),
    shareBar("In this batch", content.datasets.map(([name, , rows]) => [name, rows, `${rows} rows`])),
    table(content.table),
  ),
  section(
    "batch",
    "Batch",
    `Step ${content.step}, ${count}, normalised and augmented. Struck-out values are masked. Time runs down a table, and along the frames.`,
    make("div", { class: "cards" }, cards),
    detail,
  ),
  section("values", "Values", "Over the whole batch, without masked values.", histograms(content.histograms)),
  section("fields", "Fields", "", table([["dataset", "field", "stored as", "normalisation"], ...content.fields], 4), table([["array", "type"], ...content.arrays], 2)),
]);
