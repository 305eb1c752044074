// The two plots of a run. Both axes that span decades are logarithmic.
import { h } from "../widgets/dom.js";
import { claim, compact, duration, quiet } from "../widgets/format.js";

const PLOT = { width: 480, height: 250, left: 52, right: 466, top: 14, bottom: 212 };
const SERIES = { eager: "eager", "torch.compile": "compiled", "torch.compile with freezing": "compiled", "mindspore.jit": "compiled" };

function logScale(low, high, from, to) {
  return (value) => from + ((to - from) * Math.log(value / low)) / Math.log(high / low);
}

function logTicks(low, high) {
  const decades = Math.log10(high / low);
  const steps = decades < 0.7 ? [1, 1.5, 2, 3, 4, 6, 8] : decades < 2.2 ? [1, 2, 5] : [1];
  const found = [];
  for (let power = Math.floor(Math.log10(low)); 10 ** power <= high; power++) found.push(...steps.map((s) => s * 10 ** power));
  return found.filter((tick) => tick >= low && tick <= high);
}

function gridLine(y, label, kind = "grid") {
  return [h("line", { class: kind, x1: PLOT.left, x2: PLOT.right, y1: y, y2: y }), h("text.tick", { x: PLOT.left - 7, y: y + 4, "text-anchor": "end" }, label)];
}

function plot(description, legend, ...marks) {
  return h(
    "figure.plot",
    h("svg", { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": description }, marks),
    h("figcaption", legend.map(([kind, name]) => h("span.key", { class: kind }, name))),
  );
}

export function speedupPlot(attempts) {
  const compiler = attempts.flatMap((attempt) => Object.keys(attempt.timing?.baselines ?? {})).find((name) => name !== "eager") ?? "torch.compile";
  const ratios = attempts.flatMap((attempt) => Object.values(quiet(attempt.timing)?.baselines ?? {}).map((b) => b.speedup));
  const [low, high] = [Math.min(1, ...ratios.map((r) => r.low)) / 1.25, Math.max(1.3, ...ratios.map((r) => r.high)) * 1.25];
  const y = logScale(low, high, PLOT.bottom, PLOT.top);
  const slot = (PLOT.right - PLOT.left) / attempts.length;
  const columns = attempts.map((attempt, k) => {
    const x = PLOT.left + slot * (k + 0.5);
    const points = Object.entries(quiet(attempt.timing)?.baselines ?? {}).map(([name, { speedup }]) => {
      const { figure, detail } = claim(attempt.timing, { speedup });
      const at = x + Math.min(slot / 6, 9) * (name === "eager" ? -1 : 1);
      return h(
        "g",
        { class: SERIES[name] },
        h("title", `${attempt.id}: against ${name}, ${figure} (${detail})`),
        h("line.whisker", { x1: at, x2: at, y1: y(speedup.low), y2: y(speedup.high) }),
        h("circle", { cx: at, cy: y(speedup.median), r: 4.5 }),
      );
    });
    const failed = ["rejected", "bad reply"].includes(attempt.state);
    return [
      points,
      failed && h("text.cross", { x, y: PLOT.bottom - 6, "text-anchor": "middle" }, "✕"),
      k % Math.ceil(attempts.length / 14) === 0 && h("text.tick", { x, y: PLOT.bottom + 18, "text-anchor": "middle", class: attempt.is_kept && "kept" }, attempt.id),
    ];
  });
  return plot(
    `Each attempt's speed-up over eager and over ${compiler}, with 99% intervals`,
    [["eager", "over eager"], ["compiled", `over ${compiler}`]],
    logTicks(low, high).map((tick) => gridLine(y(tick), `${compact(tick)}×`, tick === 1 ? "level" : "grid")),
    columns,
    h("text.tick", { x: (PLOT.left + PLOT.right) / 2, y: PLOT.height - 3, "text-anchor": "middle" }, "attempt"),
  );
}

export function rooflinePlot(timing) {
  const { bytes_moved: bytes, operations, bytes_per_s: bandwidth, operations_per_s: peak } = timing.roofline;
  const work = Math.max(operations, 1);
  const [intensity, ridge] = [work / bytes, peak / bandwidth];
  const runs = [
    ...Object.entries(timing.baselines).map(([name, b]) => [SERIES[name], name, b.time_ms.median]),
    ["own", "kernel", timing.kernel_ms.median],
  ];
  const rates = runs.map(([, , ms]) => (work / ms) * 1000);
  const [left, right] = [Math.min(intensity, ridge) / 6, Math.max(intensity, ridge) * 6];
  const [low, high] = [Math.min(...rates, left * bandwidth) / 1.6, Math.max(peak, ...rates) * 1.8];
  const [x, y] = [logScale(left, right, PLOT.left, PLOT.right), logScale(low, high, PLOT.bottom, PLOT.top)];
  return plot(
    "Operations a second against operations a byte, under this machine's roof",
    runs.map(([kind, name, ms]) => [kind, `${name} ${duration(ms)}`]),
    logTicks(low, high).map((tick) => gridLine(y(tick), compact(tick / 1e9))),
    logTicks(left, right).map((tick) => h("text.tick", { x: x(tick), y: PLOT.bottom + 18, "text-anchor": "middle" }, compact(tick))),
    h("path.roof", { d: `M${x(left)} ${y(left * bandwidth)}L${x(ridge)} ${y(peak)}H${x(right)}` }),
    h("text.tick", { x: PLOT.right, y: y(peak) + 15, "text-anchor": "end" }, `${compact(peak / 1e9)} G/s; ${compact(bandwidth / 1e9)} GB/s`),
    runs.map(([kind, name, ms], k) => h("g", { class: kind }, h("title", `${name}: ${duration(ms)}`), h("circle", { cx: x(intensity), cy: y(rates[k]), r: 5 }))),
    h("text.tick", { x: (PLOT.left + PLOT.right) / 2, y: PLOT.height - 3, "text-anchor": "middle" }, "the reference's operations a byte"),
    h("text.tick", { transform: `translate(11 ${(PLOT.top + PLOT.bottom) / 2}) rotate(-90)`, "text-anchor": "middle" }, "G operations a second"),
  );
}
