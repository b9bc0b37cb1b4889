// Starts the polling, redraws the panels for the chosen period, and marks the stale panels.

const period = byId("window");
// The address holds the period, so that a reload or a shared link keeps it.
period.value = new URLSearchParams(location.search).get("period");
if (!period.value) period.value = "all";
const doctorRoute = () => `doctor?period=${period.value}`;
const feeds = { stats: new Feed("stats", show), doctor: new Feed(doctorRoute(), show) };

function showStats(stats) {
  const view = stats.recent[period.value] ?? stats;
  fill(byId("model"), stats.model);
  showFigures(stats, view);
  showPositions(view.speculation);
  showPhases(view.time);
  showProposers(stats, view);
  showBreakdowns(view);
  showLearning(stats.learning);
}

function serverTroubles({ replicas }) {
  if (!replicas.length) return ["No replica is reporting, so the server may not be serving."];
  const errors = new Set(replicas.map((replica) => replica.proposer_error).filter(Boolean));
  return [...errors].map((error) => `The last change of proposers failed: ${error}`);
}

// A panel names the feed that it shows in `data-feed`.
function showFreshness() {
  for (const panel of document.querySelectorAll("[data-feed]")) {
    const { stale, answer, age } = feeds[panel.dataset.feed];
    const warning = answer ? `Stale: ${ago(age / 1000)} old` : "No answer";
    panel.classList.toggle("stale", stale);
    fill(panel.querySelector(".age"), ...(stale ? [warning] : []));
  }
  const troubles = Object.entries(feeds).flatMap(([name, { error }]) => (error ? [`/${name} ${error}`] : []));
  if (feeds.stats.answer && !feeds.stats.stale) troubles.push(...serverTroubles(feeds.stats.answer));
  fill(byId("trouble"), ...troubles.map((trouble) => element("p", "", trouble)));

  const live = Object.values(feeds).some((feed) => feed.answer && !feed.stale);
  const stale = Object.values(feeds).some((feed) => feed.stale);
  const status = stale ? (live ? "Partly stale" : "Stale") : live ? "Live" : "Connecting";
  byId("status").className = stale ? "warning" : live ? "good" : "";
  fill(byId("status"), status);
}

function show() {
  showFreshness();
  showDiagnosis(feeds.doctor.answer);
  if (feeds.stats.answer) showStats(feeds.stats.answer);
}

function tick() {
  if (document.hidden) return;
  Object.values(feeds).forEach((feed) => feed.poll());
  showFreshness();
}

// A `/stats` answer covers every period, but `/doctor` must be asked again for the new period.
function changePeriod() {
  const address = new URL(location);
  address.searchParams.set("period", period.value);
  history.replaceState(null, "", address);
  feeds.doctor.follow(doctorRoute());
  Object.values(feeds).forEach((feed) => feed.ask());
  show();
}

period.addEventListener("change", changePeriod);
document.addEventListener("visibilitychange", tick);
setInterval(tick, 500);
tick();
