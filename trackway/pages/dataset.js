// The page of a dataset.

const PLOT = { width: 600, height: 100 };
const LINES_PER_PLOT = 8;
const MILLISECONDS_PER_STOP = 120;

const ownScales = make("input", { type: "checkbox", id: "own-scales" });

function range(values) {
  const finite = values.filter((value) => value !== null);
  return finite.length ? [Math.min(...finite), Math.max(...finite)] : [0, 0];
}

// Returns the figure, and a function that moves its cursor and its readings to a step.
function plot(episode, title, columns, firstColumn, seek) {
  const shared = range(columns.flat());
  const x = (step) => (PLOT.width * (step - episode.start)) / Math.max(1, episode.length - 1);
  const upright = (step, kind) =>
    make("line", { class: kind, x1: x(step), x2: x(step), y1: 0, y2: PLOT.height });
  const lines = columns.map((values, at) => {
    const [low, high] = ownScales.checked ? range(values) : shared;
    const y = (value) => PLOT.height * (high > low ? 0.96 - (0.92 * (value - low)) / (high - low) : 0.5);
    const moves = values.map((value, row) => {
      const pen = row && values[row - 1] !== null ? "L" : "M";
      return value === null ? "" : `${pen}${x(episode.steps[row]).toFixed(1)} ${y(value).toFixed(1)}`;
    });
    return make("path", { d: moves.join(""), stroke: colour(at) });
  });
  const follow = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    if (event.buttons) seek(episode.start + ((event.clientX - box.left) / box.width) * (episode.length - 1));
  };
  const marks = episode.marks.filter(({ step }) => step !== null).map(({ step }) => upright(step, "mark"));
  const cursor = upright(0, "cursor");
  const readings = columns.map((_, at) => make("span", { class: "reading", style: `color: ${colour(at)}` }));
  const frame = { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, preserveAspectRatio: "none" };
  const figure = make(
    "figure",
    { class: "plot" },
    make("figcaption", {}, title, make("span", { class: "note" }, shared.map(short).join(" to "))),
    make("svg", { ...frame, onpointerdown: follow, onpointermove: follow }, marks, lines, cursor),
    make("div", { class: "readings" }, readings),
  );
  const moveTo = (step) => {
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, x(step));
    readings.forEach((reading, at) => {
      const value = columns[at][episode.steps.indexOf(step)];
      const label = firstColumn === null ? "" : `[${firstColumn + at}] `;
      reading.textContent = label + (value === undefined ? "filler" : short(value));
    });
  };
  return { figure, moveTo };
}

function plots(episode, seek) {
  return episode.plots.flatMap(({ name, width, columns }) => {
    const parts = [];
    for (let first = 0; first < columns.length; first += LINES_PER_PLOT) {
      const own = columns.slice(first, first + LINES_PER_PLOT);
      const title = own.length < width ? `${name}[${first}:${first + own.length}] of ${width}` : name;
      parts.push(plot(episode, title, own, width > 1 ? first : null, seek));
    }
    return parts;
  });
}

