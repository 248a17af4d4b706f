// Plots of the numeric fields. plotly.js draws the lines and the axes, and is given only numbers,
// because it reads markup in any text. The names and the cursor are ordinary elements around it.

import { dataset, get } from "./api.js";
import { button, byId, clamp, element, fill, number, reading, span } from "./dom.js";
import { Track } from "./track.js";

const { lines: MOST_LINES, points: MOST_POINTS, narrow: NARROW } = dataset.limits;
const MARGIN = { l: 52, r: 8, t: 4, b: 22 };
const MOST_DOTS = 50;
const FEWEST_STEPS = 16;
const COLOURS = [
  ...["#3b82f6", "#f97316", "#22a559", "#e5484d", "#a06be0", "#14b8c4"],
  ...["#d4a80b", "#ec6cb5", "#9c6b4e", "#8b95a5", "#84b81c", "#5b5fd6"],
];

// plotly.js holds up the whole page while it starts, so it is loaded once the first step has been painted.
let onStepShown;
const library = new Promise((resolve) => (onStepShown = resolve)).then(painted).then(loadPlotly);

function painted() {
  return new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
}

function loadPlotly() {
  return new Promise((onload, reject) => {
    const onerror = () => reject(new Error("plotly.js did not load. Load this page again."));
    document.head.append(element("script", { src: "/plotly/plotly.min.js", onload, onerror }));
  });
}

export class Plots {
  episode = null;
  steps = [0, 0]; // that are plotted, as [start, stop)
  step = 0;
  #plots;

