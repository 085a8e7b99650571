// Reads the answer of /api/history: a value for each step between two of its times.

import {clock, sum} from "./format.js";

export const RECENT = 900;  // seconds; the alerts are about this span, whichever is shown
const FINEST = 5;  // seconds in a step
export const ONGOING = 20;  // seconds; a failure this recent is taken to be still happening

export class History {
  // `time` is the gateway's present, which is later than the end of a span in the past.
  constructor(answer, time) {
    const {times, since, until, covered, step} = answer;
    Object.assign(this, {answer, time, times, since, until});
    // The charts of a new fleet widen as its history grows.
    if (step === FINEST) this.since = Math.max(since, Math.min(times[Math.max(0, covered.indexOf(true))], until - 60));
    this.isLive = time - this.until < ONGOING;
  }

  // By outcome. A name like "constructor" must not find what every object has.
  of(group, name) {
    return Object.hasOwn(this.answer[group], name) ? this.answer[group][name] : {};
  }

  // The last step may have only just begun, and one request in it is no peak.
  rates(counts = []) {
    const rates = this.times.slice(1).map((end, step) => (counts[step] ?? 0) / Math.max(1, end - this.times[step]));
    // The other gateways have yet to report it, so it would look like a fall.
    return this.isNow && this.answer.gateways.length > 1 ? rates.with(-1, null) : rates;
  }

  // The present rate is over whole steps, which every gateway has reported. Otherwise, the mean.
  rate(counts = []) {
    const steps = this.times.length - 1;
    const [from, to] = this.isNow && steps > 3 ? [steps - 3, steps - 1] : [0, steps];
    return sum(counts.slice(from, to)) / Math.max(1, this.times[to] - this.times[from]);
  }

  // The total of a series in the steps that began after a time, and that every gateway has reported.
  totalAfter(time, counts) {
    return sum(this.rates(counts).map((rate, step) => rate && this.times[step] > time ? counts[step] : 0));
  }

  get isNow() {
    return this.isLive && this.answer.step === FINEST;
  }

  // The total of a series, and the end of the last step in which it counted anything.
  summary(counts) {
    const last = this.times[counts.findLastIndex(Boolean) + 1];
    return {count: sum(counts), last, ongoing: this.isNow && this.time - last < ONGOING};
  }

  when({last, ongoing}) {
    return ongoing ? "just now" : `until about ${clock(last, this.time)}`;
  }
}

// The events of this kind that are still going on, at any gateway.
export const ongoing = ({recent, status}, kind) =>
  recent?.answer.events.filter(each => each.kind === kind && status.time - each.end < ONGOING) ?? [];
