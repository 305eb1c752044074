// Numbers and times as people read them.

const NO_GAIN = 1.15;
const three = (value) => Number(value.toPrecision(3)).toLocaleString("en");

export function duration(ms) {
  if (ms == null) return "–";
  if (ms < 0.9995) return `${three(ms * 1000)} µs`;
  if (ms < 999.5) return `${three(ms)} ms`;
  return ms < 120_000 ? `${three(ms / 1000)} s` : `${three(ms / 60_000)} min`;
}

export function bytes(count) {
  if (count == null) return "–";
  const [unit, size] = [["GB", 1e9], ["MB", 1e6], ["kB", 1e3]].find(([, s]) => count >= 0.9995 * s) ?? ["bytes", 1];
  return `${three(count / size)} ${unit}`;
}

export function compact(count) {
  return new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format(count);
}

export function times(ratio) {
  return `${ratio.toFixed(ratio < 9.995 ? 2 : 1)}×`;
}

export function interval({ low, high }) {
  return `${times(low)} to ${times(high)}`;
}

// What may be said of a speed-up, as `Timing.claim` decides it: a figure, a line under it, and whether it is a gain.
export function claim(timing, { speedup }) {
  if (timing.contention) return { figure: "Inconclusive", detail: "the machine was busy", isGain: false };
  const solo = timing.solo_ms?.median / timing.kernel_ms.median;
  const wobble = timing.steady ? 1 : Math.max(solo, 1 / solo) || Infinity;
  const [low, high] = [speedup.low / wobble, speedup.high * wobble];
  if (low <= 1 && high > NO_GAIN) return { figure: "Inconclusive", detail: interval({ low, high }), isGain: false };
  if (timing.steady) return { figure: times(speedup.median), detail: interval(speedup), isGain: low > 1 };
  const bound = low >= 10 ? `≥ ${Math.floor(low)}×` : low > 1 ? `≥ ${times(Math.floor(100 * low) / 100)}` : `≤ ${times(high)}`;
  return { figure: bound, detail: "its times were unsteady", isGain: low > 1 };
}

// A timing from a busy machine has no figure to show.
export function quiet(timing) {
  return timing?.contention ? null : timing;
}

export function dollars(usd) {
  return `$${usd.toFixed(usd && usd < 1 ? 4 : 2)}`;
}

export function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

export function ago(timestamp) {
  const seconds = (Date.now() - Date.parse(timestamp)) / 1000;
  const [unit, size] = [["day", 86_400], ["hour", 3600], ["minute", 60]].find(([, s]) => Math.abs(seconds) >= s) ?? [];
  if (!unit) return Number.isNaN(seconds) ? "" : "just now";
  return new Intl.RelativeTimeFormat("en").format(-Math.trunc(seconds / size), unit);
}

export function clock(timestamp) {
  return new Date(timestamp).toLocaleTimeString("en-GB");
}

export function hardware({ name, target, emulates }) {
  return emulates ? `${emulates.name} (${emulates.target}), emulated on ${name}` : `${name} (${target})`;
}

// What a kernel was judged under, where that is not the problem file as it stands.
export function conditions({ eval: isEval, tf32, freeze, backward, max_autotune: isTuned, sizes }) {
  const changed = Object.entries(sizes).map(([name, value]) => `${name}=${value}`).join(", ");
  return [backward && "forward and backward", isEval && "eval mode", tf32 && "TF32 allowed", freeze && "weights frozen", changed && `sizes changed: ${changed}`, isTuned && "max-autotune timed too"].filter(Boolean);
}

// In a word, what a reply says of the work. A `result` need not be a success.
export function stateOf({ payload_type: type, payload }) {
  if (payload.outcome === "unverified") return payload.outcome;
  if (type === "error") return { CancelledError: "cancelled", UndecidedError: "undecided" }[payload.kind] ?? "failed";
  if (payload.finding) return ["rejected", "undecided"].includes(payload.finding) ? payload.finding : "accepted";
  if (typeof payload.verdict === "string") return payload.verdict;
  return payload.narration?.verdict ?? (payload.outcome && payload.outcome !== "done" ? payload.outcome : "answered");
}

const TONES = {
  good: ["kernel", "partial", "accepted", "correct", "answered", "improved"],
  bad: ["failed", "rejected", "bad reply", "regressed", "not delivered", "turn limit", "length", "refusal"],
  busy: ["running", "waiting", "sending"],
};

export function toneOf(state) {
  return Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "";
}
