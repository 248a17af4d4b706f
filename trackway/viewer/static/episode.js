// The open episode: its heading, its edits, its findings, and the player and plots beneath them.

import { dataset } from "./api.js";
import { button, byId, counted, element, fill, number, sourceText, span } from "./dom.js";
import { FPS_IF_UNKNOWN, Player } from "./player.js";
import { Plots } from "./plots.js";
import { Track } from "./track.js";

export class EpisodeView {
  episode = null;
  player = null; // null if the episode cannot be played
  plots = new Plots((step) => this.player?.seek(step));
  #timeline = new Track(byId("timeline"), (step) => this.player?.seek(step));
  #step = 0;
  #isExamining = true;

  open(episode) {
    const { id, split, source, length, timing, error } = (this.episode = episode);
    const problem = error ?? (length ? null : "This episode has no steps.");
    this.player?.close();
    this.#step = 0;
    byId("episode").hidden = false;
    byId("title").textContent = id === null ? "An episode whose id is lost" : `Episode ${id}`;
    const about = [split, length !== null && counted(length, "step"), sourceText(source)];
    byId("about").textContent = byId("about").title = about.filter(Boolean).join(" · ");
    Object.assign(byId("error"), { textContent: problem, hidden: !problem });
    byId("player").hidden = byId("signals").hidden = Boolean(problem);
    const entries = [...(source ? [["source", source]] : []), ...Object.entries(episode.metadata ?? {})];
    fill(byId("metadata"), entries.map(([key, text]) => [element("dt", {}, key), element("dd", {}, text)]));
    fill(byId("position"));

    this.plots.open(episode);
    this.player = problem ? null : new Player(episode, (step) => this.#show(step));
    if (this.player) {
      Object.assign(byId("rate"), describeRate(timing));
      byId("timeline").ariaValueMax = length - 1;
      // As wide as its longest text, so that the timeline keeps its place.
      byId("position").style.minWidth = `${this.#position(length - 1).length}ch`;
      if (byId("autoplay").checked) this.player.play();
    }
    this.update();
  }

  /** After the episode's edit or findings have changed. */
  update() {
    const { edit, length } = this.episode;
    byId("episode").classList.toggle("excluded", Boolean(edit.exclude));
    byId("exclude").firstChild.textContent = edit.exclude ? "Include " : "Exclude ";
    const [start, stop] = edit.keep ?? [];
    fill(
      byId("marks"),
      edit.exclude && span("chip excluded", "excluded"),
      edit.instruction !== null && span("chip plain", `reworded from “${this.episode.instruction ?? ""}”`),
      edit.keep && span("chip plain", `keeps steps ${number(start)} to ${number(stop - 1)}`),
      length !== null && stop > length && span("chip excluded", "The trim passes the last step. Set its end again."),
      edit.labels.map((label) => span("chip", label)),
      edit.note && element("span", { className: "faint" }, `Note: ${edit.note}`),
    );
    this.#showInstruction();
    this.#showFindings();
    this.#timeline.show(this.episode, [0, length]);
    this.#timeline.point(this.#step);
    this.plots.update();
  }

  setExamining(isExamining) {
    if (isExamining === this.#isExamining) return;
    this.#isExamining = isExamining;
    if (this.episode) this.#showFindings();
  }

  /** At the step that is shown, as it is stored. */
  get storedInstruction() {
    return this.episode.instructions?.findLast(([step]) => step <= this.#step)?.[1] ?? "";
  }

  #show(step) {
    this.#step = byId("timeline").ariaValueNow = step;
    byId("position").textContent = this.#position(step);
    this.#timeline.point(step);
    this.plots.point(step);
    this.#showInstruction();
  }

  #position(step) {
    const seconds = this.episode.timing.fps ? ` · ${this.player.secondsAt(step).toFixed(2)} s` : "";
    return `Step ${number(step)}${seconds}`;
  }

  #showInstruction() {
    const text = this.episode.edit.instruction ?? this.storedInstruction;
    if (byId("said").textContent !== text) byId("said").textContent = text;
  }

  #showFindings() {
    const { findings } = this.episode;
    const items = findings?.map(({ kind, field, step, note, is_universal: isUniversal }) =>
      element(
        "li",
        { title: dataset.kinds[kind].remedy, className: isUniversal ? "universal" : "" },
        element("b", {}, dataset.kinds[kind].title),
        step !== null && button(`step ${number(step)}`, () => this.player?.seek(step), "chip finding"),
        ` ${[!note.includes(field) && field, note].filter(Boolean).join(": ")}`,
        isUniversal && " (dataset-wide, among the episodes examined)",
      ),
    );
    const none = findings ? "No findings." : this.#isExamining ? "Examining…" : "Not examined.";
    fill(byId("findings"), items?.length ? items : element("li", { className: "faint" }, none));
  }
}

function describeRate({ source, fps }) {
  const origins = {
    timestamps: "Each step is played at its stored timestamp",
    dataset: "The dataset's rate",
    flag: "From --fps",
    unknown: "The dataset records no rate. Start the viewer with --fps",
  };
  const textContent = fps ? `${Number(fps.toPrecision(3))} Hz` : `Rate unknown, plays at ${FPS_IF_UNKNOWN} Hz`;
  return { textContent, title: origins[source], className: fps ? "faint" : "warning" };
}
