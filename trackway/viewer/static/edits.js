// What each editing key does to the open episode.

import { byId, fill, number, say } from "./dom.js";

/** `view` is the EpisodeView. Each command runs in its turn, after those of earlier keys. */
export function editCommands(view, editor, list, enqueue) {
  let [lastLabel, prompts] = ["", 0];

  const inTurn = (task) => () => enqueue(() => view.episode && task(view.episode));
  const onSteps = (task) => inTurn((episode) => view.player && task(episode, view.player.step));

  /** `start` or `stop` may be undefined, and that end then stays, unless the other has passed it. */
  function trim(episode, title, start, stop) {
    const { length, has_filler: hasFiller } = episode;
    if (hasFiller && start > 0 && start === length - 1) return say("That would keep no action. Exclude it instead.");
    return editor.change(episode, title, ({ keep }) => {
      const [oldStart, oldStop] = keep ?? [0, length];
      const first = start ?? (oldStart < stop ? oldStart : 0);
      const end = stop ?? (first < oldStop ? Math.min(oldStop, length) : length);
      return { keep: first === 0 && end === length ? null : [first, end] };
    });
  }

  /**
   * The prompt opens at once, so that no letter of the answer is taken for a command.
   * `describe` gives its texts, and `use` gets the answer with the episode as the user saw it.
   */
  const ask = (describe, use) => () => {
    const [dialog, input] = [byId("prompt"), byId("answer")];
    if (!view.episode) return;
    input.value = byId("question").textContent = byId("hint").textContent = "";
    dialog.showModal();
    const prompt = ++prompts;
    let seen = null;
    enqueue(() => {
      seen = { ...view.episode };
      if (prompt !== prompts || !dialog.open) return;
      const { question, hint, text, suggestions = [] } = describe(seen);
      byId("question").textContent = question;
      byId("hint").textContent = `${hint} Esc cancels.`;
      fill(byId("suggestions"), suggestions.map(([value]) => new Option(value, value)));
      if (input.value) return;
      input.value = text;
      input.select();
    });
    input.form.onsubmit = (event) => {
      event.preventDefault();
      // An empty answer removes a text, which the user must have seen first.
      const answer = input.value.trim() || (seen ? "" : null);
      dialog.close();
      enqueue(() => use(seen, answer ?? describe(seen).text));
    };
  };

  return {
    exclude: inTurn((episode) => {
      const exclude = episode.edit.exclude ? null : true;
      return editor.change(episode, exclude ? "exclude" : "include", () => ({ exclude }));
    }),
    trimStart: onSteps((episode, step) => trim(episode, `start at step ${number(step)}`, step, undefined)),
    trimEnd: onSteps((episode, step) => trim(episode, `end at step ${number(step)}`, undefined, step + 1)),
    trimIdle: onSteps((episode) => {
      if (!episode.active) return say(episode.findings ? "It has no idle end to trim." : "It is not examined yet.");
      const [start, stop] = episode.active;
      if (start >= stop) return say("It never moves. Exclude it instead.");
      return trim(episode, "trim the idle ends", start || undefined, stop < episode.length ? stop : undefined);
    }),
    clearTrim: inTurn((episode) => editor.change(episode, "keep every step", () => ({ keep: null }))),
    label: ask(
      ({ id }) => ({
        question: `Label of episode ${id}`,
        hint: "Enter adds the label, or removes it if the episode has it.",
        text: lastLabel,
        suggestions: list.choices.label,
      }),
      (episode, label) => {
        if (!label) return;
        lastLabel = label;
        const isAdded = !episode.edit.labels.includes(label);
        return editor.change(episode, `${isAdded ? "add" : "remove"} the label “${label}”`, ({ labels }) => ({
          labels: isAdded ? [...new Set([...labels, label])] : labels.filter((other) => other !== label),
        }));
      },
    ),
    reword: ask(
      ({ id, edit }) => ({
        question: `Instruction of episode ${id}`,
        hint: "Enter sets it for every step. An empty line restores the stored one.",
        text: edit.instruction ?? view.storedInstruction,
        suggestions: list.choices.instruction,
      }),
      (episode, text) => {
        const instruction = text && text !== episode.instruction ? text : null;
        const title = instruction ? `reword to “${text}”` : "restore the instruction";
        return editor.change(episode, title, () => ({ instruction }));
      },
    ),
    note: ask(
      ({ id, edit }) => ({ question: `Note on episode ${id}`, hint: "An empty line removes it.", text: edit.note }),
      (episode, note) => editor.change(episode, note ? `note “${note}”` : "remove the note", () => ({ note })),
    ),
    undo: inTurn(() => editor.undo()),
    redo: inTurn(() => editor.redo()),
  };
}
