// The table that breaks speculation down by tag, adapter, depth, temperature, context length, prompt and replica.

const DIMENSIONS = {
  tag: "By tag",
  adapter: "By adapter",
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

// The slowest traffic comes first. Traffic whose speed is unknown, or may be chance, comes last.
function worstFirst([, a], [, b]) {
  const doubt = (part) => (part.speedup == null ? 2 : Number(part.num_rounds < FEW_ROUNDS));
  return doubt(a) - doubt(b) || (a.speedup ?? 0) - (b.speedup ?? 0);
}

// Spaces that a page would hide, and characters that print nothing, are shown, so that no two tags look alike.
function visible(tag) {
  const shown = (unseen) => (unseen === " " ? "␣" : `⟨U+${unseen.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}⟩`);
  return tag.replace(/^ | $| (?= )|(?<= ) |[^\S ]|\p{C}|␣/gu, shown);
}

function valueLabel(dimension, value) {
  if (dimension === "tag" || dimension === "adapter") return userText(visible(value));
  if (dimension === "depth" && value === "0") return "0 (no speculation)";
  if (dimension === "temperature" && value === "<=0") return "0 (greedy)";
  return value.replace(/^<=/, "≤\u00a0").replace(/^>/, ">\u00a0");
}

// Returns a [label, counts] pair for each value of the dimension.
function labelledParts(view, dimension) {
  const parts = Object.entries(view.breakdowns[dimension])
    .sort(([a], [b]) => inOrder(a, b))
    .map(([value, part]) => [valueLabel(dimension, value), part]);
  if (dimension === "adapter") return parts.sort(worstFirst);
  if (dimension !== "tag") return parts.length > 1 ? parts : []; // one row would repeat the total
  if (view.untagged.num_rounds) parts.push([element("em", "", "untagged"), view.untagged]);
  return parts.sort(worstFirst);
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
