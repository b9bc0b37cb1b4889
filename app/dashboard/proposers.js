// The table of proposers, and the reasons why rounds ran without a proposer.

const FALLBACKS = {
  not_paying: "its guesses did not repay their cost",
  draft_too_slow: "it was too slow to pay",
  load: "the batch already filled the device",
  draft_lost: "it was dead, restarting or late",
  draft_memory: "its cache was full",
  draft_context: "the request was longer than its context",
};
const BUILT_IN = ["grammar", "prediction"]; // These proposers run without being configured.

// These badges show the proposer's current state, whatever period is selected.
function presenceMarks(name, replicas) {
  const copies = replicas.flatMap((replica) => replica.proposers.filter((each) => each.name === name));
  const down = copies.filter((each) => !each.available).length;
  if (down) return [mark("bad", down < copies.length ? `✕ down now on ${down} of ${copies.length}` : "✕ down now")];
  return replicas.length && !copies.length && !BUILT_IN.includes(name) ? [mark("", "removed")] : [];
}

function proposerRow(name, stats, view) {
  const part = view.breakdowns.proposer[name] ?? {};
  const { useless, switched_off, declined_rounds, num_rounds } = view.proposers[name] ?? {};
  const declined = declined_rounds / num_rounds;
  const label = [
    userText(name),
    ...presenceMarks(name, stats.replicas),
    ...(switched_off ? [mark("warning", "switched off")] : []),
    ...(useless ? [mark("warning", "rarely right")] : []),
    ...lossMarks(part),
    ...fewMarks(part.num_drafts),
    ...(declined >= 0.01 ? [note(`Left out of ${percent(declined)} of its rounds, where it would not have paid.`)] : []),
  ];
  return speedupRow(label, part, [count(part.num_drafts ?? 0), count(part.num_accepted_tokens ?? 0)]);
}

function showProposers(stats, view) {
  const names = new Set([
    ...stats.replicas.flatMap((replica) => replica.proposers.map((each) => each.name)),
    ...Object.keys(view.breakdowns.proposer),
  ]);
  const rows = [...names].map((name) => proposerRow(name, stats, view));
  const table = [speedupHead("Proposer", "Drafts", "Accepted tokens"), element("tbody", "", ...rows)];
  fill(byId("proposers"), ...(rows.length ? table : [element("caption", "note", "None is running.")]));

  const causes = Object.entries(view.fallbacks).sort(([, a], [, b]) => b - a);
  const line = ([cause, rounds]) => note(`A proposer missed ${counted(rounds, "round")}: ${FALLBACKS[cause] ?? cause}.`);
  fill(byId("fallbacks"), ...causes.map(line));
}
