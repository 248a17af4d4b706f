// How far the server has read the dataset, with the buttons that pause and resume it.

import { dataset } from "./api.js";
import { button, byId, fill, number } from "./dom.js";

export function showScan({ read, examined, extent, can_read: canRead, error }, setExtent) {
  const total = dataset.episodes;
  const isReading = extent !== "none" && canRead && read < total;
  const isRunning = isReading || (extent === "all" && examined < total);
  const of = (count) => `${number(count)} of ${number(total)}`;

  let text = `Findings: ${of(examined)} episodes examined.`;
  if (examined === total) text = "Every episode has been examined.";
  else if (read < total && (isReading || read > examined)) text = `Instructions: ${of(read)} read. ${text}`;
  byId("scan").textContent = error ? `${text} Stopped: ${error}` : text;
  byId("scan").className = error ? "grows failed" : "grows";
  Object.assign(byId("progress"), { hidden: !isRunning, max: total, value: isReading ? read : examined });

  const offers = [
    isRunning && ["Pause", "none"],
    !isRunning && canRead && read < total && ["Read instructions", "instructions"],
    extent !== "all" && examined < total && [`Examine all ${dataset.size}`, "all"],
  ].filter(Boolean);
  if (byId("scan-buttons").textContent !== offers.map(([title]) => title).join("")) {
    fill(byId("scan-buttons"), offers.map(([title, to]) => button(title, () => setExtent(to))));
  }
}
