// The chart of training reward and held-out score, in all or for one reward function.

import { byId, choice, onPress, render } from "./dom.js";
import { score, whole } from "./format.js";

const SPANS = [100, 1000];
const MIN_ROUNDS_ON_AXIS = 10;
const MAX_MARKED_POINTS = 60;

const style = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);
const colour = (name) => () => style(name);

/** Creates the chart, and returns the function that shows new sections in it. */
export function rewardChart(query, setQuery) {
  const element = byId("chart");
  const size = () => ({ width: element.clientWidth, height: Math.min(290, 0.7 * element.clientWidth) });
  let [chosen, range, latest] = [0, [0, MIN_ROUNDS_ON_AXIS], null];
  const plot = new uPlot({ ...size(), ...options(() => range) }, [[], [], [], []], element);

  function show(sections) {
    const { run, curves } = (latest = sections);
    const { rounds } = curves;
    const head = rounds.at(-1);
    if (chosen >= curves.rewards.length) chosen = 0;
    const { training, held_out: heldOut, base } = curves.rewards[chosen];
    range = [rounds[0], Math.min(run.rounds, Math.max(MIN_ROUNDS_ON_AXIS, head))];
    plot.setData([rounds, heldOut, training, rounds.map(() => base)]);
    plot.setLegend({ idx: plot.cursor.idx });

    const names = curves.rewards.length > 1 ? ["total", ...run.reward_funcs] : [];
    render("functions", names.map((name, place) => choice("function", place, name, place === chosen)));
    const spans = SPANS.filter((span) => span < head || span === query.last);
    const spanChoices = spans.map((span) => choice("span", span, `last ${whole(span)}`, span === query.last));
    render("spans", spans.length > 0 && [choice("span", "", "all", query.last === null), spanChoices]);
    const subject = names.length && !chosen ? "The weighted sum of all reward functions" : `Reward: ${names[chosen] ?? run.reward_funcs[0]}`;
    const grain = curves.width > 1 ? ` Each point is the mean of ${curves.width} rounds.` : "";
    render("chart-note", head ? `${subject}.${grain}` : "The curves begin when the first round ends.");
    element.setAttribute("aria-label", `Up to round ${head}: training reward ${score(last(training))}, held-out score ${score(last(heldOut))}`);
  }

  new ResizeObserver(() => plot.setSize(size())).observe(element);
  addEventListener("themechange", () => plot.redraw(false));
  onPress("function", (place) => {
    chosen = Number(place);
    show(latest);
  });
  onPress("span", (span) => {
    setQuery({ last: Number(span) || null });
    show(latest);
  });
  return show;
}

const last = (values) => values.findLast((value) => value != null);

/** Formats a legend's value: the one under the pointer, or else the latest. */
const legend = (format) => (plot, value, series, place) => format(place == null ? last(plot.data[series]) : value);

function options(range) {
  const font = `12px ${getComputedStyle(document.body).fontFamily}`;
  const axis = { stroke: colour("--muted"), font, ticks: { show: false }, grid: { stroke: colour("--line"), width: 1 } };
  const line = (label, name, more) => ({ label, stroke: colour(name), width: 2, spanGaps: true, value: legend(score), ...more });
  const points = (name, size) => ({
    size,
    fill: colour(name),
    show: (plot, series) => plot.data[series].filter((value) => value != null).length <= MAX_MARKED_POINTS,
  });
  return {
    padding: [10, 22, 0, 0],
    cursor: { drag: { x: false }, y: false },
    scales: {
      x: { time: false, range },
      y: { range: (_, low, high) => [Math.min(0, low ?? 0), Math.max(1, high ?? 1)] },
    },
    axes: [
      { ...axis, size: 28, grid: { show: false }, incrs: [0, 1, 2, 3, 4, 5, 6].flatMap((power) => [1, 2, 5].map((step) => step * 10 ** power)) },
      { ...axis, size: 44, space: 40 },
    ],
    series: [
      { label: "Round", value: legend((round) => whole(round ?? 0)) },
      line("Held out", "--good", { width: 2.5, points: points("--good", 8) }),
      line("Training", "--training", { points: points("--training", 5) }),
      { ...line("Base model", "--muted", { width: 1.5, dash: [5, 5], points: { show: false } }), paths: horizontalLine },
    ],
  };
}

function horizontalLine(plot, series) {
  const [value] = plot.data[series];
  const stroke = new Path2D();
  if (value != null) {
    const y = plot.valToPos(value, "y", true);
    stroke.moveTo(plot.bbox.left, y);
    stroke.lineTo(plot.bbox.left + plot.bbox.width, y);
  }
  return { stroke };
}
