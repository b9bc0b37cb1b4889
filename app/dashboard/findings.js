// The doctor's findings, in the server's order: the finding that would save most time comes first.

// The doctor writes commands between backticks.
function withCode(sentence) {
  return sentence.split("`").map((piece, index) => (index % 2 ? element("code", "", piece) : piece));
}

function finding({ severity, message, advice }) {
  return element(
    "li",
    severity,
    element("p", "", severity === "warning" ? mark("warning", "Warning") : mark("", "Note"), " ", message),
    element("p", "note", ...withCode(advice)),
  );
}

function showDiagnosis(diagnosis) {
  const allWell = diagnosis?.pays && !diagnosis.findings.length ? " Nothing needs changing." : "";
  fill(byId("summary"), diagnosis ? diagnosis.summary + allWell : "There is no diagnosis of this period yet.");
  fill(byId("findings"), ...(diagnosis?.findings ?? []).map(finding));
}