  constructor(onScrub) {
    this.#plots = dataset.fields.flatMap((field) => {
      // A narrow field is shared out evenly over several plots. A wide one has one, which pages.
      const parts = field.width > NARROW ? 1 : Math.ceil(field.width / MOST_LINES);
      const size = Math.min(Math.ceil(field.width / parts), MOST_LINES);
      const plots = Array.from({ length: parts }, (_, at) => new Plot(this, field, at * size, size, onScrub));
      byId("fields").append(toggle(field, plots));
      return plots;
    });
    if (this.#plots.length) byId("fields").prepend(span("faint", "Plot:"));
    fill(byId("plots"), this.#plots.map(({ node }) => node));
  }

  open(episode) {
    [this.episode, this.step] = [episode, 0];
    this.#span(0, episode.length);
  }

  /** After the episode's edit or findings have changed. */
  update() {
    for (const plot of this.#plots) plot.update();
  }

  point(step) {
    onStepShown();
    this.step = step;
    const [start, stop] = this.steps;
    if (step < start || step >= stop) this.zoom(1);
    else for (const plot of this.#plots) plot.point();
  }

  /** Around the cursor. A factor of 2 shows half as many steps. */
  zoom(factor) {
    const { length } = this.episode;
    const count = Math.min(Math.max(Math.round((this.steps[1] - this.steps[0]) / factor), FEWEST_STEPS), length);
    const start = clamp(this.step - Math.floor(count / 2), 0, length - count);
    this.#span(start, start + count);
  }

  #span(start, stop) {
    this.steps = [start, stop];
    for (const plot of this.#plots) plot.reset();
  }
}

function toggle(field, plots) {
  const show = (isOpen) => {
    chip.ariaPressed = isOpen;
    for (const { node } of plots) node.hidden = !isOpen;
  };
  const chip = button(field.key, () => show(chip.ariaPressed !== "true"), "chip");
  show(field.is_open);
  return chip;
}

/** Some columns of one field. It fetches and draws only while it is in view. */
class Plot {
  #plots;
  #field;
  #first;
  #size;
  #track;
  #canvas = element("div", { className: "lines" });
  #failure = element("div", { className: "failure" });
  #legend = element("div", { className: "legend" });
  #box = {};
  #isInView = false;
  #alone = null; // the one line that is shown, if the user chose one
  #data = null; // what was asked of the server for this episode, these steps and these columns

  constructor(plots, field, first, size, onScrub) {
    [this.#plots, this.#field, this.#first, this.#size] = [plots, field, first, size];
    const track = element("div", { className: "track" });
    track.style.inset = `${MARGIN.t}px ${MARGIN.r}px ${MARGIN.b}px ${MARGIN.l}px`;
    this.#track = new Track(track, onScrub);
    const isPart = size < field.width && field.width <= NARROW;
    const part = isPart && span("faint", ` [${first}–${first + this.#count - 1}]`);
    const title = element("span", { className: "grows clipped" }, element("b", {}, field.key), part);
    const header = element("header", { className: "bar" }, title, field.width > NARROW && this.#pager());
    const chart = element("div", { className: "chart" }, this.#canvas, track, this.#failure);
    this.node = element("section", { className: "plot stale" }, header, chart, this.#legend);
    this.#fillLegend();
    new IntersectionObserver((entries) => {
      this.#isInView = entries.at(-1).isIntersecting;
      if (this.#isInView && !this.#data) this.reset();
      else this.point();
    }).observe(this.node);
    new ResizeObserver((entries) => {
      this.#box = entries.at(-1).contentRect;
      this.#draw();
    }).observe(chart);
  }

  reset() {
    this.node.classList.add("stale");
    fill(this.#failure);
    this.#data = null;
    const { episode, steps } = this.#plots;
    if (!(this.#isInView && episode?.length && !episode.error)) return;
    const data = (this.#data = {});
    this.#request(data, steps, (lines) => {
      data.lines = lines;
      if (steps[1] - steps[0] <= MOST_POINTS) data.exact = { steps, lines };
      library.then(() => data === this.#data && this.#draw()).catch((error) => this.#fail(data, error));
    });
    this.update();
  }

  update() {
    if (this.#data) this.#track.show(this.#plots.episode, this.#plots.steps);
    this.point();
  }

  /** Moves the cursor, and shows each column's value there. */
  point() {
    if (!(this.#data && this.#isInView)) return;
    const [{ step, steps }, data] = [this.#plots, this.#data];
    const hasStep = data.exact && data.exact.steps[0] <= step && step < data.exact.steps[1];
    this.#track.point(step);
    [...this.#legend.children].forEach((entry, at) => {
      const value = hasStep && data.exact.lines[at].values[step - data.exact.steps[0]];
      entry.lastChild.textContent = !hasStep ? "" : value === undefined ? "none" : reading(value);
    });
    // A long stretch was thinned, so the steps near the cursor are fetched in full.
    if (!hasStep && steps[1] - steps[0] > MOST_POINTS && !data.isWaiting) {
      const start = Math.max(step - MOST_POINTS / 4, 0);
      const near = [start, start + MOST_POINTS];
      data.isWaiting = true;
      this.#request(data, near, (lines) => Object.assign(data, { exact: { steps: near, lines }, isWaiting: false }));
    }
  }

  get #count() {
    return Math.min(this.#size, this.#field.width - this.#first);
  }

  async #request(data, [start, stop], use) {
    const query = { key: this.#field.key, first: this.#first, count: this.#count, start, stop };
    try {
      const { lines } = await get(`episodes/${this.#plots.episode.row}/lines`, query);
      if (data !== this.#data) return;
      use(lines);
      this.point();
    } catch (error) {
      this.#fail(data, error);
    }
  }

  #fail(data, error) {
    if (data === this.#data) this.#failure.textContent = error.message;
  }

  #draw() {
    const { width, height } = this.#box;
    if (!(this.#data?.lines && width && window.Plotly)) return;
    const [start, stop] = this.#plots.steps;
    const traces = this.#data.lines.map(({ steps, values }, at) => ({
      x: steps,
      y: values.map((value) => (typeof value === "number" ? value : null)),
      mode: stop - start <= MOST_DOTS ? "lines+markers" : "lines",
      line: { color: COLOURS[at], width: 1.5 },
      marker: { size: 4 },
      visible: this.#alone === null || this.#alone === at,
    }));
    const axis = { type: "linear", gridcolor: "rgba(128, 138, 155, 0.2)", zeroline: false };
    const layout = {
      width,
      height,
      margin: { ...MARGIN, autoexpand: false },
      showlegend: false,
      paper_bgcolor: "rgba(0, 0, 0, 0)",
      plot_bgcolor: "rgba(128, 138, 155, 0.07)",
      font: { family: "system-ui, sans-serif", size: 11, color: "#7c8598" },
      xaxis: { ...axis, range: [start - 0.5, stop - 0.5], tickformat: ",d", dtick: stop - start < 12 ? 1 : undefined },
      yaxis: { ...axis, exponentformat: "e" },
    };
    window.Plotly.react(this.#canvas, traces, layout, { staticPlot: true });
    this.node.classList.remove("stale");
  }

  #fillLegend() {
    const entries = Array.from({ length: this.#count }, (_, at) => {
      const column = this.#first + at;
      const name = this.#field.names?.[column] ?? (this.#field.width > 1 ? `[${column}]` : "value");
      const swatch = element("i");
      swatch.style.background = COLOURS[at];
      const onclick = () => {
        this.#alone = this.#alone === at ? null : at;
        entries.forEach((entry, other) => (entry.ariaPressed = other === this.#alone));
        this.#draw();
      };
      const value = element("span", { className: "value" });
      const properties = { onclick, title: name, ariaPressed: false };
      return element("button", properties, swatch, span("name clipped faint", name), value);
    });
    this.#alone = null;
    fill(this.#legend, entries);
  }

  #pager() {
    const last = this.#field.width - 1;
    const input = element("input", { type: "number", min: 0, max: last, step: this.#size, value: 0 });
    input.onchange = () => {
      input.value = this.#first = clamp(Math.round(input.valueAsNumber || 0), 0, last);
      this.#fillLegend();
      this.reset();
    };
    return element("label", { className: "faint" }, `${number(this.#field.width)} dimensions, from `, input);
  }
}
