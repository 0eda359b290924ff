// Three plain lists: held-out answers, commits and events.

import { h, render } from "./dom.js";
import { score, short, whole } from "./format.js";

const clock = new Intl.DateTimeFormat(undefined, { hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
const calendar = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });

const orElse = (items, text) => (items.length ? items : h("li.empty", text));

export function showExamples({ run, examples: latest }) {
  const item = ({ prompt, completion, reward }) =>
    h("li", h("div", h("p.note", prompt), h("p.mono", completion || "(nothing)")), h(`span.reward.${reward > 0 ? "good" : ""}`, { title: "Reward" }, score(reward)));
  render("examples-note", latest.examples?.length > 0 && `round ${whole(latest.round)}, with rewards`);
  const pending = latest.examples ? "They appear once a trainer has scored the model." : "Only the organiser and admitted peers see them, each on their own machine.";
  render("examples", orElse((latest.examples ?? []).map(item), run.has_held_out ? pending : "This run holds no prompts out."));
}

export function showChain({ run, rounds }) {
  const hash = (value) => h("span.mono", { title: value }, short(value));
  const item = (label, commit, weights) => h("li", h("b", label), hash(commit), h("span.note", "→"), hash(weights));
  const earlier = (rounds.at(-1)?.round ?? 1) - 1;
  render(
    "chain",
    rounds.map(({ round, commit, weights_hash: weights }) => item(whole(round), commit, weights)),
    earlier > 0 && h("li.gap.note", `${whole(earlier)} earlier`),
    item("base", run.run, run.base_hash),
  );
}

export function showEvents({ events }) {
  function item({ time, level, text }) {
    const date = new Date(1000 * time);
    const format = date.toDateString() === new Date().toDateString() ? clock : calendar;
    return h("li", h("time.note", { title: date.toLocaleString() }, format.format(date)), h(`bdi.${level === "warning" ? level : ""}`, text));
  }
  render("events", orElse(events.map(item), "Nothing has happened yet."));
}
