// Polls the state and shows it. Anything from a peer goes in through textContent, never as markup.

import { learningChart } from "./chart.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;

const byId = (id) => document.getElementById(id);
const drawChart = learningChart(byId("chart"));

function write(id, text) {
  byId(id).textContent = text;
}

function scaled(count, units) {
  const power = Math.min(units.length - 1, Math.floor(Math.log10(Math.max(count, 1)) / 3));
  return `${Number((count / 1000 ** power).toPrecision(3))}${units[power]}`;
}

const bytes = (count) => scaled(count, [" B", " kB", " MB", " GB", " TB"]);

/** A cell is a text, or a text and a class. */
function row(cells, className = "") {
  const element = Object.assign(document.createElement("tr"), { className });
  for (const cell of cells) {
    const [textContent, className = ""] = [cell].flat();
    Object.assign(element.insertCell(), { textContent, className });
  }
  return element;
}

function showSummary(state) {
  document.title = `${state.name} · round ${state.round} · pulse-swarm`;
  write("name", state.name);
  write("about", `${state.model} · ${scaled(state.parameters, ["", "k", "M", "B"])} parameters · ${state.exchange} exchange`);
  write("round", `${state.round} / ${state.rounds}`);
  byId("progress").value = state.round / state.rounds;

  const [first, latest] = [state.evaluations[0], state.evaluations.at(-1)];
  write("score", latest ? latest.score.toFixed(2) : "–");
  const baseline = latest === first ? "" : `, from ${first.score.toFixed(2)} at round ${first.round}`;
  write("score-note", latest ? `${latest.prompts} prompts${baseline}` : "not scored yet");

  const last = state.history.at(-1);
  write("reward", last ? last.reward.toFixed(2) : "–");
  write("reward-note", last ? `${last.samples} samples in round ${last.round}` : "no round finished yet");

  const over = isOver(state);
  const compared = state.peers.filter((peer) => peer.agrees !== null && (peer.online || over));
  const agreeing = compared.filter((peer) => peer.agrees).length;
  write("agreement", compared.length ? `${agreeing} of ${compared.length}` : "–");
  byId("agreement").classList.toggle("bad", agreeing < compared.length);
  write("agreement-note", state.weights_hash.slice(0, 12));
}

function isOver(state) {
  return state.round === state.rounds || state.state === "stopped";
}

function showChannel(id, { sent, dense }) {
  const part = (selector) => byId(id).querySelector(selector);
  const verdict = dense >= sent ? `${(dense / sent).toFixed(1)}× smaller` : `${(sent / dense).toFixed(1)}× larger`;
  part("strong").textContent = sent ? verdict : "";
  part("progress").value = sent ? sent / dense : 0;
  part(".note").textContent = sent ? `${bytes(sent)} instead of ${bytes(dense)}` : "none sent yet";
}

function peerRow(peer) {
  const hash = peer.weights_hash?.slice(0, 12);
  const weights = peer.agrees === null ? "–" : peer.agrees ? [`✓ ${hash}`, "mono good"] : [`✗ ${hash}`, "mono bad"];
  return row([peer.name, peer.role, peer.device || "–", peer.round ?? "–", weights, peer.activity], peer.online ? "" : "away");
}

function exampleRow({ prompt, completion, reward }) {
  return row([prompt, [completion, "mono"], [reward.toFixed(1), reward > 0 ? "good" : "away"]]);
}

function showConnection(text, className) {
  Object.assign(byId("connection"), { textContent: text, className: `badge ${className}` });
}

function show(state) {
  showSummary(state);
  drawChart(state);
  for (const [id, sizes] of Object.entries(state.bytes)) showChannel(id, sizes);
  byId("peers").replaceChildren(...state.peers.map(peerRow));
  byId("examples").replaceChildren(...(state.examples.length ? state.examples.map(exampleRow) : [row([["none yet", "note"], ""])]));
}

async function fetchState() {
  try {
    const response = await fetch("api/v1/state", { signal: AbortSignal.timeout(TIMEOUT_MS) });
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}

async function poll() {
  const state = await fetchState();
  setTimeout(poll, POLL_MS);
  if (!state) return showConnection("no connection", "bad");
  showConnection(isOver(state) ? "finished" : state.state === "paused" ? "paused" : "live", "good");
  show(state);
}

poll();
