// Joins the list, the episode and the editor, and keeps them up to date with the server.

import { dataset, get, put } from "./api.js";
import { byId, say, showAlert, showNotice } from "./dom.js";
import { Editor, isSame } from "./editor.js";
import { editCommands } from "./edits.js";
import { EpisodeView } from "./episode.js";
import { bindKeys } from "./keys.js";
import { List } from "./list.js";
import { showScan } from "./scan.js";
import { markedSteps } from "./track.js";

const POLL_INTERVAL = 1000; // milliseconds
const POLLS_BETWEEN_CHOICES = 5; // while the scan runs

let [queue, waiting] = [Promise.resolve(), 0];

/** Commands run one after another, so that keys typed ahead reach the episodes they were meant for. */
function enqueue(task) {
  waiting++;
  return (queue = queue
    .then(task)
    .catch((error) => showNotice("failure", error.message))
    .finally(() => waiting--));
}

const view = new EpisodeView();
const list = new List((row) => enqueue(() => open(row)));
const editor = new Editor({ open: (row) => row === view.episode.row || open(row), show: showReview, enqueue });

async function open(row) {
  if (row === undefined) return;
  byId("episode").classList.add("loading");
  try {
    const episode = await get(`episodes/${row}`);
    view.open(episode);
    history.replaceState(null, "", episode.id === null ? "/" : `#episode=${episode.id}`);
    list.update(episode);
  } finally {
    byId("episode").classList.remove("loading");
  }
  await list.select(row);
}

async function openAddress() {
  const id = location.hash.match(/^#episode=(\d+)$/)?.[1];
  if (id) await open((await get(`ids/${id}`)).row);
}

function showReview(row, review) {
  const { episode } = view;
  if (row !== episode?.row || isSame(episode, { ...episode, ...review })) return;
  list.update(Object.assign(episode, review));
  view.update();
}

let [last, staleChoices, reloads] = [null, 0, Infinity];

async function showStatus({ scan, edits }) {
  showScan(scan, (extent) => enqueue(async () => showStatus(await put("scan", { extent }))));
  view.setExamining(scan.extent === "all");
  byId("summary").textContent = `Episodes: ${edits.summary}`;
  showAlert("file", edits.error && `No change can be saved until this is repaired: ${edits.error}`);
  if (edits.reloads > reloads) {
    showNotice("reloaded", `${dataset.edits_path} was changed by another program. This page now shows those changes.`);
  }
  reloads = edits.reloads;
  const hasScanMoved = scan.read !== last?.scan.read || scan.examined !== last?.scan.examined;
  const hasEdits = edits.revision !== last?.edits.revision;
  if (hasScanMoved || hasEdits) {
    await list.refresh(hasScanMoved);
    enqueue(refreshReview);
  }
  list.setScan(scan); // Only now, so that an older list is never called whole.
  staleChoices += hasScanMoved || staleChoices > 0;
  if (hasEdits || staleChoices >= POLLS_BETWEEN_CHOICES || (staleChoices && scan.examined === dataset.episodes)) {
    await list.refreshChoices();
    staleChoices = 0;
  }
  last = { scan, edits };
}

async function refreshReview() {
  const row = view.episode?.row;
  if (row !== undefined) showReview(row, await get(`episodes/${row}/review`));
}

async function poll() {
  try {
    await showStatus(await get("status"));
    showAlert("server", null);
  } catch (error) {
    showAlert("server", error.message);
    last = null; // Whatever answers next may know more.
  }
  setTimeout(poll, POLL_INTERVAL);
}

const playing = (task) => () => enqueue(() => view.player && task(view.player));
const move = (steps) => playing((player) => player.seek(player.step + steps));
const turn = (direction) => () =>
  enqueue(async () => {
    const row = await list.neighbour(direction);
    if (row === undefined) say(`This is the ${direction > 0 ? "end" : "start"} of the list.`);
    await open(row);
  });

bindKeys(
  {
    next: turn(1),
    previous: turn(-1),
    search: () => (byId("search").focus(), byId("search").select()),
    openFirst: () => enqueue(() => list.search().then(() => open(list.firstRow))),
    play: playing((player) => player.toggle()),
    autoplay: () => byId("autoplay").click(),
    back: move(-1),
    forward: move(1),
    backTen: move(-10),
    forwardTen: move(10),
    first: move(-Infinity),
    last: move(Infinity),
    finding: playing((player) => {
      const steps = markedSteps(view.episode.findings);
      if (steps.length) player.seek(steps.find((step) => step > player.step) ?? steps[0]);
    }),
    zoomIn: playing(() => view.plots.zoom(2)),
    zoomOut: playing(() => view.plots.zoom(0.5)),
    help: () => byId("help").showModal(),
    ...editCommands(view, editor, list, enqueue),
  },
  () => waiting > 0,
);
addEventListener("hashchange", () => enqueue(openAddress));

document.title = `${dataset.name} · Trackway`;
Object.assign(byId("name"), { textContent: dataset.name, title: dataset.path });
byId("edits-path").textContent = dataset.edits_path;
byId("training-flag").textContent = dataset.training_flag;
say(`Changes are saved in ${dataset.edits_path}`);

enqueue(() => list.search());
enqueue(openAddress);
enqueue(() => view.episode || open(list.firstRow)).then(poll);
