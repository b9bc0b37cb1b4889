// Formats numbers and builds DOM elements. Tags, names and errors come from users, so no text is parsed as HTML.

const NONE = "–";

const byId = (id) => document.getElementById(id);
const number = (value, digits, unit = "") => (value == null ? NONE : value.toFixed(digits) + unit);
const percent = (share) => number(share == null ? null : 100 * share, 0, "%");
const sum = (values) => values.reduce((total, value) => total + value, 0);

function count(value) {
  return value.toLocaleString("en", value < 1e5 ? {} : { notation: "compact", maximumSignificantDigits: 3 });
}

const counted = (value, one, many = `${one}s`) => `${count(value)} ${value === 1 ? one : many}`;
const rate = (value) => (value >= 100 ? count(Math.round(value)) : number(value, 1));

function duration(seconds) {
  if (seconds == null) return NONE;
  if (seconds < 0.9995) return number(1000 * seconds, 0, "\u00a0ms");
  return number(seconds, seconds < 10 ? 1 : 0, "\u00a0s");
}

const ago = (seconds) => (seconds < 120 ? number(seconds, 0, "\u00a0s") : number(seconds / 60, 0, "\u00a0min"));

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// Replaces children only if they changed, so that a selection survives and a screen reader does not repeat them.
function fill(target, ...children) {
  const next = target.cloneNode(false);
  next.append(...children);
  if (!next.isEqualNode(target)) target.replaceChildren(...next.childNodes);
}

const note = (text) => element("p", "note", text);
const mark = (kind, text) => element("span", `mark ${kind}`, text);
const userText = (text) => element("bdi", "name", text);
