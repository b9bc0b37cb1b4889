// The table that breaks speculation down by tag, depth, temperature, context length, prompt and replica.

const DIMENSIONS = {
  tag: "By tag",
  depth: "By depth asked for",
  temperature: "By temperature",
  context_length: "By context length",
  prompt: "By kind of prompt",
  replica: "By replica",
};

// Ranges such as "<=512" and ">8192" sort by their bound, and names sort alphabetically.
function inOrder(a, b) {
  const bound = (label) => (label.startsWith(">") ? Infinity : Number(label.replace("<=", "")));
  return bound(a) - bound(b) || a.localeCompare(b);
}

function valueLabel(dimension, value) {
  if (dimension === "tag") return userText(value);
  if (dimension === "depth" && value === "0") return "0 (no speculation)";
  if (dimension === "temperature" && value === "<=0") return "0 (greedy)";
  return value.replace(/^<=/, "≤\u00a0").replace(/^>/, ">\u00a0");
}

// Returns a [label, counts] pair for each value of the dimension.
function labelledParts(view, dimension) {
  const parts = Object.entries(view.breakdowns[dimension])
    .sort(([a], [b]) => (dimension === "tag" ? a.localeCompare(b) : inOrder(a, b)))
    .map(([value, part]) => [valueLabel(dimension, value), part]);
  if (dimension !== "tag") return parts.length > 1 ? parts : []; // one row would repeat the total
  return view.untagged.num_rounds ? [[element("em", "", "untagged"), view.untagged], ...parts] : parts;
}

function breakdownRow(label, part, total) {
  const time = part.speculative_seconds > 1e-9 ? part.speculative_seconds / total.speculative_seconds : null;
  const marks = [...lossMarks(part), ...fewMarks(part.num_rounds)];
  return speedupRow([label, ...marks], part, [count(part.num_rounds), percent(time)]);
}

function showBreakdowns(view) {
  const groups = Object.entries(DIMENSIONS).flatMap(([dimension, title]) => {
    const rows = labelledParts(view, dimension).map(([label, part]) => breakdownRow(label, part, view.speculation));
    const name = Object.assign(heading("rowgroup", title), { colSpan: 6 });
    return rows.length ? [element("tbody", "", element("tr", "", name), ...rows)] : [];
  });
  const head = speedupHead("Traffic", "Rounds", "Time");
  const empty = element("caption", "note", "There was no traffic in this period.");
  fill(byId("breakdowns"), ...(groups.length ? [head, ...groups] : [empty]));
}
