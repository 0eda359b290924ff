// The charts by round: of the rewards, in all or for one function, and of one training metric. Both mark amendments.

import { byId, choice, h, onPress, render } from "./dom.js";
import { figure, score, whole } from "./format.js";

const SPANS = [100, 1000];
const MIN_ROUNDS_ON_AXIS = 10;
const MAX_MARKED_POINTS = 60;
const AMENDMENTS_NAMED = 3;

const style = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);
const colour = (name) => () => style(name);

/** Creates the chart, and returns the function that shows new sections in it. */
export function rewardChart(query, setQuery) {
  const element = byId("chart");
  let [chosen, latest] = [0, null];
  const series = [
    line("Held out", "--good", { width: 2.5, points: points("--good", 8), gaps: scoreGaps(() => latest), spanGaps: false }),
    line("Training", "--training", { points: points("--training", 5) }),
    { ...line("Base model", "--muted", { width: 1.5, dash: [5, 5], points: { show: false } }), paths: horizontalLine },
  ];
  const draw = chartIn(element, series, (low, high) => [Math.min(0, low ?? 0), Math.max(1, high ?? 1)], { size: 44 });

  function show(sections) {
    const { run, curves } = (latest = sections);
    const { rounds } = curves;
    const head = rounds.at(-1);
    if (chosen >= curves.rewards.length) chosen = 0;
    const { training, held_out: heldOut, base } = curves.rewards[chosen];
    draw(sections, [heldOut, training, rounds.map(() => base)]);

    const names = curves.rewards.length > 1 ? ["total", ...run.reward_funcs] : [];
    render("functions", names.map((name, place) => choice("function", place, name, place === chosen)));
    const spans = SPANS.filter((span) => span < head || span === query.last);
    const spanChoices = spans.map((span) => choice("span", span, `last ${whole(span)}`, span === query.last));
    render("spans", spans.length > 0 && [choice("span", "", "all", query.last === null), spanChoices]);
    const subject = names.length && !chosen ? "The weighted sum of all reward functions" : `Reward: ${names[chosen] ?? run.reward_funcs[0]}`;
    const grain = curves.width > 1 ? ` Each point is the mean of ${curves.width} rounds.` : "";
    const amended = curves.amendments.slice(-AMENDMENTS_NAMED).map(describeAmendment).join("");
    render("chart-note", head ? `${subject}.${grain}${amended}` : "The curves begin when the first round ends.");
    element.setAttribute("aria-label", `Up to round ${head}: training reward ${score(last(training))}, held-out score ${score(last(heldOut))}`);
  }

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

/** Creates the chart of the metric that the reader chooses, and returns the function that shows new sections in it. */
export function metricChart(setQuery) {
  const [element, menu] = [byId("metric-chart"), byId("metric")];
  const series = [line("Mean", "--training", { value: legend(figure), points: points("--training", 5) })];
  const range = (low, high) => (low || high ? [Math.min(0, 1.1 * low), Math.max(0, 1.1 * high)] : [0, 1]);
  const draw = chartIn(element, series, range, { size: 56, values: (_, ticks) => ticks.map(figure) });
  menu.addEventListener("change", () => setQuery({ metric: menu.value }));
  return (sections) => {
    const { names, name, values } = sections.curves.metric;
    render("metric", names.map((each) => h("option", { value: each }, each)));
    menu.hidden = !names.length;
    if (document.activeElement !== menu) menu.value = name;
    draw(sections, [values]);
    element.setAttribute("aria-label", `${name}: ${figure(last(values))}`);
  };
}

/** Creates a chart over the rounds, and returns the function that draws sections' values in it. */
function chartIn(element, series, yRange, yAxis) {
  const size = () => ({ width: element.clientWidth, height: Math.min(290, 0.7 * element.clientWidth) });
  const font = `12px ${getComputedStyle(document.body).fontFamily}`;
  const axis = { stroke: colour("--muted"), font, ticks: { show: false }, grid: { stroke: colour("--line"), width: 1 } };
  let [range, amendments] = [[0, MIN_ROUNDS_ON_AXIS], []];
  const options = {
    padding: [10, 22, 0, 0],
    cursor: { drag: { x: false }, y: false },
    scales: { x: { time: false, range: () => range }, y: { range: (_, low, high) => yRange(low, high) } },
    axes: [
      { ...axis, size: 28, grid: { show: false }, incrs: [0, 1, 2, 3, 4, 5, 6].flatMap((power) => [1, 2, 5].map((step) => step * 10 ** power)) },
      { ...axis, space: 40, ...yAxis },
    ],
    series: [{ label: "Round", value: legend((round) => whole(round ?? 0)) }, ...series],
    hooks: { drawAxes: [(plot) => markAmendments(plot, amendments)] },
  };
  const plot = new uPlot({ ...size(), ...options }, options.series.map(() => []), element);
  new ResizeObserver(() => plot.setSize(size())).observe(element);
  addEventListener("themechange", () => plot.redraw(false));
  return ({ run, curves }, values) => {
    const head = curves.rounds.at(-1);
    [range, amendments] = [[curves.rounds[0], Math.max(head, Math.min(run.rounds, MIN_ROUNDS_ON_AXIS))], curves.amendments];
    plot.setData([curves.rounds, ...values]);
    plot.setLegend({ idx: plot.cursor.idx });
  };
}

const last = (values) => values.findLast((value) => value != null);

/** Formats a legend's value: the one under the pointer, or else the latest. */
const legend = (format) => (plot, value, series, place) => format(place == null ? last(plot.data[series]) : value);

const line = (label, name, more) => ({ label, stroke: colour(name), width: 2, spanGaps: true, value: legend(score), ...more });

const points = (name, size) => ({
  size,
  fill: colour(name),
  show: (plot, series) => plot.data[series].filter((value) => value != null).length <= MAX_MARKED_POINTS,
});

function describeAmendment({ round, changes, new_scores: restarts }) {
  return ` Amended from round ${whole(round)}: ${changes.join(", ") || "settings"}${restarts ? " (scores begin afresh)" : ""}.`;
}

/** Draws a dashed line before the first round of each amendment. */
function markAmendments(plot, amendments) {
  const { ctx, bbox } = plot;
  ctx.save();
  ctx.strokeStyle = style("--muted");
  ctx.lineWidth = devicePixelRatio;
  ctx.setLineDash([3 * devicePixelRatio, 3 * devicePixelRatio]);
  for (const x of amendments.map(({ round }) => plot.valToPos(round - 0.5, "x", true))) {
    if (x >= bbox.left) ctx.stroke(new Path2D(`M${x} ${bbox.top}v${bbox.height}`));
  }
  ctx.restore();
}

/** Breaks the line of scores between two that do not compare, and nowhere else. */
function scoreGaps(sections) {
  return (plot, series) => {
    const scored = plot.data[0].filter((_, place) => plot.data[series][place] != null);
    const restarts = (sections()?.curves.amendments ?? []).filter((each) => each.new_scores);
    const pairs = restarts.map(({ round }) => [scored.findLast((each) => each < round), scored.find((each) => each >= round)]);
    return pairs.filter((pair) => !pair.includes(undefined)).map((pair) => pair.map((round) => plot.valToPos(round, "x", true)));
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
