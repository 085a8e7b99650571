// The upstreams, worst first, with what went wrong at each in the last minutes.

import {$, h, heading, meter, show, small, span} from "./dom.js";
import {duration, failure, plural, sum, whole} from "./format.js";
import {when} from "./history.js";

// A request can also end here by its client's fault, which says nothing of the upstream.
const isFailure = outcome => /^(5\d\d|queue_.*|upstream_.*|overloaded)$/.test(outcome);

export function rankedUpstreams({status, history}) {
  return Object.entries(status.upstreams).map(([name, upstream]) => {
    const series = history.of("upstreams", name);
    const failures = Object.entries(series)
      .filter(([outcome]) => isFailure(outcome))
      .map(([outcome, counts]) => ({outcome, counts, ...history.summary(counts)}))
      .sort((a, b) => b.count - a.count);
    const failed = sum(failures.map(({count}) => count));
    return {name, ...upstream, answered: series.answered, failures, failed};
  }).sort((a, b) => a.healthy / a.servers - b.healthy / b.servers || b.failed - a.failed);
}

function item({name, healthy, servers, open, queue, answered, failures}, history) {
  return h("li", {"data-key": name},
    h("div", {class: "row spread"},
      h("h3", {}, name),
      span(healthy < servers ? "bad" : "quiet", `${healthy} of ${plural(servers, "server")} healthy`)),
    small(`${whole(open)} open`,
      queue?.limit && ` · limit ${whole(queue.limit)}${queue.auto ? " (auto)" : ""}`,
      queue && span("", " · ", meter(queue.depth, queue.size), `${whole(queue.depth)} of ${whole(queue.size)} queued`)),
    ...failures.map(({outcome, count, ago}) =>
      h("p", {}, span("bad", failure(count, outcome)), span("quiet", `, ${when(ago)}`))),
    (answered || failures.length) &&
      history.chart([["allowed", answered], ...failures.map(({counts}) => ["refused", counts])]));
}

export function showUpstreams(state) {
  const items = rankedUpstreams(state).map(upstream => item(upstream, state.history));
  show($("#upstreams"), ...items.length
    ? [heading("Upstreams", `last ${duration(state.history.span)}`), h("ul", {}, ...items)] : []);
}
