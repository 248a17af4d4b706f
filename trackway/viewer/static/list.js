// The list of episodes: its filters, its pages, and the way from one episode to the next.

import { dataset, get } from "./api.js";
import { byId, clamp, counted, element, fill, number, showNotice, sourceText, span } from "./dom.js";

const SELECTS = ["instruction", "finding", "label", "split", "state", "sort"];
const TYPING_PAUSE = 200; // milliseconds
const LONGEST_OPTION = 90;

export class List {
  choices = { finding: [], label: [], instruction: [] };
  #query = {};
  #page = { page: 0, count: 0, episodes: [] };
  #loading = null;
  #current = null; // the open episode's row
  #lastIndex = 0; // where on this page that episode was, should it leave the list
  #scan = null;
  #typing = null;
  #onOpen;

  constructor(onOpen) {
    this.#onOpen = onOpen;
    const search = () => this.search().catch((error) => showNotice("failure", error.message));
    const turn = (page) => this.#turn(page).catch((error) => showNotice("failure", error.message));
    for (const id of SELECTS) byId(id).onchange = search;
    byId("search").oninput = () => {
      clearTimeout(this.#typing);
      this.#typing = setTimeout(search, TYPING_PAUSE);
    };
    byId("descending").onclick = ({ target }) => {
      target.ariaPressed = target.ariaPressed !== "true";
      target.textContent = target.ariaPressed === "true" ? "↓" : "↑";
      search();
    };
    byId("previous-page").onclick = () => turn(this.#page.page - 1);
    byId("next-page").onclick = () => turn(this.#page.page + 1);
    byId("page").onchange = ({ target }) => turn(Math.round(target.valueAsNumber || 1) - 1);
    offer("split", dataset.splits);
    byId("episodes").style.setProperty("--digits", String(dataset.episodes - 1).length);
  }

  /** Makes the list afresh from the filters. */
  search() {
    clearTimeout(this.#typing);
    const descending = byId("descending").ariaPressed;
    this.#query = { search: byId("search").value.trim(), descending, token: crypto.randomUUID() };
    // An option's value is "=" and its text, so that an empty text differs from no filter.
    for (const id of SELECTS) this.#query[id] = byId(id).value ? byId(id).value.slice(1) : null;
    return this.#turn(0);
  }

  /** Shows the same episodes as they are now, and any that the scan has since found to match. */
  refresh(hasScanMoved = false) {
    if (hasScanMoved && (this.#needs() || !dataset.has_ids)) this.#query.token = crypto.randomUUID();
    return this.#load(this.#query.page);
  }

  async refreshChoices() {
    const { finding, label, instruction } = (this.choices = await get("choices"));
    const titled = finding.map(([kind, count]) => [kind, count, dataset.kinds[kind].title]);
    offer("finding", [["any", null, "With any finding"], ["none", null, "With no finding"], ...titled]);
    offer("label", label);
    offer("instruction", instruction.map(([text, count]) => [text, count, text || "No instruction"]));
  }

  setScan(scan) {
    this.#scan = scan;
    this.#renderCount();
  }

  /** Marks the open episode, and turns to its page if the list has it. */
  async select(row) {
    this.#current = row;
    if (this.#index() < 0) {
      const { position } = await get("episodes", { ...this.#query, row });
      if (position !== null) await this.#turn(Math.floor(position / dataset.limits.page));
    }
    this.#markCurrent()?.scrollIntoView({ block: "nearest" });
  }

  /** The row before (-1) or after (1) the open episode's, or undefined at an end. */
  async neighbour(direction) {
    await this.#loading;
    const { page, count, episodes } = this.#page;
    const index = this.#index();
    if (index < 0) return episodes[clamp(this.#lastIndex - (direction < 0), 0, episodes.length - 1)]?.row;
    if (episodes[index + direction]) return episodes[index + direction].row;
    const position = page * dataset.limits.page + index + direction;
    if (position < 0 || position >= count) return undefined;
    await this.#turn(page + direction);
    return this.#page.episodes.at(direction > 0 ? 0 : -1)?.row;
  }

  get firstRow() {
    return this.#page.episodes[0]?.row;
  }

  /** Shows what has been learnt of one episode, or done to it, without a request. */
  update({ row, id, length, instruction, source, edit }) {
    const index = this.#page.episodes.findIndex((listed) => listed.row === row);
    if (index < 0) return;
    const listed = Object.assign(this.#page.episodes[index], { id, length, instruction, source, edit });
    fillItem(byId("episodes").children[index], listed);
  }

  async #turn(page) {
    await this.#load(Math.max(page, 0));
    this.#lastIndex = Math.max(this.#index(), 0);
    byId("episodes").scrollTop = 0;
  }

  /** Replies may overtake each other, so each call ends only when the latest is shown. */
  async #load(page) {
    this.#query.page = page;
    const loading = get("episodes", this.#query).then((reply) => {
      if (this.#loading !== loading) return this.#loading;
      this.#page = reply;
      this.#query.page = reply.page;
      this.#render();
    });
    this.#loading = loading;
    return loading;
  }

  #index() {
    return this.#page.episodes.findIndex(({ row }) => row === this.#current);
  }

  /** Which of the scan's counts must be whole before this list is. */
  #needs() {
    const { search, instruction, finding, sort, state, label } = this.#query;
    if (finding !== null || sort === "findings") return "examined";
    if (search || instruction !== null || ["instruction", "source"].includes(sort)) return "read";
    if (sort === "steps" && !dataset.is_indexed) return "read";
    return !dataset.has_ids && (state || label || sort === "label") ? "read" : null;
  }

  #render() {
    const { page, count, episodes } = this.#page;
    const list = byId("episodes");
    // Items are reused, so that a refresh between a press and its release loses no click.
    while (list.children.length > episodes.length) list.lastChild.remove();
    episodes.forEach((episode, index) => {
      const item = list.children[index] ?? list.appendChild(element("li"));
      item.onclick = () => this.#onOpen(episode.row);
      fillItem(item, episode);
    });
    this.#markCurrent();
    this.#renderCount();
    const pages = Math.ceil(count / dataset.limits.page);
    byId("pager").hidden = pages < 2;
    byId("pages").textContent = `of ${number(pages)}`;
    if (document.activeElement !== byId("page")) byId("page").value = page + 1;
    byId("previous-page").disabled = page === 0;
    byId("next-page").disabled = page + 1 >= pages;
  }

  #markCurrent() {
    const [items, index] = [[...byId("episodes").children], this.#index()];
    items.forEach((item, at) => (item.ariaCurrent = at === index));
    if (index >= 0) this.#lastIndex = index;
    return items[index];
  }

  #renderCount() {
    if (!this.#loading) return;
    const [total, needs] = [counted(dataset.episodes, "episode"), this.#needs()];
    const { count } = this.#page;
    byId("count").textContent = count === dataset.episodes ? total : `${number(count)} of ${number(dataset.episodes)}`;
    const done = needs ? (this.#scan?.[needs] ?? 0) : dataset.episodes;
    byId("partial").hidden = done === dataset.episodes;
    byId("partial").textContent = `Partial: only ${number(done)} of ${total} have been ${needs}.`;
  }
}

function fillItem(item, episode) {
  const content = JSON.stringify(episode);
  if (content === item.shown) return; // The list is refreshed every second while the scan runs.
  item.shown = content;
  const { id, split, length, source, edit } = episode;
  const instruction = edit.instruction ?? episode.instruction;
  const steps = edit.keep ? edit.keep[1] - edit.keep[0] : length;
  item.className = edit.exclude ? "excluded" : "";
  fill(
    item,
    span("id", String(id ?? "…")),
    instruction ? span("text clipped", instruction) : span("text clipped faint", sourceText(source) ?? "…"),
    element("span", { className: "steps faint", title: "Steps" }, steps === null ? "" : number(steps)),
    element(
      "span",
      { className: "chips" },
      split !== dataset.splits[0][0] && span("chip plain", split),
      edit.exclude && span("chip excluded", "excluded"),
      episode.findings?.map((kind) => span("chip finding", kind.replaceAll("_", " "))),
      edit.labels.map((label) => span("chip", label)),
      edit.keep && span("chip plain", "trimmed"),
      edit.instruction !== null && span("chip plain", "reworded"),
      edit.note && element("span", { className: "chip plain", title: edit.note }, "note"),
    ),
  );
}

/** Gives a filter these options of [value, count, title], and keeps its choice. */
function offer(id, options) {
  const select = byId(id);
  if (select.matches(":focus")) return; // Its menu may be open.
  const [anything, chosen] = [select.options[0], select.selectedOptions[0]];
  const nodes = options.map(([value, count, title = value]) => {
    const text = title.length > LONGEST_OPTION ? `${title.slice(0, LONGEST_OPTION)}…` : title;
    return new Option(count === null ? text : `${text} (${number(count)})`, `=${value}`);
  });
  const isMissing = chosen !== anything && !nodes.some(({ value }) => value === chosen.value);
  fill(select, anything, nodes, isMissing && chosen);
  select.value = chosen.value;
}
