// What is read at a glance: the heading, the connection, the health sentence and the tiles.

import { byId, h, printable, render } from "./dom.js";
import { NONE, compact, counted, duration, percent, rough, score, short, whole } from "./format.js";

export function showConnection({ ending, state }) {
  const label = ending ? "finished" : state === "paused" ? "paused" : "live";
  setConnection(label, label === "live" ? "good" : "", null);
}

/** `seconds` is null if the node has never answered. */
export function showSilence(seconds) {
  const age = seconds === null ? "" : ` What you see is ${duration(Math.round(seconds))} old.`;
  setConnection("stale", "bad", `The node that serves this page does not answer.${age} Trying again…`);
}

function setConnection(label, level, complaint) {
  render("connection", label);
  byId("connection").className = `pill ${level}`;
  render("stale", complaint);
  byId("stale").hidden = !complaint;
  document.body.classList.toggle("stale", Boolean(complaint));
}

export function showSummary({ run, summary }) {
  document.title = printable(`${run.name} · round ${summary.round} · pulse-swarm`);
  render("name", run.name);
  render("about", `${run.model} · ${compact(run.parameters)} parameters · ${run.exchange} exchange`);
  render("health", summary.health.text);
  byId("health").className = `banner ${summary.health.level}`;
  const own = summary.me.role !== "bootstrap" && ownTile(summary);
  render("tiles", scoreTile(run, summary), roundTile(run, summary), swarmTile(summary), agreementTile(summary), own);
}

function tile(id, title, figure, ...notes) {
  return h("div.card.tile", { id }, h("h2", title), h("p.figure", figure), notes);
}

const note = (...parts) => h("p.note", ...parts);

function scoreTile(run, { score: latest, base_score: base }) {
  if (!latest) return tile("score", "Held-out score", NONE, note(run.has_held_out ? "Not scored yet" : "This run holds no prompts out"));
  const gain = base && latest.round > 0 ? latest.score - base.score : null;
  const trend = gain !== null && h(`small.${gain > 0 ? "good" : gain < 0 ? "bad" : ""}`, `${gain < 0 ? "▼" : "▲"} ${score(Math.abs(gain))}`);
  const origin = latest.round === 0 ? "The base model" : `Round ${whole(latest.round)}${base ? `; base ${score(base.score)}` : ""}`;
  const size = `${counted(latest.samples, "sample")}, ${counted(latest.prompts, "prompt")}`;
  return tile("score", "Held-out score", [score(latest.score), trend], note(origin), note(size));
}

function roundTile(run, { round, round_seconds: pace, ending }) {
  const left = ending ? "" : `, ${duration(pace * (run.rounds - round))} to go`;
  return tile(
    "round",
    "Round",
    [whole(round), h("small", `of ${whole(run.rounds)}`)],
    h("progress", { value: round, max: run.rounds, "aria-label": "Rounds done" }),
    note(pace ? `${duration(pace)} each${left}` : "None timed yet"),
  );
}

function swarmTile({ online, samples_per_second: pace }) {
  const nodes = online.trainer + online.rollout;
  return tile(
    "online",
    "At work",
    [whole(nodes), h("small", nodes === 1 ? "node" : "nodes")],
    note(`${counted(online.trainer, "trainer")}, ${whole(online.rollout)} rollout`),
    pace > 0 && note(`${rough(pace)} samples/s †`),
  );
}

function agreementTile({ agreeing, disagreeing, weights_hash: hash }) {
  const all = agreeing + disagreeing;
  const figure = all ? [h(`span.${disagreeing ? "bad" : ""}`, whole(agreeing)), h("small", `of ${whole(all)}`)] : NONE;
  const verdict = !all ? "No node holds weights" : disagreeing ? `${whole(disagreeing)} with another hash †` : "Bit for bit the chain's †";
  return tile("agreement", "Same weights", figure, note(verdict), h("p.note.mono", { title: hash }, short(hash)));
}

function ownTile({ me: { name, role, work }, accepted_of_role: ofRole }) {
  const share = work.accepted ? `${percent(work.accepted / ofRole)} of all ${role} nodes' samples` : "Nothing in a commit yet";
  const tally = note(`${whole(work.stale)} stale, ${whole(work.rejected)} rejected`);
  return tile("own", ["This node: ", h("bdi", name)], [whole(work.accepted), h("small", "accepted")], note(share), tally);
}
