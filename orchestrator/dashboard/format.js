// Numbers and times as people read them.

const three = (value) => Number(value.toPrecision(3)).toLocaleString("en");

export function duration(ms) {
  if (ms == null) return "–";
  if (ms < 0.9995) return `${three(ms * 1000)} µs`;
  if (ms < 999.5) return `${three(ms)} ms`;
  return ms < 120_000 ? `${three(ms / 1000)} s` : `${three(ms / 60_000)} min`;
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

const TONES = {
  good: ["idle", "kernel", "partial", "accepted", "correct"],
  bad: ["error", "failed", "rejected", "bad reply"],
  busy: ["running", "created"],
};

export function toneOf(state) {
  return Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "";
}
