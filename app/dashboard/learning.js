// The panel for online learning: each trainer's state, learning curve and latest trials.

const STATES = {
  starting: "The trainer is starting.",
  collecting: "The trainer is waiting for more requests to learn from.",
  giving_way: "The trainer has paused to give way to requests.",
  training: "The trainer is training a copy.",
  scoring: "The trainer is scoring versions on requests that they have not seen.",
  down: "The trainer is down. Requests go on without it.",
};
const OUTCOMES = {
  promoted: "Copy promoted",
  deferred: "Copy is better, and still gaining",
  declined: "Copy declined",
  confirmed: "Confirmed against the version before",
  rolled_back: "Rolled back to the version before",
};
const LISTED_TRIALS = 5;

const moment = ({ time }) => new Date(1000 * time).toLocaleString("en", { dateStyle: "medium", timeStyle: "short" });

function trialTable(curve) {
  const titles = ["Latest trials", "Trained on", "Scored on", "Serving", "Its rival", "Noise"];
  const row = ({ outcome, trained_on, scored_on, serving, candidate, noise }) => {
    const cells = [count(trained_on), count(scored_on), number(serving, 2), number(candidate, 2), `±${number(noise, 2)}`];
    return element("tr", "", heading("row", OUTCOMES[outcome]), ...cells.map((cell) => element("td", "", cell)));
  };
  const head = element("thead", "", element("tr", "", ...titles.map((title) => heading("col", title))));
  return element("table", "", head, element("tbody", "", ...curve.slice(-LISTED_TRIALS).reverse().map(row)));
}

// How far the trainer is on the way to its next trial.
function progress({ epoch, trained, to_train, seconds_left }) {
  if (!to_train) return [];
  const left = seconds_left == null ? "" : ` The next trial ends after about ${ago(seconds_left)} of idle time.`;
  return [element("p", "progress", `Pass ${epoch}: ${count(trained)} of ${counted(to_train, "request")} done.${left}`)];
}

function learner([name, status]) {
  const { state, version, promotions, rollbacks, buffered, set_aside, curve, error } = status;
  const standing =
    `${version ? `Version ${version}` : "The model as it came"} is serving, after ` +
    `${counted(promotions, "promotion")} and ${counted(rollbacks, "rollback")}. ` +
    `The buffer holds ${counted(buffered, "request")}, with ${count(set_aside)} set aside for scoring.`;
  const span = curve.length ? [...new Set([curve[0], curve.at(-1)].map(moment))].join(" to ") : "";
  return element(
    "article",
    "",
    element("h3", "", userText(name), ...(state === "down" ? [" ", mark("bad", "✕ down now")] : [])),
    element("p", "", `${STATES[state]} ${standing}`),
    ...progress(status),
    ...(error ? [element("p", "", mark("bad", "Error"), " ", userText(error))] : []),
    ...(curve.length
      ? [note(`${counted(curve.length, "trial")}: ${span}.`), ...learningCurve(curve), trialTable(curve)]
      : [note("There has been no trial yet.")]),
  );
}

function showLearning({ proposers }) {
  const learners = Object.entries(proposers).map(learner);
  byId("learning").hidden = !learners.length;
  fill(byId("learners"), ...learners);
}
