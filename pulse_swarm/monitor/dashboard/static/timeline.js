// The latest rounds: who was in each, and where its time went.

import { h, render } from "./dom.js";
import { duration, listed, whole } from "./format.js";

const PHASES = ["sampling", "training", "overlapped", "scoring", "waiting", "exchanging"];

const LABELS = { overlapped: "training while exchanging" };

const labelOf = (phase) => LABELS[phase] ?? phase;
const lengthOf = ({ seconds }) => PHASES.reduce((sum, phase) => sum + seconds[phase], 0);

export function showTimeline({ rounds, next }) {
  const longest = Math.max(...rounds.map(lengthOf)) || next?.seconds || 1;
  const width = (seconds) => ({ style: `width: ${Math.min(100, (100 * seconds) / longest).toFixed(1)}%` });

  function finished(round) {
    const spent = (phase) => `${labelOf(phase)} ${duration(round.seconds[phase])}`;
    const phases = PHASES.filter((phase) => round.seconds[phase] > 0);
    const bar = h(
      "span.bar",
      { role: "img", "aria-label": phases.map(spent).join(", ") || "not timed" },
      phases.map((phase) => h(`i.${phase}`, { ...width(round.seconds[phase]), title: spent(phase) })),
    );
    return row("", round.round, bar, duration(lengthOf(round)), listed(round.contributors));
  }

  function underWay({ round, seconds, contributed, awaited }) {
    const who = [
      awaited.count > 0 && h("span.awaited", `awaiting ${listed(awaited)}`),
      contributed.count > 0 && h("span", `in: ${listed(contributed)}`),
    ];
    return row("next.live", round, h("span.bar", h("i.open", width(seconds))), duration(seconds), who);
  }

  render("phases", PHASES.map((phase) => h("li", h(`i.swatch.${phase}`), labelOf(phase))));
  render("timeline", next && underWay(next), rounds.map(finished), !next && !rounds.length && h("li.empty", "No round has begun."));
}

function row(kind, round, bar, time, who) {
  return h(`li.${kind}`, h("b", whole(round)), bar, h("span.time", time), h("span.who", who));
}