function viewer() {
  let episode, drawn, pictures, timer;
  const stage = make("div", {});
  const instruction = make("p", { id: "instruction" });
  const position = make("output", { id: "position" });
  const slider = make("input", { type: "range", min: 0, "aria-label": "Step", oninput: () => show(+slider.value) });
  const play = make("button", { id: "play", onclick: () => setPlaying(!timer) }, "Play");
  const options = content.episodes.map(({ id, split, marks }) => {
    const kinds = [...new Set(marks.map(({ kind }) => kind))].join(", ");
    return make("option", { value: id }, `Episode ${id} of ${split}${kinds && `: ${kinds}`}`);
  });
  const chooser = make("select", { "aria-label": "Episode", onchange: () => open(+chooser.value, 0) }, options);

  function show(stop) {
    const step = episode.stops[stop];
    slider.value = stop;
    position.textContent = `step ${step} of ${episode.start ? `${episode.start} to ${episode.start + episode.length - 1}` : episode.length}`;
    instruction.textContent = episode.instructions.findLast(([from]) => from <= stop)?.[1] ?? "";
    episode.cameras.forEach(([, frames], at) => (pictures[at].src = frames[stop] ?? "data:,"));
    for (const { moveTo } of drawn) moveTo(step);
  }

  function seek(step) {
    const gaps = episode.stops.map((stop) => Math.abs(stop - step));
    show(gaps.indexOf(Math.min(...gaps)));
  }

  function setPlaying(playing) {
    clearInterval(timer);
    timer = playing && setInterval(() => show((+slider.value + 1) % episode.stops.length), MILLISECONDS_PER_STOP);
    play.textContent = playing ? "Pause" : "Play";
  }

  function open(id, step) {
    episode = content.episodes.find((own) => own.id === id);
    drawn = plots(episode, seek);
    pictures = episode.cameras.map(() => make("img", { alt: "not an image" }));
    chooser.value = id;
    slider.max = episode.stops.length - 1;
    const cameras = episode.cameras.map(([name], at) => make("figure", {}, make("figcaption", {}, name), pictures[at]));
    stage.replaceChildren(
      make("p", { class: "note" }, episode.source && `Source: ${episode.source}`),
      ...episode.marks.map((mark) =>
        make("p", { class: "warning" }, `${mark.kind}${mark.step === null ? "" : ` at step ${mark.step}`}${mark.note && `: ${mark.note}`}`),
      ),
      instruction,
      make("div", { class: "cameras" }, cameras),
      make("div", { class: "plots" }, drawn.map(({ figure }) => figure)),
    );
    seek(step);
  }

  ownScales.onchange = () => open(episode.id, episode.stops[slider.value]);
  if (options.length) open(content.episodes[0].id, 0);
  const controls = make("div", { class: "controls" }, chooser, play, slider, position, make("label", {}, ownScales, " a scale for each line"));
  const note = "A few episodes, those with findings first. Long ones are thinned. Drag in a plot to move through it.";
  return { open, node: section("viewer", "Episodes", note, options.length ? [controls, stage] : []) };
}

function finding(own, open) {
  const cases = own.cases.map(({ episode_id: id, source, step, note }) => {
    const label = `episode ${id}${step === null ? "" : `, step ${step}`}`;
    const isShown = content.episodes.some((episode) => episode.id === id);
    const link = isShown ? make("a", { href: "#viewer", onclick: () => open(id, step ?? 0) }, label) : label;
    return make("li", {}, link, note ? `: ${note} ` : " ", make("span", { class: "note" }, source && `(${source})`));
  });
  return make(
    "article",
    { class: own.excludes || own.kind === "damaged" ? "finding serious" : "finding", "data-kind": own.kind },
    make("h3", {}, own.title + (own.field ? `: ${own.field}` : "")),
    [own.summary, own.episodes].map((text) => text && make("p", {}, text)),
    cases.length ? make("ul", {}, cases) : null,
    make("p", { class: "note" }, own.remedy),
  );
}

const episodes = viewer();
const sample = `From up to 200 steps in each of ${content.sampled} episodes.`;
const leftOut = content.columns - content.values.length;
const splits = content.splits.map((own) => [
  own.name,
  ...[own.episodes, own.examined, own.steps, own.lengths.min, own.lengths.median, own.lengths.max].map(whole),
  own.size,
]);
const deltas = content.deltas.map(([name, byScale]) =>
  make("div", { class: "strip" }, byScale.map((own, at) => histogram(`${name}, +${content.scales[at]}`, own))),
);

showPage(content.name, [
  section("splits", "Splits", content.edits, table([["split", "episodes", "examined", "steps", "shortest", "median", "longest", "size"], ...splits])),
  section(
    "findings",
    "Findings",
    content.findings.length ? "" : "None.",
    content.lag && make("p", { id: "lag" }, content.lag),
    content.findings.map((own) => finding(own, episodes.open)),
    content.more_findings ? make("p", {}, `And ${content.more_findings} more, which --json lists.`) : null,
  ),
  episodes.node,
  section("lengths", "Lengths", "Steps in each examined episode.", histograms(content.lengths)),
  section("values", "Values", sample + (leftOut ? ` ${whole(leftOut)} more dimensions are left out.` : ""), histograms(content.values)),
  section("deltas", "Deltas", `How the state changes over ${content.scales.join(", ")} steps, as plain differences. ${sample}`, make("div", { class: "strips" }, deltas)),
  section("fields", "Fields", "", table([["field", "type", "encoding"], ...content.fields], 3)),
]);
