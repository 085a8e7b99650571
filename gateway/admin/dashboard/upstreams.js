// The upstreams, worst first, each with its failures, its latency and its queue.

import {chart} from "./chart.js";
import {$, h, heading, meter, show, small, span} from "./dom.js";
import {brief, failure, plural, scopeOf, sum, whole} from "./format.js";
import {ongoing} from "./history.js";

const RECOVERED_AFTER = 5;  // good answers

// A request can also end here by its client's fault, which says nothing of the upstream.
const isFailure = outcome => /^(5\d\d|queue_.*|upstream_.*|overloaded)$/.test(outcome);

// A failure that ended a moment ago may only have paused, unless good answers have followed it.
export function failingUpstreams(state) {
  const {recent} = state;
  return [...new Set(ongoing(state, "upstream_failing")
    .filter(({name, end}) => recent.totalAfter(end, recent.of("upstreams", name).answered) < RECOVERED_AFTER)
    .map(({name}) => name))];
}

export function rankedUpstreams(status, history) {
  return Object.entries(status.upstreams).map(([name, upstream]) => {
    const series = history?.of("upstreams", name) ?? {};
    const failures = Object.entries(series)
      .filter(([outcome]) => isFailure(outcome))
      .map(([outcome, counts]) => ({outcome, counts, ...history.summary(counts)}))
      .sort((a, b) => b.count - a.count);
    const failed = sum(failures.map(({count}) => count));
    return {name, ...upstream, answered: series.answered, failures, failed};
  }).sort((a, b) => a.healthy / a.servers - b.healthy / b.servers || b.failed - a.failed);
}

// Its legend has each series' latest value.
function titled(history, title, unit, series) {
  const present = series.filter(({values}) => values);
  const latest = values => values.findLast(value => value !== null) ?? 0;
  return present.length && h("div", {"data-key": title},
    h("p", {class: "row spread"}, small(title), h("small", {class: "row"}, ...present.map(({kind, label, values}) =>
      span("", span(kind, "■ "), unit === "/s" ? label : `${label} ${brief(latest(values))}${unit}`)))),
    chart(history, title, present, {unit}));
}

function item({name, healthy, servers, open, queue, answered, failures}, history, {isFleet, failing}) {
  const means = history.of("means", name), isFailing = failing.includes(name);
  const failed = failures.length ? failures[0].counts.map((_, step) => sum(failures.map(({counts}) => counts[step]))) : null;
  return h("li", {"data-key": name},
    h("div", {class: "row spread"},
      h("h3", {}, name),
      isFailing && healthy ? span("bad", "failing most requests")
        : span(healthy < servers ? "bad" : "quiet", `${healthy} of ${plural(servers, "server")} healthy`)),
    small(isFleet ? "Now, on this gateway: " : "Now: ", `${whole(open)} open`,
      queue?.limit && ` · limit ${whole(queue.limit)}${queue.auto ? " (auto)" : ""}`),
    queue && small(meter(queue.depth, queue.size), `${whole(queue.depth)} of ${whole(queue.size)} queued`),
    ...failures.map(each => h("p", {}, span("bad", failure(each.count, each.outcome)), span("quiet", `, ${history.when(each)}`))),
    titled(history, "Requests a second", "/s", [
      {kind: "allowed", label: "answered", values: answered && history.rates(answered)},
      {kind: "failed", label: "failed or shed", values: failed && history.rates(failed)},
    ]),
    (answered || failed) && titled(history, "Queue", "", [
      {kind: "refused", label: "waiting", values: means.depth},
      {kind: "good", label: "limit", values: means.limit, line: true},
    ]),
    titled(history, "Mean latency", " ms", [
      {kind: "allowed", label: "upstream", values: means.latency_ms, line: true},
      {kind: "refused", label: "wait in queue", values: means.wait_ms, line: true},
    ]));
}

export function showUpstreams(state) {
  const {status, history} = state;
  const now = {isFleet: status.fleet.gateways.length > 1, failing: failingUpstreams(state)};
  const items = rankedUpstreams(status, history).map(upstream => item(upstream, history, now));
  show($("#upstreams"), ...items.length
    ? [heading("Upstreams", scopeOf(history.answer, state)), h("ul", {}, ...items)] : []);
}
