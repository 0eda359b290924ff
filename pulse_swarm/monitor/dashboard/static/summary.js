// The top of the page: the heading, the connection, the health sentence and the tiles.

import { byId, h, printable, render } from "./dom.js";
import { NONE, compact, counted, duration, percent, rough, score, short, whole } from "./format.js";

const PROGRESS_LABELS = { waiting: "Waiting", overdue: "The next is overdue", paused: "Paused", finished: "Finished" };

export function showConnection({ run, summary }) {
  const label = ["finished", "paused"].includes(summary.progress) ? summary.progress : "live";
  setConnection(label, label === "live" ? "good" : "", null);
  setTitle(run, label === "live" ? `round ${summary.round}` : label);
}

/** Says that the node has not answered for `seconds`. That is null, with no sections, if it never has. */
export function showNoAnswer({ run, summary }, seconds) {
  if (summary?.ending) return setConnection("finished", "", "The node that served this page has stopped. This is how the run ended.", true);
  const age = seconds === null ? "" : ` What you see is ${duration(Math.round(seconds))} old.`;
  setConnection("stale", "bad", `The node that serves this page does not answer.${age} Trying again…`);
  if (run) setTitle(run, "no answer");
}

function setTitle(run, state) {
  document.title = printable(`${run.name} · ${state} · pulse-swarm`);
}

/** Shows the connection's state. A problem makes the page stale, which hides the class `live`, unless the run is over. */
function setConnection(label, level, problem, isFinal = false) {
  render("connection", label);
  byId("connection").className = `pill ${level}`;
  render("stale", problem);
  byId("stale").hidden = !problem;
  byId("stale").className = `banner ${isFinal ? "" : "warning"}`;
  document.body.classList.toggle("silent", Boolean(problem));
  document.body.classList.toggle("stale", Boolean(problem) && !isFinal);
}

export function showSummary({ run, summary }) {
  render("name", run.name);
  render("about", `${run.model} · ${compact(run.parameters)} parameters · ${run.exchange} exchange`);
  render("health", summary.health.text, summary.health.also.map(({ level, text }) => h(`span.also.${level}-level`, text)));
  byId("health").className = `banner live ${summary.health.level}`;
  for (const id of ["to-join", "join"]) byId(id).hidden = Boolean(summary.ending);
  const own = summary.me.role !== "bootstrap" && ownTile(summary);
  render("tiles", scoreTile(run, summary), roundTile(run, summary), swarmTile(summary), agreementTile(summary), own);
}

function tile(id, title, figure, ...notes) {
  return h("div.card.tile", { id }, h("h2", title), h("p.figure", figure), notes);
}

const note = (...parts) => h("p.note", ...parts);

function scoreTile(run, { score: latest, base_score: base }) {
  if (!latest) return tile("score", "Held-out score", NONE, note(run.has_held_out ? "Not scored yet" : "This run holds no prompts out"));
  const gain = base && latest.round > base.round ? latest.score - base.score : null;
  const trend = gain !== null && h(`small.${gain > 0 ? "good" : gain < 0 ? "bad" : ""}`, `${gain < 0 ? "▼" : "▲"} ${score(Math.abs(gain))}`);
  const before = () => (base.round ? `${score(base.score)} at round ${whole(base.round)}` : `base ${score(base.score)}`);
  const origin = latest.round === 0 ? "The base model" : `Round ${whole(latest.round)}${gain === null ? "" : `; ${before()}`}`;
  const size = `${counted(latest.samples, "sample")}, ${counted(latest.prompts, "prompt")}`;
  return tile("score", "Held-out score", [score(latest.score), trend], note(origin), note(size));
}

function roundTile(run, { round, final_round: final, progress, round_seconds: pace, seconds_left: left }) {
  const outlook = PROGRESS_LABELS[progress] ?? (pace ? `${duration(pace)} each, ${duration(left)} to go` : "None timed yet");
  return tile(
    "round",
    "Round",
    [whole(round), h("small", `of ${whole(run.rounds)}`)],
    h("progress", { value: round, max: run.rounds, "aria-label": "Rounds done" }),
    h("p.note.live", outlook),
    final !== null && note(`Final up to round ${whole(final)}`),
  );
}

function swarmTile({ online, progress, samples_per_second: pace }) {
  const nodes = online.trainer + online.rollout;
  return tile(
    "online",
    progress === "training" ? "At work" : "Online",
    [whole(nodes), h("small", nodes === 1 ? "node" : "nodes")],
    note(`${counted(online.trainer, "trainer")}, ${whole(online.rollout)} rollout`),
    pace > 0 && note(`${rough(pace)} samples/s †`),
  );
}

function agreementTile({ sync, weights_hash: hash }) {
  const all = Object.values(sync).reduce((sum, count) => sum + count);
  const figure = all ? [h(`span.${sync.differs ? "bad" : ""}`, whole(sync.in_sync)), h("small", `of ${whole(all)}`)] : NONE;
  const others = Object.entries({ "with another hash": sync.differs, "catching up": sync.loading + sync.behind, "ahead of this node": sync.ahead });
  const exceptions = others.filter(([, count]) => count).map(([what, count]) => `${whole(count)} ${what}`);
  const verdict = all ? `${exceptions.join(", ") || "Bit for bit the chain's"} †` : "No node is online";
  return tile("agreement", "Same weights", figure, note(verdict), h("p.note.mono", { title: hash }, short(hash)));
}

function ownTile({ me: { name, role, work }, accepted_of_role: ofRole }) {
  const share = work.accepted ? `${percent(work.accepted / ofRole)} of all ${role} nodes' samples` : "Nothing in a commit yet";
  const tally = note(`${whole(work.stale)} stale, ${whole(work.rejected)} rejected`);
  return tile("own", ["This node: ", h("bdi", name)], [whole(work.accepted), h("small", "accepted")], note(share), tally);
}
