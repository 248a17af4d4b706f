// The keyboard, the buttons that stand for keys, and the help that lists them.

import { byId, element, fill } from "./dom.js";

// Each line of the help: its text, and then each key with its command.
const HELP = [
  ["Next, previous episode", { J: "next", K: "previous", "↓": "next", "↑": "previous" }],
  ["Search", { "/": "search" }],
  ["Play or pause", { Space: "play" }],
  ["Play each episode as it opens", { A: "autoplay" }],
  ["One step back, forward", { "←": "back", "→": "forward" }],
  ["Ten steps", { "Shift ←": "backTen", "Shift →": "forwardTen" }],
  ["First, last step", { Home: "first", End: "last" }],
  ["Next finding's step", { F: "finding" }],
  ["Zoom the plots in, out", { "+": "zoomIn", "-": "zoomOut" }],
  ["This help", { "?": "help" }],
  ["Exclude, or include again", { X: "exclude" }],
  ["Start at this step", { I: "trimStart", "[": "trimStart" }],
  ["End at this step", { O: "trimEnd", "]": "trimEnd" }],
  ["Trim the idle ends found", { T: "trimIdle" }],
  ["Keep every step again", { C: "clearTrim" }],
  ["Add or remove a label", { L: "label" }],
  ["Reword the instruction", { R: "reword" }],
  ["Write a note", { N: "note" }],
  ["Undo", { U: "undo", "Ctrl Z": "undo" }],
  ["Redo", { "Shift U": "redo", "Ctrl Y": "redo" }],
];
const COMMANDS = Object.assign({ "=": "zoomIn", "Ctrl Shift Z": "redo" }, ...HELP.map(([, keys]) => keys));
const NAMES = { ArrowLeft: "←", ArrowRight: "→", ArrowUp: "↑", ArrowDown: "↓", " ": "Space" };
const MAY_REPEAT = ["next", "previous", "back", "forward", "backTen", "forwardTen", "zoomIn", "zoomOut"];

function keyName({ key, ctrlKey, metaKey, altKey, shiftKey }) {
  // Some keyboards need Shift or AltGr to type a sign.
  const isSign = /^[^\w ]$/.test(key);
  if (isSign && !metaKey && (altKey || !ctrlKey)) return key;
  const name = NAMES[key] ?? (key.length === 1 ? key.toUpperCase() : key);
  return [(ctrlKey || metaKey) && "Ctrl", altKey && "Alt", shiftKey && "Shift", name].filter(Boolean).join(" ");
}

/** `commands` has a function for each name above. While `isBusy()`, a held key waits. */
export function bindKeys(commands, isBusy) {
  const line = ([text, keys]) =>
    element("p", {}, element("span", {}, Object.keys(keys).map((key) => element("kbd", {}, key))), text);
  fill(byId("keys"), HELP.map(line));

  addEventListener("keydown", (event) => {
    if (document.querySelector("dialog[open]")) return;
    // A dialog that has just closed keeps the focus for a moment.
    const [name, control] = [keyName(event), event.target.closest("dialog") ? document.body : event.target];
    if (control.matches("input, select")) {
      if (name === "Escape" || (name === "Enter" && control.matches("input"))) control.blur();
      if (name === "Enter" && control.id === "search") commands.openFirst();
      return;
    }
    const command = COMMANDS[name];
    if (!command || (name === "Space" && control.matches("button"))) return;
    event.preventDefault();
    if (!event.repeat || (MAY_REPEAT.includes(command) && !isBusy())) commands[command]();
  });

  // A control that kept the focus after the mouse used it would swallow the next keys.
  addEventListener("click", ({ target, detail }) => {
    const control = target.closest("button, [type=checkbox]");
    if (detail) control?.blur();
    commands[control?.dataset.command]?.();
  });
  addEventListener("change", ({ target }) => target.matches("select, [type=checkbox]") && target.blur());
}
