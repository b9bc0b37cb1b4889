"use strict";
// Tags come from clients, so everything is put into the page as text, never as markup.

const REFRESH_MS = 2000;
const byId = (id) => document.getElementById(id);
const number = (value, digits, unit = "") => (value == null ? "–" : value.toFixed(digits) + unit);
const percent = (value) => number(value == null ? null : 100 * value, 0, "%");
const words = (name) => name.replaceAll("_", " ");

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function bar(label, share, text, paleShare = 0) {
  const fills = [element("div", "pale"), element("div", "")];
  [paleShare, share].forEach((width, index) => (fills[index].style.width = `${100 * width}%`));
  return [element("span", "", label), element("div", "track", ...fills), element("span", "value", text)];
}

function showFigures(stats, total) {
  const figures = {
    "Speedup over plain decoding": number(total.speedup, 2, "x"),
    "Mean acceptance length": number(total.mean_acceptance_length, 2),
    "First guess right": percent(total.hit_rate),
    "Drafts": total.num_drafts.toLocaleString("en"),
    "Running / waiting": `${stats.requests.running} / ${stats.requests.waiting}`,
  };
  const tile = ([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value));
  byId("figures").replaceChildren(...Object.entries(figures).map(tile));
}

function showPositions(total) {
  const bars = total.num_accepted_tokens_per_pos.flatMap((count, index) => {
    const share = count / total.num_drafts;
    return bar(String(index + 1), share, percent(share), total.num_drafts_per_pos[index] / total.num_drafts);
  });
  byId("positions").replaceChildren(...(bars.length ? bars : ["No drafts yet."]));
}

function showTime(view) {
  const phases = Object.entries(view.time.phase_seconds);
  const whole = phases.reduce((sum, [, seconds]) => sum + seconds, 0);
  const rounds = view.time.decode_rounds;
  const bars = phases.flatMap(([name, seconds]) => bar(name, seconds / whole, number((1000 * seconds) / rounds, 1)));
  byId("phases").replaceChildren(...(rounds ? bars : ["No rounds yet."]));
  const fallbacks = Object.entries(view.fallbacks).map(([cause, count]) => `${words(cause)} ${count}`);
  byId("fallbacks").textContent = `Rounds without a proposer: ${fallbacks.join(", ") || "none"}.`;
}

// Bands such as "<=512" and ">8192" go by their bound, and names by the alphabet.
function inOrder(a, b) {
  const bound = (label) => (label.startsWith(">") ? Infinity : Number(label.replace("<=", "")));
  return bound(a) - bound(b) || a.localeCompare(b);
}

function showBreakdowns(view) {
  const rows = Object.entries(view.breakdowns).flatMap(([dimension, parts]) => {
    const entries = Object.entries(parts).sort(([a], [b]) => inOrder(a, b));
    if (entries.length < 2 && !["tag", "proposer"].includes(dimension)) return []; // it would repeat the total
    return entries.map(([value, part]) => {
      const hitRate = dimension === "proposer" ? view.proposers[value]?.hit_rate : part.hit_rate;
      const cells = [words(dimension), value, String(part.num_rounds), number(part.tokens_per_round, 2)];
      cells.push(percent(hitRate), number(part.speedup, 2, "x"));
      return element("tr", "", ...cells.map((cell) => element("td", "", cell)));
    });
  });
  byId("breakdowns").replaceChildren(...rows);
}

function showDiagnosis(diagnosis) {
  byId("summary").textContent = diagnosis.summary + (diagnosis.findings.length ? "" : " Nothing needs changing.");
  const items = diagnosis.findings.map((finding) => {
    const gain = finding.predicted_gain ? ` Predicted gain: ${number(finding.predicted_gain, 2, "x")}.` : "";
    return element("li", finding.severity, element("p", "", finding.message), element("p", "note", finding.advice + gain));
  });
  byId("findings").replaceChildren(...items);
}

async function read(route) {
  // Relative to the page, less any password in its address, which fetch refuses.
  const response = await fetch(new URL(route, location.origin + location.pathname), { signal: AbortSignal.timeout(30000) });
  if (!response.ok) throw new Error(`${route} answered ${response.status}`);
  return response.json();
}

async function refresh() {
  try {
    const [stats, diagnosis] = await Promise.all([read("stats"), read("doctor")]);
    const view = stats.recent[byId("window").value] ?? stats;
    byId("model").textContent = stats.model;
    showFigures(stats, view.speculation);
    showDiagnosis(diagnosis);
    showPositions(view.speculation);
    showTime(view);
    showBreakdowns(view);
    byId("status").replaceChildren("Live");
    byId("status").className = "";
  } catch (error) {
    byId("status").replaceChildren(`No answer from the server: ${error.message}`);
    byId("status").className = "lost";
  }
}

async function keepRefreshing() {
  if (!document.hidden) await refresh();
  setTimeout(keepRefreshing, REFRESH_MS);
}

byId("window").addEventListener("change", refresh);
keepRefreshing();
