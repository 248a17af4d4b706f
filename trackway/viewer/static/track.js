// A strip that spans some steps. It shows the cursor, the findings and the trims, and scrubs.

import { clamp, element, fill } from "./dom.js";

export class Track {
  #node;
  #cursor = element("div", { className: "cursor" });
  #start = 0;
  #stop = 1;

  constructor(node, onScrub) {
    this.#node = node;
    const scrub = ({ clientX }) => {
      const { left, width } = node.getBoundingClientRect();
      const step = this.#start + Math.floor(((clientX - left) / width) * (this.#stop - this.#start));
      onScrub(clamp(step, this.#start, this.#stop - 1));
    };
    node.onpointerdown = (event) => {
      if (event.button !== 0) return;
      node.setPointerCapture(event.pointerId);
      scrub(event);
    };
    node.onpointermove = (event) => node.hasPointerCapture(event.pointerId) && scrub(event);
  }

  /** Spans the steps [start, stop). Each has an equal part, and a line marks that part's middle. */
  show({ length, edit, findings }, [start, stop]) {
    [this.#start, this.#stop] = [start, stop];
    const [first, end] = edit.keep ?? [0, length];
    const shade = (from, to) => this.#place(element("div", { className: "trimmed" }), from, to);
    const mark = (step) => this.#place(element("div", { className: "mark" }), step + 0.5);
    fill(
      this.#node,
      first > start && shade(start, Math.min(first, stop)),
      end < stop && shade(Math.max(end, start), stop),
      markedSteps(findings).filter((step) => start <= step && step < stop).map(mark),
      this.#cursor,
    );
  }

  point(step) {
    this.#place(this.#cursor, step + 0.5);
  }

  #place(node, from, to) {
    const share = (steps) => `${(100 * steps) / (this.#stop - this.#start)}%`;
    node.style.left = share(from - this.#start);
    if (to !== undefined) node.style.width = share(to - from);
    return node;
  }
}

/** In ascending order. */
export function markedSteps(findings) {
  const steps = (findings ?? []).map(({ step }) => step).filter((step) => step !== null);
  return [...new Set(steps)].sort((a, b) => a - b);
}
