// The latest training groups, with a filter by round and reward.

import { byId, h, onPress, render } from "./dom.js";
import { counted, score, whole } from "./format.js";

const FILTERS = ["sample_round", "min_reward", "max_reward"];

/** Ties the filter's fields to the query, and returns the function that shows new sections. */
export function samplePanel(query, setQuery) {
  for (const name of FILTERS) {
    byId(name).addEventListener("input", ({ target }) => {
      setQuery({ [name]: target.validity.valid && target.value !== "" ? target.valueAsNumber : null, sample: null });
    });
  }
  onPress("sample", (number) => setQuery({ sample: number === "" ? null : Number(number) }));

  return ({ samples }) => {
    byId("sample-filter").hidden = !samples;
    const isFiltered = FILTERS.some((name) => query[name] != null);
    const missing = isFiltered ? "No recent group matches." : "Groups appear as trainers take steps.";
    const hidden = "Only the organiser and admitted peers see them, each on their own machine.";
    render("samples", samples?.group ? groupOf(samples.group) : h("p.empty", samples ? missing : hidden));
    const button = (label, number) => h("button", { type: "button", "data-sample": number, "aria-disabled": number == null }, label);
    const follow = samples?.is_held ? button("Follow the latest", "") : button("Hold", samples?.number);
    render("sample-pager", samples?.group && [button("Older", samples.older), button("Newer", samples.newer), follow]);
  };
}

function turnOf({ role, text }) {
  return h(role === "assistant" ? "li" : "li.read", h("bdi.note", role), h("p.mono.text", text || "(nothing)"));
}

function groupOf({ round, trainer_name: trainer, sampler_name: sampler, prompt, answer, functions, completions, size }) {
  const best = completions.toSorted((one, other) => (other.reward ?? -Infinity) - (one.reward ?? -Infinity));
  const item = ({ text, turns, tokens, reward, rewards }) => {
    const parts = functions.map((name, place) => `${name} ${score(rewards[place])}`);
    const written = turns.length ? h("ol.turns", turns.map(turnOf)) : h("p.mono.text", text || "(nothing)");
    const body = h("div", written, h("p.note", [...parts, counted(tokens, "token")].join(" · ")));
    return h("li", body, h(`span.reward.${reward > 0 ? "good" : ""}`, { title: "Reward" }, score(reward)));
  };
  return [
    h(
      "div",
      h("p.note", `Round ${whole(round)} · sampled by `, h("bdi", sampler), " · trained on by ", h("bdi", trainer)),
      h("p.text", prompt),
      answer !== null && h("p.note.text", "Answer: ", h("bdi", answer)),
    ),
    h("ul", { tabindex: 0, "aria-label": "Completions" }, best.map(item), size > best.length && h("li.note", `and ${whole(size - best.length)} more`)),
  ];
}
