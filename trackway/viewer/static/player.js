// The clock of one open episode. A step's frames, values and cursors all appear in the same instant.

import { Cameras } from "./cameras.js";
import { byId, clamp } from "./dom.js";

export const FPS_IF_UNKNOWN = 10;
const LONGEST_TICK = 1; // seconds, as when the tab was hidden

export class Player {
  step = 0; // that was last asked for. The one on the screen follows once its frames are here.
  #episode;
  #cameras;
  #onShow;
  #shown = null;
  #isDrawing = false;
  #isClosed = false;
  #frame = null; // the animation frame that was requested, while it plays

  constructor(episode, onShow) {
    [this.#episode, this.#onShow, this.#cameras] = [episode, onShow, new Cameras(episode)];
    this.#go(this.#kept[0]);
  }

  close() {
    this.pause();
    this.#isClosed = true;
  }

  seek(step) {
    this.pause();
    this.#go(step);
  }

  toggle() {
    if (this.#frame === null) this.play();
    else this.pause();
  }

  pause() {
    cancelAnimationFrame(this.#frame);
    this.#frame = null;
    byId("play").textContent = "Play";
  }

  /** To the last kept step. From there, it begins again at the first. */
  play() {
    if (this.step >= this.#kept[1]) this.#go(this.#kept[0]);
    let [seconds, then] = [this.secondsAt(this.step), performance.now()];
    const tick = () => {
      const now = performance.now();
      const elapsed = Math.min((now - then) / 1000, LONGEST_TICK);
      // A slow screen skips steps to keep the rate. Only frames that have not arrived stop the clock.
      if (this.#cameras.has(this.step)) seconds += elapsed * byId("speed").value;
      then = now;
      let step = this.step;
      while (step < this.#kept[1] && this.secondsAt(step + 1) <= seconds) step++;
      this.#go(step);
      this.#cameras.readAhead(step);
      if (step >= this.#kept[1]) this.pause();
      else this.#frame = requestAnimationFrame(tick);
    };
    this.#frame = requestAnimationFrame(tick);
    byId("play").textContent = "Pause";
  }

  secondsAt(step) {
    const { times, fps } = this.#episode.timing;
    return times ? times[step] : step / (fps ?? FPS_IF_UNKNOWN);
  }

  /** The first and the last kept step. */
  get #kept() {
    const { length, edit } = this.#episode;
    const [start, stop] = edit.keep ?? [0, length];
    return [start, stop - 1].map((step) => Math.min(step, length - 1));
  }

  async #go(step) {
    this.step = clamp(step, 0, this.#episode.length - 1);
    if (this.#isDrawing) return;
    this.#isDrawing = true;
    while (this.#shown !== this.step) {
      const next = this.step;
      byId("cameras").classList.toggle("waiting", !this.#cameras.has(next));
      const draw = await this.#cameras.prepare(next);
      if (this.#isClosed) return;
      byId("cameras").classList.remove("waiting");
      draw();
      this.#onShow((this.#shown = next));
    }
    this.#isDrawing = false;
  }
}
