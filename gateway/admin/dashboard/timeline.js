// The choice of a span and of gateways; the traffic in that span, and what happened in it.

import {chart} from "./chart.js";
import {$, announce, button, h, heading, note, show, small, span} from "./dom.js";
import {clock, duration, gatewayNames, period, scopeOf, sum, whole} from "./format.js";
import {ONGOING, RECENT} from "./history.js";

const SPANS = [["15 min", RECENT], ["2 h", 7200], ["24 h", 86400], ["7 days", 604800]];
const SHOWN = 5;  // events, until the reader asks for all
const MOST_CHANGES = 1000;  // that the gateway gives
const OUTCOMES = [["served", "allowed"], ["refused", "refused"], ["failed", "failed"]];

// Each kind's class and words, and whether it lasts.
const KINDS = {
  redis_down: ["failed", () => "Redis was down", true],
  redis_data_lost: ["failed", () => "Redis had lost its data"],
  file_unwritable: ["failed", () => "The quota file could not be written", true],
  worker_died: ["failed", () => "A worker died"],
  worker_down: ["failed", () => "A worker did not answer", true],
  upstream_down: ["failed", name => `${name} had no healthy server`, true],
  upstream_failing: ["failed", name => `${name} failed most requests`, true],
  server_out: ["refused", name => `A server of ${name} was out`, true],
  shedding: ["refused", name => `The queue of ${name} shed requests`, true],
  gateway_failing: ["failed", name => `Requests failed with ${name}`, true],
  // A stop while Redis is down leaves no record either.
  restarted_after_crash: ["failed", () => "Restarted, with no clean stop recorded", true],
  fell_silent: ["failed", () => "Stopped reporting, with no clean stop recorded"],
  reload_failed: ["refused", () => "A reload failed"],
  restarted: ["quiet", () => "Restarted", true],
  started: ["quiet", () => "Started"],
  stopped: ["quiet", () => "Stopped"],
  reloaded: ["quiet", () => "Reloaded"],
};

let showsAll = false;

function entries({answer, time, isLive}, isFleet, store) {
  const events = answer.events.filter(({kind}) => kind in KINDS).map(({kind, name, start, end, gateways}) => {
    const [color, words, lasts] = KINDS[kind], isRestart = kind.startsWith("restarted");
    const isOver = isRestart || (kind === "redis_down" && store.up);
    const length = isLive && !isOver && time - end < ONGOING / 2 ? `for ${duration(end - start + 1)} so far`
      : `${isRestart ? "away " : ""}for ${duration(Math.max(1, end - start))}`;
    return {kind: color, start, end, text: words(name), details: [lasts && length, isFleet && gatewayNames(gateways)]};
  });
  const changes = (answer.changes ?? []).map(({time, token, action, who, details, reason, confirmed}) => ({
    kind: "shadow", start: Date.parse(time) / 1000, end: Date.parse(time) / 1000,
    text: `${action[0].toUpperCase()}${action.slice(1).replace("_", " ")} ${who}`,
    details: [details.limit, `by ${token}`, reason, !confirmed && "not confirmed by the store"],
  }));
  return [...events, ...changes].sort((a, b) => a.start - b.start).reverse();
}

function item({kind, start, end, text, details}, now) {
  const margin = Math.max(60, (end - start) / 4);
  return h("li", {"data-key": `${start} ${text}`},
    button(clock(start, now, true), () => announce("span", {since: start - margin, until: end + margin}), "link"),
    h("div", {}, span(kind, "● "), text, " ", small(details.filter(Boolean).join(" · "))));
}

export function showChoices({status, view, history}) {
  const longest = Math.max(status.history_seconds, RECENT);
  const spans = SPANS.filter(([, seconds]) => seconds <= longest);
  if (longest > spans.at(-1)[1]) spans.push([duration(longest), longest]);
  show($("#spans"), ...spans.map(([label, seconds]) => h("button",
    {type: "button", "data-key": label, "aria-pressed": view.seconds === seconds, onclick: () => announce("span", {seconds})},
    label)));
  const live = status.fleet.gateways.map(({name}) => name), own = status.fleet.gateways.find(({self}) => self)?.name;
  const names = [...new Set([...live, ...history?.answer.gateways ?? [], view.gateway])].filter(Boolean).sort();
  show($("#gateway"), ...["", ...names].map(name => h("option", {value: name, "data-key": name},
    name ? name + (name === own ? " (this one)" : live.includes(name) ? "" : " (not in the fleet now)") : "Fleet")));
  $("#gateway").value = view.gateway;
  $("#gateway").hidden = names.length < 2;
  show($("#chosen-span"), ...view.seconds ? [] : [
    span("", "Showing ", h("b", {}, period(view.since, view.until, status.time)), ". Alerts, bans and quotas are the present ones."),
    button("Back to now", () => announce("span", {seconds: RECENT})),
  ]);
}

export function showTimeline(state) {
  const {history, token, status} = state, {answer} = history;
  const all = entries(history, answer.gateways.length > 1, status.store);
  const series = OUTCOMES.map(([label, kind]) => ({kind, label, values: history.rates(answer.requests[label])}));
  show($("#traffic"),
    h("div", {class: "row spread"},
      heading("Requests a second", scopeOf(answer, state)),
      h("p", {class: "row"}, ...OUTCOMES.map(([label, kind]) =>
        span("", span(kind, "■ "), h("b", {}, whole(sum(answer.requests[label] ?? []))), ` ${label}`)))),
    chart(history, "Requests a second", series, {marks: all, labels: innerWidth > 900 ? 9 : 4}),
    small("Drag across a chart, or press an event's time, to see who was refused then.",
      answer.covered.some((known, step) => !known && history.times[step + 1] > history.since) && " Grey: no record."));
  const toggle = () => { showsAll = !showsAll; showTimeline(state); };
  show($("#events"),
    heading("Events", `times in ${Intl.DateTimeFormat().resolvedOptions().timeZone}`),
    all.length ? h("ul", {}, ...all.slice(0, showsAll ? Infinity : SHOWN).map(each => item(each, status.time)))
      : note("None was recorded."),
    all.length > SHOWN && button(showsAll ? "Show fewer" : `Show all ${all.length}`, toggle, "link"),
    !answer.changes && h("p", {}, small(token.role === "admin" ? "Operators' changes cannot be read now."
      : "Operators' changes are shown only to the admin role.")),
    answer.changes?.length >= MOST_CHANGES && h("p", {}, small(`Only the first ${whole(MOST_CHANGES)} changes are here.`)));
}
