// Ties each part of the page to the sections that it shows.

import { showBandwidth } from "./bandwidth.js";
import { showJoin } from "./commands.js";
import { follow } from "./feed.js";
import { learning } from "./learning.js";
import { showChain, showEvents, showExamples } from "./lists.js";
import { showMap } from "./map.js";
import { peerTable, showApplicants } from "./peers.js";
import { showConnection, showSilence, showSummary } from "./summary.js";
import { showTimeline } from "./timeline.js";

const view = { sort: "role", descending: false, search: "", page: 0, last: null };
const change = follow(view, show, showSilence);

const parts = [
  [showSummary, "run", "summary"],
  [learning(view, change), "run", "curves"],
  [showMap, "map"],
  [showTimeline, "rounds", "next"],
  [showBandwidth, "summary", "curves"],
  [peerTable(view, change), "peers"],
  [showApplicants, "applicants"],
  [showExamples, "run", "examples"],
  [showChain, "run", "rounds"],
  [showEvents, "events"],
  [showJoin, "run"],
];

function show(sections, changed) {
  showConnection(sections);
  for (const [part, ...inputs] of parts) {
    if (inputs.some((name) => changed.includes(name))) part(sections);
  }
  document.body.classList.add("ready");
}
