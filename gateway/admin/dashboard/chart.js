// Charts over a span of history, with clock times below, and values under the pointer.

import {$, announce, h, show, small, span} from "./dom.js";
import {brief, clock, day, period} from "./format.js";

const TICKS = [10, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400, 172800, 604800, 2592000, 7776000];
const SHORTEST_DRAG = 8;  // pixels

let drag = null;  // where it began, in pixels

function ticks({since, until}, most) {
  const every = TICKS.find(seconds => (until - since) / seconds <= most) ?? TICKS.at(-1);
  const zone = -60 * new Date(until * 1000).getTimezoneOffset(), found = [];
  for (let time = Math.ceil((since + zone) / every) * every - zone; time < until; time += every) {
    found.push([time, (time + zone) % 86400 ? clock(time, time, every < 60) : day(time)]);
  }
  const margin = 0.4 * (until - since) / most;  // a label nearer an end would stick out
  return found.filter(([time]) => time >= since + margin && time <= until - margin);
}

function roundUp(peak) {
  const magnitude = 10 ** Math.floor(Math.log10(peak));
  return magnitude * [1, 2, 3, 4, 6, 8, 10].find(factor => factor * magnitude >= peak);
}

function readout(event, history, step, series, unit) {
  const node = $("#readout"), {times, time, answer} = history;
  show(node, h("b", {}, period(times[step], times[step + 1], time, answer.step < 60)),
    ...answer.covered[step] ? series.map(({kind, label, values}) => values[step] != null &&
      h("div", {}, span(kind, "■ "), `${brief(values[step])}${unit} ${label}`)) : [h("div", {}, "No record")]);
  node.hidden = false;
  node.style.left = `${Math.max(4, Math.min(event.clientX + 12, innerWidth - node.offsetWidth - 20))}px`;
  node.style.top = `${Math.max(4, event.clientY - node.offsetHeight - 12)}px`;
}

// Pointing shows a step's values. Dragging chooses a span.
function pointerHandlers(history, series, unit) {
  const timeAt = (x, {left, width}) =>
    history.since + Math.min(1, Math.max(0, (x - left) / width)) * (history.until - history.since);
  const end = () => { drag = null; $("#selection").hidden = true; };
  const onpointermove = event => {
    const box = event.currentTarget.getBoundingClientRect(), time = timeAt(event.clientX, box);
    readout(event, history, Math.max(0, history.times.findLastIndex(bound => bound < time)), series, unit);
    if (drag === null) return;
    const x = Math.min(box.right, Math.max(box.left, event.clientX));
    Object.assign($("#selection").style,
      {left: `${Math.min(drag, x)}px`, width: `${Math.abs(drag - x)}px`, top: `${box.top}px`, height: `${box.height}px`});
    $("#selection").hidden = false;
  };
  return {
    onpointermove,
    onpointerdown(event) {
      if (event.button) return;
      drag = event.clientX;
      event.currentTarget.setPointerCapture(event.pointerId);
      onpointermove(event);
    },
    onpointerup({clientX, currentTarget}) {
      if (drag !== null && Math.abs(drag - clientX) >= SHORTEST_DRAG) {
        const box = currentTarget.getBoundingClientRect();
        announce("span", {since: timeAt(Math.min(drag, clientX), box), until: timeAt(Math.max(drag, clientX), box)});
        $("#readout").hidden = true;
      }
      end();
    },
    onpointercancel: end,
    onpointerleave({pointerType}) { if (pointerType !== "touch") $("#readout").hidden = true; },
  };
}

addEventListener("scroll", () => { $("#readout").hidden = true; });
addEventListener("pointerdown", ({target}) => { if (!target.closest(".chart")) $("#readout").hidden = true; });

// Each series has a kind, a label and a value for each step. They are stacked, but for a `line`.
// Each mark has a kind, a start and an end.
export function chart(history, title, series, {unit = "/s", marks = [], labels = 4} = {}) {
  const {times, since, until, answer} = history, length = Math.max(1, until - since);
  let floor = times.slice(1).map(() => 0);
  const drawn = series.map(({kind, values, line}) => {
    if (line) return {kind: `${kind} line`, high: values};
    const low = floor;
    floor = low.map((below, step) => below + (values[step] ?? 0));
    return {kind, low, high: floor};
  });
  const ceiling = roundUp(Math.max(1, ...drawn.flatMap(({high}) => high)));
  const x = time => (100 * (Math.min(until, Math.max(since, time)) - since) / length).toFixed(3);
  const y = value => (100 - 100 * value / ceiling).toFixed(1);
  const outline = ({low, high}) => high.map((top, step) => {
    const [left, right] = [x(times[step]), x(times[step + 1])];
    if (low) return top > low[step] ? `M${left} ${y(low[step])}H${right}V${y(top)}H${left}Z` : "";
    return top === null ? "" : `${high[step - 1] == null ? "M" : "L"}${left} ${y(top)}H${right}`;
  }).join("");
  const unknown = outline({low: floor.map(() => 0), high: answer.covered.map(known => known ? 0 : ceiling)});
  return h("figure", {class: "plot"},
    h("div", {class: "scale", "aria-hidden": true}, small(brief(ceiling)), small("0")),
    h("svg", {class: "chart", viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img",
              "aria-label": `${title}, ${period(since, until, history.time)}`, ...pointerHandlers(history, series, unit)},
      h("path", {class: "unknown", d: unknown}),
      h("path", {class: "marks", d: marks.map(({start, end}) => `M${x(start)} 0H${x(end)}V100H${x(start)}Z`).join("")}),
      ...drawn.map(each => h("path", {class: each.kind, d: outline(each)}))),
    h("svg", {class: "axis", "aria-hidden": true},
      ...marks.map(({kind, start, end}) =>
        h("line", {class: kind, x1: `${x(start)}%`, x2: `${x(end)}%`, y1: 0, y2: 0})),
      ...ticks(history, labels).map(([time, text]) => h("text",
        {x: `${x(time)}%`, y: 15, "text-anchor": "middle"}, text))));
}
