// An agent's reply in words.

// An analysis has its parts at the top, or under `analysis` and `narration`.
function analysisLines(report) {
  const parts = [report, report.analysis, report.narration, report.comparison, report.narration?.comparison].filter(Boolean);
  const section = (title, name, line) => {
    const lines = [...new Set(parts.flatMap((part) => part[name] ?? []).map(line))];
    return lines.length > 0 && `${title}\n${lines.map((text) => `• ${text}`).join("\n")}`;
  };
  const lack = ({ what, how }) => (how ? `${what}: ${how}` : what);
  return [
    report.summary,
    report.explanation,
    section("What happened", "story", String),
    section("Changes", "changes", ({ title, how }) => `${title}: ${how}`),
    section("Findings", "findings", ({ kernel, text }) => (kernel ? `${kernel}: ${text}` : text)),
    section("To record", "collect", lack),
    section("Missing from the input", "missing", lack),
    section("Notes", "notes", String),
  ];
}

export function gistOf({ payload }) {
  if ("explanation" in payload) return analysisLines(payload).filter(Boolean).join("\n\n");
  if ("cancelled" in payload) return payload.cancelled ? `${payload.id} was cancelled.` : `${payload.id} had already finished.`;
  const data = payload.data != null && JSON.stringify(payload.data, null, 2);
  return String(payload.message || data || (payload.diagnosis ?? payload.reason ?? payload.sketch ?? payload.receipt?.summary ?? ""));
}
