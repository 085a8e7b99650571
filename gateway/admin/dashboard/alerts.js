// The top of the page: how the gateway stands, and what needs attention.

import {$, h, show, span} from "./dom.js";
import {brief, clock, failure, gatewayNames, plural} from "./format.js";
import {RECENT, ongoing} from "./history.js";
import {refusals} from "./rankings.js";
import {failingUpstreams, rankedUpstreams} from "./upstreams.js";

const NAMED = 3;  // upstreams in one alert; their own list has the rest
const FLOOD = 10;  // refusals a second
const ON_FAILURE = {
  local: "Each process decides by itself, so a client may get more than its limit.",
  allow: "Every request passes the limits; only the queues still hold.",
  deny: "Requests that meet a limit are answered with 503.",
};
const OWN_FAILURES = ["store_unavailable", "overloaded", "internal_error"];

const some = (texts, separator) => texts.slice(0, NAMED).join(separator)
  + (texts.length > NAMED ? `${separator}and ${texts.length - NAMED} more` : "");

// Each alert is a title, a text, and "warning" if it is not urgent.
export function showAlerts(...alerts) {
  show($("#alerts"), ...alerts.map(([title, text, kind = ""]) =>
    h("p", {class: kind}, h("b", {}, title), " ", text)));
  document.title = alerts.length ? `${alerts[0][0]} – gateway` : "gateway";  // seen from other tabs
}

function processAlerts({store, workers, workers_configured: configured, draining}) {
  if (draining) return [["Draining.", "The gateway is finishing its open requests, and will then exit."]];
  if (!workers) return [["No worker is answering.", "Requests wait until one has started."]];
  return [
    !store.up && (store.kind === "redis"
      ? ["Redis is down.", `${ON_FAILURE[store.on_failure]} (on_failure = "${store.on_failure}")`
        + " Until it is back, this page shows only this gateway."]
      : ["The quota file cannot be written.", "Usage is held in memory only, and a stop would lose it. Free some disk space."]),
    store.evicts && ["Redis may evict quotas and bans.",
      "Set its maxmemory-policy to noeviction, or to one that begins with volatile-.", "warning"],
    workers < configured &&
      ["A worker is not answering.", `${workers} of ${configured} answered. One that stays silent for 10 s is replaced.`],
  ];
}

function upstreamAlerts(upstreams, state) {
  const failing = failingUpstreams(state).filter(name => state.status.upstreams[name]?.healthy);
  const down = upstreams.filter(({healthy}) => !healthy);
  const partly = upstreams.filter(({healthy, servers}) => healthy && healthy < servers);
  return [
    down.length && ["An upstream is down.", `No server is healthy for ${some(down.map(({name}) => name), ", ")}.`],
    failing.length && ["An upstream is failing.", `Most requests to ${some(failing, ", ")} get an error.`],
    partly.length && ["A server is out.",
      `${some(partly.map(({name, healthy, servers}) => `${name} has ${healthy} of ${servers}`), ", ")}.`, "warning"],
  ];
}

// A few 5xx of an upstream's own raise none: most applications send some all the time.
function failureAlerts(upstreams, history) {
  const failures = [
    ...upstreams.flatMap(({name, failures}) => failures
      .filter(({outcome}) => /^(queue|upstream)_/.test(outcome))
      .map(each => ({...each, place: `${name}: `}))),
    ...OWN_FAILURES.flatMap(outcome => Object.values(history.of("errors", outcome))
      .map(counts => ({outcome, place: "", ...history.summary(counts)}))),
  ].sort((a, b) => b.count - a.count);
  const listed = items => some(items.map(({place, count, outcome}) => place + failure(count, outcome)), "; ");
  const present = failures.filter(each => each.ongoing), over = failures.filter(each => !each.ongoing);
  return [
    present.length && ["Requests are failing.", `${listed(present)}.`],
    over.length && [`Requests failed, ${history.when({last: Math.max(...over.map(({last}) => last))})}.`, `${listed(over)}.`, "warning"],
  ];
}

