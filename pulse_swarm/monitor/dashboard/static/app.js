// Ties each part of the page to the sections that it shows.

import { showBandwidth } from "./bandwidth.js";
import { metricChart, rewardChart } from "./chart.js";
import { showJoin } from "./commands.js";
import { showChain, showEvents, showExamples } from "./lists.js";
import { showMap } from "./map.js";
import { peerTable, showApplicants } from "./peers.js";
import { startPolling } from "./poll.js";
import { samplePanel } from "./samples.js";
import { showConnection, showNoAnswer, showSummary } from "./summary.js";
import { showTimeline } from "./timeline.js";

const query = { sort: "role", descending: false, search: "", page: 0, last: null, metric: "" };
const setQuery = startPolling(query, show, showNoAnswer);

const parts = [
  [showSummary, "run", "summary"],
  [rewardChart(query, setQuery), "run", "curves"],
  [showMap, "map"],
  [metricChart(setQuery), "run", "curves"],
  [samplePanel(query, setQuery), "samples"],
  [showTimeline, "rounds", "next"],
  [showBandwidth, "summary", "curves"],
  [peerTable(query, setQuery), "peers"],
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
