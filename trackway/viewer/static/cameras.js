// Fetches an episode's frames in chunks of steps, and draws those of one step in every camera.

import { dataset, getBytes } from "./api.js";
import { byId, element, fill, reading, span } from "./dom.js";

const CHUNK = dataset.limits.chunk;
const CHUNKS_AHEAD = 3;
const BYTES_KEPT = 128e6;
const COLOURS = `linear-gradient(to right, ${dataset.depth_colours.map((rgb) => `rgb(${rgb})`)})`;

const views = dataset.cameras.map((key) => {
  const [canvas, failure] = [element("canvas"), element("div", { className: "failure" })];
  const scale = element("div", { className: "scale bar", title: "Stored values. Black was not measured." });
  const caption = element("figcaption", { className: "clipped" }, key.replace(/^observation\//, ""));
  byId("cameras").append(element("figure", { title: key }, canvas, failure, caption, scale));
  return { key, canvas, failure, scale };
});
const rows = Math.ceil(Math.sqrt(views.length / 4));
byId("cameras").style.gridTemplateColumns = `repeat(${Math.ceil(views.length / rows)}, 1fr)`;

export class Cameras {
  #episode;
  #chunks = new Map(); // the least recently used first

  constructor(episode) {
    this.#episode = episode;
    for (const { key, canvas, failure, scale } of views) {
      const ends = episode.depth_scales[key];
      const bar = element("i");
      bar.style.background = COLOURS;
      fill(scale, ends && [span("", reading(ends[0])), bar, span("", reading(ends[1]))]);
      scale.hidden = !ends;
      canvas.width = 0; // The last episode's picture must not pass for this one's.
      fill(failure);
    }
  }

  /** Whether a step can be shown without waiting for the server. */
  has(step) {
    return !views.length || this.#chunks.get(Math.floor(step / CHUNK))?.bytes !== undefined;
  }

  readAhead(step) {
    const last = views.length ? Math.min(step + CHUNKS_AHEAD * CHUNK, this.#episode.length - 1) : -1;
    for (let at = Math.floor(step / CHUNK); at * CHUNK <= last; at++) this.#chunk(at);
  }

  /** Decodes a step's frames, and returns the function that draws them all at once. */
  async prepare(step) {
    if (!views.length) return () => {};
    const chunk = this.#chunk(Math.floor(step / CHUNK));
    const cameras = await chunk.frames;
    const decode = (at) => cameras && createImageBitmap(new Blob([cameras[at][step % CHUNK]])).catch(() => null);
    const pictures = await Promise.all(views.map((_, at) => decode(at)));
    return () =>
      views.forEach(({ canvas, failure }, at) => {
        const picture = pictures[at];
        [canvas.width, canvas.height] = picture ? [picture.width, picture.height] : [0, 0];
        if (picture) canvas.getContext("2d").drawImage(picture, 0, 0);
        picture?.close();
        failure.textContent = picture ? "" : (chunk.error ?? "This frame is not an image.");
      });
  }

  #chunk(at) {
    const chunk = this.#chunks.get(at) ?? this.#request(at);
    this.#chunks.delete(at);
    this.#chunks.set(at, chunk);
    return chunk;
  }

  #request(at) {
    let held = [...this.#chunks.values()].reduce((sum, { bytes }) => sum + (bytes ?? 0), 0);
    for (const [old, { bytes }] of this.#chunks) {
      if (held <= BYTES_KEPT) break;
      held -= bytes ?? 0;
      this.#chunks.delete(old);
    }
    const chunk = {};
    const steps = Math.min(CHUNK, this.#episode.length - at * CHUNK);
    chunk.frames = getBytes(`episodes/${this.#episode.row}/frames/${at}`).then(
      (buffer) => {
        chunk.bytes = buffer.byteLength;
        return split(buffer, steps);
      },
      (error) => void Object.assign(chunk, { bytes: 0, error: error.message }),
    );
    return chunk;
  }
}

/** For each camera, the bytes of each step. The buffer begins with their sizes. */
function split(buffer, steps) {
  const [sizes, whole] = [new DataView(buffer), new Uint8Array(buffer)];
  let [index, offset] = [0, 4 * steps * views.length];
  const next = () => whole.subarray(offset, (offset += sizes.getUint32(4 * index++, true)));
  return views.map(() => Array.from({ length: steps }, next));
}
