// What the tables share: their last three columns, and the badges for a slowdown or for too few rounds.

const FEW_ROUNDS = 30;

// A speedup that is shown as 1.00x is not called a loss.
const loses = (part) => part.speedup != null && part.speedup < 0.995;
const lossMarks = (part) => (loses(part) ? [mark("bad", "▼ loses")] : []);
const fewMarks = (rounds) => (rounds > 0 && rounds < FEW_ROUNDS ? [mark("", "few rounds")] : []);

function heading(scope, ...children) {
  return Object.assign(element("th", "", ...children), { scope });
}

function speedupHead(...ownTitles) {
  const titles = [...ownTitles, "Tokens per round", "First guess right", "Speedup"];
  return element("thead", "", element("tr", "", ...titles.map((title) => heading("col", title))));
}

function speedupRow(label, part, ownCells) {
  const figures = [...ownCells, number(part.tokens_per_round, 2), percent(part.hit_rate), number(part.speedup, 2, "x")];
  const cells = figures.map((figure) => element("td", "", figure));
  return element("tr", loses(part) ? "loses" : "", heading("row", ...label), ...cells);
}
