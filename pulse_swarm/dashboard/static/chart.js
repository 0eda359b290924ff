// Training reward and held-out score by round.

const HEIGHT = 300;

const colour = (name) => () => getComputedStyle(document.documentElement).getPropertyValue(name);
const twoPlaces = (_, value) => (value == null ? "–" : value.toFixed(2));

/** Draws into `element`, and returns the function that shows a new state. */
export function learningChart(element) {
  let lastRound = 1;
  const axis = { stroke: colour("--muted"), grid: { stroke: colour("--line"), width: 1 }, ticks: { show: false } };
  const line = (label, name, size) => ({
    label,
    stroke: colour(name),
    width: 2,
    spanGaps: true,
    points: { size, fill: colour(name) },
    value: twoPlaces,
  });
  const options = {
    width: element.clientWidth,
    height: HEIGHT,
    cursor: { drag: { x: false } },
    scales: {
      x: { time: false, range: () => [0, lastRound] },
      y: { range: (_, low, high) => [Math.min(0, low ?? 0), Math.max(1, high ?? 1)] },
    },
    axes: [{ ...axis, size: 30, incrs: [1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 5e3, 1e4, 1e5] }, { ...axis, size: 40 }],
    series: [{ label: "round" }, line("training reward", "--reward", 5), line("held-out score", "--good", 8)],
  };
  const plot = new uPlot(options, [[], [], []], element);
  new ResizeObserver(() => plot.setSize({ width: element.clientWidth, height: HEIGHT })).observe(element);

  return (state) => {
    lastRound = Math.min(state.rounds, Math.max(20, state.round));
    const rounds = Array.from({ length: state.round + 1 }, (_, round) => round);
    const scores = new Map(state.evaluations.map(({ round, score }) => [round, score]));
    const rewards = [null, ...state.history.map(({ reward }) => reward)];
    plot.setData([rounds, rewards, rounds.map((round) => scores.get(round) ?? null)]);
  };
}
