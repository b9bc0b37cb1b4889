// The SVG chart of a proposer's learning. Coordinates are percentages, so it fits any width without scaling its text.

const SHAPES = {
  serving: "M-3 -3H3V3H-3Z",
  copy: "M-3.5 0a3.5 3.5 0 1 0 7 0a3.5 3.5 0 1 0 -7 0",
  noise: "M0 -6V6M-6 -6H6M-6 6H6",
  cap: "M-9 0H9",
  promoted: "M0 -8L7 5H-7Z",
  rolled_back: "M-6 -6L6 6M-6 6L6 -6",
};
const LEGEND = {
  serving: "serving version",
  copy: "copy in training",
  noise: "noise (one standard error)",
  promoted: "promoted",
  rolled_back: "rolled back",
};

// These trials score the copy in training. The others check a promoted version against its predecessor.
const triesCopy = (trial) => ["promoted", "deferred", "declined"].includes(trial.outcome);

function drawn(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const shape = (kind, x, y) => drawn("svg", { x, y }, drawn("path", { class: `ink ${kind}`, d: SHAPES[kind] }));
const segment = (kind, x1, y1, x2, y2) => drawn("line", { class: kind, x1, y1, x2, y2 });

// Returns round-numbered ticks that enclose the values, and a function from a value to its fraction of the axis.
function axis(values, leastStep) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const rough = Math.max((high - low) / 4, leastStep);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.floor(low / step);
  const steps = Math.max(1, Math.ceil(high / step) - first);
  const ticks = Array.from({ length: steps + 1 }, (_, index) => (first + index) * step);
  return { ticks, share: (value) => (value / step - first) / steps };
}

function learningCurve(curve) {
  const tries = curve.filter(triesCopy);
  const extremes = tries.flatMap(({ candidate, noise }) => [candidate - noise, candidate + noise]);
  const across = axis([0, ...curve.map((trial) => trial.trained_on)], 1);
  const up = axis([...curve.map((trial) => trial.serving), ...extremes], 0.1);
  const x = (value) => `${100 * across.share(value)}%`;
  const y = (value) => `${100 * (1 - up.share(value))}%`;

  // `trained_on` can fall when a trainer restarts, and no segment is drawn backwards.
  const line = (kind, trials, key) =>
    trials.slice(1).flatMap((to, index) => {
      const from = trials[index];
      const ends = [x(from.trained_on), y(from[key]), x(to.trained_on), y(to[key])];
      return to.trained_on < from.trained_on ? [] : [segment(`ink ${kind}`, ...ends)];
    });
  const points = (trials, key, plain, outcome) =>
    trials.map((trial) => shape(trial.outcome === outcome ? outcome : plain, x(trial.trained_on), y(trial[key])));

  const chart = drawn(
    "svg",
    { class: "curve", role: "img", "aria-label": "The learning curve. The table below has its latest trials." },
    ...up.ticks.flatMap((tick) => [
      segment("grid", 0, y(tick), "100%", y(tick)),
      drawn("text", { x: -10, y: y(tick), dy: 4, "text-anchor": "end" }, number(tick, 1)),
    ]),
    ...across.ticks.map((tick) => drawn("text", { x: x(tick), y: "100%", dy: 20, "text-anchor": "middle" }, count(tick))),
    ...tries.flatMap(({ trained_on, candidate, noise }) => [
      segment("ink noise", x(trained_on), y(candidate - noise), x(trained_on), y(candidate + noise)),
      ...[-noise, noise].map((offset) => shape("cap", x(trained_on), y(candidate + offset))),
    ]),
    ...line("serving", curve, "serving"),
    ...line("copy", tries, "candidate"),
    ...points(curve, "serving", "serving", "rolled_back"),
    ...points(tries, "candidate", "copy", "promoted"),
  );
  const keys = Object.entries(LEGEND).map(([kind, words]) =>
    element("span", "", drawn("svg", { "aria-hidden": true }, shape(kind, "50%", "50%")), words),
  );
  return [note("Tokens per round, against requests trained on"), chart, element("p", "note legend", ...keys)];
}
