// Saves changes, undoes and redoes them, and keeps hold of any that could not be saved.

import { get, put } from "./api.js";
import { button, byId, say, showAlert } from "./dom.js";

export class Editor {
  #undoable = [];
  #redoable = [];
  #unsaved = new Set(); // with those on their way
  #failures = 0;
  #hooks;

  /** `hooks` has `open(row)`, `show(row, review)`, and `enqueue(task)` for what a button starts. */
  constructor(hooks) {
    this.#hooks = hooks;
    addEventListener("beforeunload", (event) => this.#unsaved.size && event.preventDefault());
  }

  /**
   * Changes an episode's edit, which the user last saw as `before`.
   * `apply` gives the fields to set. It may be called again on a newer edit, so it must not toggle.
   */
  async change({ row, id, edit: before }, title, apply) {
    const after = { ...before, ...apply(before) };
    if (isSame(before, after)) return say("That changes nothing.");
    const change = { row, id, title, before, after };
    if (await this.#save(change, apply)) {
      this.#undoable.push(change);
      this.#redoable = [];
    }
    this.#showButtons();
  }

  undo() {
    return this.#replay(this.#undoable, this.#redoable, ({ title, before, after }) => [`undo ${title}`, after, before]);
  }

  redo() {
    return this.#replay(this.#redoable, this.#undoable, ({ title, before, after }) => [`redo ${title}`, before, after]);
  }

  async #replay(from, to, direct) {
    const change = from.at(-1);
    if (!change) return say(`There is nothing to ${from === this.#undoable ? "undo" : "redo"}.`);
    await this.#hooks.open(change.row);
    from.pop();
    const [title, before, after] = direct(change);
    const fields = Object.entries(after).filter(([key, value]) => !isSame(value, before[key]));
    if (await this.#save({ ...change, title, before, after }, () => Object.fromEntries(fields))) to.push(change);
    this.#showButtons();
  }

  async #save(change, apply) {
    const { row, id, title, before, after } = change;
    this.#unsaved.add(change);
    try {
      this.#hooks.show(row, await put(`episodes/${row}/edit`, { before, after }));
      this.#unsaved.delete(change);
      say(`Saved, episode ${id}: ${title}.`);
      return true;
    } catch (error) {
      this.#offerAgain(change, apply, error);
      // The page then shows whatever came between. If it cannot, the alert already says why.
      await get(`episodes/${row}/review`).then((review) => this.#hooks.show(row, review), () => {});
      return false;
    }
  }

  #offerAgain(change, apply, error) {
    const { row, id, title } = change;
    const name = `unsaved-${this.#failures++}`;
    const discard = () => {
      this.#unsaved.delete(change);
      showAlert(name, null);
    };
    const retry = async () => {
      if (!this.#unsaved.has(change)) return; // The button was pressed twice.
      const review = await get(`episodes/${row}/review`);
      discard();
      await this.change({ row, ...review }, title, apply);
    };
    const buttons = [button("Save mine on top", () => this.#hooks.enqueue(retry)), button("Discard mine", discard)];
    showAlert(name, `Not saved, episode ${id ?? "without an id"}: ${title}. ${error.message}`, { buttons });
    say("");
  }

  #showButtons() {
    byId("undo").disabled = !this.#undoable.length;
    byId("redo").disabled = !this.#redoable.length;
  }
}

export const isSame = (a, b) => JSON.stringify(a) === JSON.stringify(b);
