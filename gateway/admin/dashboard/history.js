// Reads and charts the answer of /api/history: a count for each step between two of its times.

import {h, small} from "./dom.js";
import {brief, duration, sum} from "./format.js";

const SHORTEST_SPAN = 60;  // seconds; the charts widen as a new gateway's history grows
export const ONGOING = 20;  // seconds; a failure this recent is taken to be still happening

export class History {
  constructor(answer) {
    this.answer = answer;
    this.times = answer.times;
    this.now = this.times.at(-1);
    this.span = Math.max(SHORTEST_SPAN, this.now - this.times[0]);
  }

  // By outcome. A name like "constructor" must not find what every object has.
  of(group, name) {
    return Object.hasOwn(this.answer[group], name) ? this.answer[group][name] : {};
  }

  // Over the last two steps, since a figure that jumps cannot be read.
  rate(counts = []) {
    return sum(counts.slice(-2)) / Math.max(1, this.now - (this.times.at(-3) ?? this.times[0]));
  }

  // The total of a series, and how many seconds ago it last counted anything.
  summary(counts) {
    return {count: sum(counts), ago: this.now - this.times[counts.findLastIndex(Boolean) + 1]};
  }

  // Each band is a class and its counts. They are stacked in order.
  chart(bands) {
    // The last step may have only just begun, and one request in it is no peak.
    const rate = (count, step) => count / Math.max(1, this.times[step + 1] - this.times[step]);
    let floor = this.times.slice(1).map(() => 0);
    const stacked = bands.map(([kind, counts = []]) => {
      const low = floor;
      floor = low.map((below, step) => below + rate(counts[step] ?? 0, step));
      return {kind, low, high: floor};
    });
    const peak = Math.max(1, ...floor), magnitude = 10 ** Math.floor(Math.log10(peak));
    const ceiling = magnitude * [1, 2, 3, 4, 6, 8, 10].find(factor => factor * magnitude >= peak);
    const x = bound => (this.times[bound] - this.now + this.span).toFixed(2);
    const y = rate => (100 - 100 * rate / ceiling).toFixed(1);
    const outline = ({low, high}) => low.map((bottom, step) => high[step] > bottom
      ? `M${x(step)} ${y(bottom)}H${x(step + 1)}V${y(high[step])}H${x(step)}Z` : "").join("");
    return h("div", {},
      small(`${brief(ceiling)}/s`),
      h("svg", {class: "chart", viewBox: `0 0 ${this.span} 100`, preserveAspectRatio: "none", role: "img",
                "aria-label": `Requests a second over the last ${duration(this.span)}`},
        ...stacked.map(band => h("path", {class: band.kind, d: outline(band)}))));
  }
}

export const when = ago => ago < ONGOING ? "just now" : `last seen ${duration(ago)} ago`;