// This gateway's own state is in its status. That of the others is in their reports.
function alertsFromOthers(state) {
  const {recent, status} = state, own = status.fleet.gateways.find(({self}) => self)?.name;
  const {not_reporting: silent, only_this_gateway: alone} = recent.answer;
  const elsewhere = (kind, title, text) => ongoing(state, kind)
    .filter(({gateways}) => !gateways.includes(own))
    .map(({name, gateways}) => [title, `${text(name)} ${gatewayNames(gateways)}.`]);
  // One that has been started again is a restart instead.
  const lost = recent.answer.events.filter(({kind}) => kind === "fell_silent")
    .flatMap(({gateways, end}) => gateways.filter(name => !silent.includes(name)).map(name => `${name} at ${clock(end, status.time, true)}`));
  return [
    lost.length && ["A gateway has gone silent.",
      `Last heard: ${some(lost, ", ")}. It may have been killed, or cut off from Redis.`, "warning"],
    ...elsewhere("upstream_down", "An upstream is down.", name => `No server of ${name} is healthy for`),
    ...elsewhere("worker_down", "A worker is not answering.", () => "It belongs to"),
    status.store.up && status.store.kind === "redis" && (alone
      ? ["This page shows only this gateway,", `because ${alone}.`, "warning"]
      : silent.length && ["Not all gateways report.",
        `The traffic of ${some(silent, ", ")} is not shown. A gateway reports only if it has an admin listener, and reaches Redis.`, "warning"]),
  ];
}

// A flood that the limits hold back is no fault, but the page must not look calm during one.
function floodAlert({recent, top, shownView, search}) {
  const {served, refused} = recent.answer.requests, rate = recent.rate(refused);
  if (rate < FLOOD || rate < recent.rate(served)) return null;
  const leader = shownView.seconds <= RECENT && !shownView.gateway && !search && refusals(top)[0];
  return ["Most requests are being refused.",
    `${brief(rate)} a second.${leader ? ` The most refused lately is ${leader.subject}.` : ""}`, "warning"];
}

function fleetAlert(fleet) {
  if (fleet.agree) return null;
  const versions = [...Map.groupBy(fleet.gateways, ({config}) => config)].map(([config, gateways]) =>
    `${config} on ${some(gateways.map(({name, self}) => self ? `${name} (this one)` : name), ", ")}`);
  return ["The fleet's configurations differ.",
    `${versions.join("; ")}. Give each gateway the same file, and reload it.`, "warning"];
}

export function showHealth(state) {
  const {store, workers, connections, draining, fleet} = state.status;
  const upstreams = workers ? rankedUpstreams(state.status, state.recent) : [];
  const alerts = [
    ...processAlerts(state.status),
    ...upstreamAlerts(upstreams, state),
    ...state.recent ? [...failureAlerts(upstreams, state.recent), ...alertsFromOthers(state), floodAlert(state)] : [],
    state.historyFailure && ["The charts and lists are out of date.", `The history cannot be read: ${state.historyFailure}.`, "warning"],
    fleetAlert(fleet),
  ].filter(Boolean);
  const urgent = alerts.filter(([, , kind]) => !kind);
  showAlerts(...urgent, ...alerts.filter(alert => !urgent.includes(alert)));
  show($("#summary"),
    urgent.length ? span("bad", draining ? "● Draining" : "● Needs attention")
      : !state.recent ? span("quiet", "● Loading")
      : span(alerts.length ? "" : "good", alerts.length ? `● Live, ${plural(alerts.length, "warning")}` : "● Live"),
    span(store.up ? "" : "bad", store.kind === "memory" ? "Memory store" : store.up ? "Redis connected" : "Redis down"),
    fleet.gateways.length > 1 && span("", `${fleet.gateways.length} gateways`),
    span("quiet", fleet.gateways.length > 1 && "This one: ", `${plural(workers, "worker")}, ${plural(connections, "connection")}`));
}
