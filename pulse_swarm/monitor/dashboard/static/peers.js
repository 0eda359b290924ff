// The table of peers, which the server sorts and pages, and the list of those that await admission.

import { command } from "./commands.js";
import { byId, h, onPress, render } from "./dom.js";
import { NONE, bytes, counted, rough, whole } from "./format.js";

const ofNodes = (show) => (peer) => (peer.role === "bootstrap" ? NONE : show(peer));
const reported = (field, format) => ofNodes((peer) => (peer[field] === null ? NONE : format(peer[field])));
const work = (fate, level) => ofNodes((peer) => h(`span.${peer.work[fate] ? level : "quiet"}`, whole(peer.work[fate])));

const VERDICTS = { true: ["good", "✓", "agrees"], false: ["bad", "✗", "differs"], null: ["quiet", "…", "its commit is on the way here"] };

const COLUMNS = {
  name: { title: "Name", cell: name },
  role: { title: "Role", cell: (peer) => [h(`i.shape.${peer.role}`), h("span", peer.role)] },
  accepted: { title: "Accepted", isNumber: true, cell: work("accepted", "") },
  stale: { title: "Stale", isNumber: true, cell: work("stale", "warning") },
  rejected: { title: "Rejected", isNumber: true, cell: work("rejected", "bad") },
  samples: { title: "Own count †", hint: "Samples since it started", isNumber: true, cell: reported("samples", whole) },
  samples_per_second: { title: "Samples/s †", isNumber: true, cell: reported("samples_per_second", rough) },
  lag: { title: "Lag †", hint: "Rounds behind", isNumber: true, cell: ({ lag }) => (lag === null ? NONE : whole(lag)) },
  sync: { title: "Weights †", hint: "Whether it keeps up with the chain, and has the chain's hash", cell: weights },
  device: { title: "Device †", cell: (peer) => peer.device || NONE },
  version: { title: "Version †", cell: (peer) => peer.version || NONE },
  activity: { title: "Doing †", cell: (peer) => h("bdi", { title: peer.activity }, peer.activity) },
};

/** Sets up the table's controls, and returns the function that shows new sections in it. */
export function peerTable(query, setQuery) {
  let latest;

  function heading([key, { title, hint, isNumber }]) {
    const direction = key === query.sort ? (query.descending ? "descending" : "ascending") : null;
    const button = h("button", { type: "button", "data-sort": key, title: hint }, title);
    return h(`th.${key}.${isNumber ? "number" : ""}`, { scope: "col", "aria-sort": direction }, button);
  }

  function show(sections) {
    const { rows, page, first, count } = (latest = sections).peers;
    const nobody = h("tbody", h("tr", h("td.empty", { colspan: Object.keys(COLUMNS).length }, "No peer matches.")));
    render("peers", h("thead", h("tr", Object.entries(COLUMNS).map(heading))), rows.length ? rows.map(row) : nobody);
    const turn = (label, to, isPossible) => h("button", { type: "button", "data-page": isPossible ? to : null, "aria-disabled": !isPossible }, label);
    const place = h("span.note", `${whole(first + 1)}–${whole(first + rows.length)} of ${whole(count)}`);
    render("pager", count > rows.length && [turn("Previous", page - 1, page > 0), place, turn("Next", page + 1, first + rows.length < count)]);
  }

  onPress("sort", (sort) => {
    setQuery({ sort, descending: sort === query.sort ? !query.descending : Boolean(COLUMNS[sort].isNumber), page: 0 });
    show(latest);
  });
  onPress("page", (page) => setQuery({ page }));
  byId("search").addEventListener("input", ({ target }) => setQuery({ search: target.value, page: 0 }));
  return show;
}

function row(peer) {
  const cells = Object.entries(COLUMNS).map(([key, { title, cell, isNumber }]) => {
    const content = cell(peer);
    return h(`td.${key}.${isNumber ? "number" : ""}.${content === NONE ? "none" : ""}`, { "data-title": title }, content);
  });
  const reasons = Object.entries(peer.work.reasons).map(([fate, reason]) => `${fate}: ${reason}`);
  if (peer.refused.count) reasons.push(`this node refused ${counted(peer.refused.count, "message")}, last: ${peer.refused.reason}`);
  return h(
    `tbody.${peer.online ? "" : "away"}`,
    { "data-peer": peer.peer_id },
    h("tr", cells),
    reasons.length > 0 && h("tr.reasons", h("td", { colspan: cells.length }, reasons.map((reason) => h("p", reason)))),
  );
}

function name({ name, peer_id: id, banned, relayed, sent_bytes: sent, received_bytes: received }) {
  const traffic = sent == null ? "" : `\nsent ${bytes(sent)}, received ${bytes(received)}`;
  const tags = [banned && h("small.tag.banned", "banned"), relayed && h("small.tag", "relayed")];
  return h("div", { title: `${name}\n${id}${traffic}` }, h("bdi", name), h("small.mono", id.slice(-6)), tags);
}

function weights({ sync, agrees, weights_hash: hash }) {
  if (sync === null) return NONE;
  if (["loading", "behind", "ahead"].includes(sync)) return h("span.warning", { title: hash }, sync);
  const [level, mark, verdict] = VERDICTS[agrees];
  return h(`span.mono.${level}`, { title: `${verdict}: ${hash}` }, `${mark} ${hash.slice(0, 6)}`);
}

export function showApplicants({ applicants }) {
  const line = ({ name, role, peer_id: id }) => command([h("bdi", name), ` (${role})`], `pulse-swarm admit ${id}`);
  const title = h("h3", `${counted(applicants.length, "peer")} ${applicants.length === 1 ? "awaits" : "await"} admission by the organiser`);
  render("applicants", applicants.length > 0 && h("div.applicants", title, applicants.map(line)));
}
