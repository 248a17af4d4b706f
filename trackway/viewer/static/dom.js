// Text from the data and from the edits reaches the page only as text nodes, never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...present(children));
  return node;
}

/** Replaces a node's children. Nested arrays are flattened, and false, null and "" are left out. */
export function fill(node, ...children) {
  node.replaceChildren(...present(children));
}

const present = (children) => children.flat(Infinity).filter(Boolean);

export const span = (className, text) => element("span", { className, title: text }, text);
export const button = (text, onclick, className = "") => element("button", { onclick, className }, text);

export const number = (value) => value.toLocaleString("en-US");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const clamp = (value, low, high) => Math.max(low, Math.min(value, high));

/** A bare number would pass for the id. */
export const sourceText = (source) => (/^\d+$/.test(source) ? `source episode ${source}` : source);

/** A stored value, with five digits unless it is whole. NaN and infinities arrive as text. */
export function reading(value) {
  if (typeof value === "string") return value;
  return String(Number.isSafeInteger(value) ? value : Number(value.toPrecision(5)));
}

/** Shows a message above the episode, in place of any other of this name. null removes it. */
export function showAlert(name, text, { buttons = [], isNotice = false } = {}) {
  const old = byId(`alert-${name}`);
  if (old?.firstChild.textContent === text) return;
  old?.remove();
  if (!text) return;
  const className = `alert bar${isNotice ? " notice" : ""}`;
  const message = element("span", { className: "grows" }, text);
  byId("alerts").append(element("div", { id: `alert-${name}`, className }, message, buttons));
}

export function showNotice(name, text) {
  showAlert(name, text, { buttons: [button("Dismiss", () => showAlert(name, null))], isNotice: true });
}

/** The line at the foot of the page, which says what the last key did. */
export function say(text) {
  byId("saved").textContent = text;
}
