// The top of the page: how the gateway stands, and what needs attention.

import {$, h, show, span} from "./dom.js";
import {failure, plural} from "./format.js";
import {ONGOING, when} from "./history.js";
import {rankedUpstreams} from "./upstreams.js";

const NAMED = 3;  // upstreams in one alert; their own list has the rest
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
      ? ["Redis is away.", `${ON_FAILURE[store.on_failure]} (on_failure = "${store.on_failure}")`]
      : ["The quota file cannot be written.", "Usage is held in memory only, and a stop would lose it. Free some disk space."]),
    store.evicts && ["Redis may evict quotas and bans.",
      "Set its maxmemory-policy to noeviction, or to one that begins with volatile-.", "warning"],
    workers < configured &&
      ["A worker is not answering.", `${workers} of ${configured} answered. One that stays silent for 10 s is replaced.`],
  ];
}

function upstreamAlerts(upstreams) {
  const down = upstreams.filter(({healthy}) => !healthy);
  const partly = upstreams.filter(({healthy, servers}) => healthy && healthy < servers);
  return [
    down.length && ["An upstream is down.", `No server is healthy for ${some(down.map(({name}) => name), ", ")}.`],
    partly.length && ["A server is out.",
      `${some(partly.map(({name, healthy, servers}) => `${name} has ${healthy} of ${servers}`), ", ")}.`, "warning"],
  ];
}

// An upstream's own 5xx raises none: most applications send a few all the time.
function failureAlerts(upstreams, history) {
  const failures = [
    ...upstreams.flatMap(({name, failures}) => failures
      .filter(({outcome}) => /^(queue|upstream)_/.test(outcome))
      .map(each => ({...each, place: `${name}: `}))),
    ...OWN_FAILURES.flatMap(outcome => Object.values(history.of("errors", outcome))
      .map(counts => ({outcome, place: "", ...history.summary(counts)}))),
  ].sort((a, b) => b.count - a.count);
  const listed = items => some(items.map(({place, count, outcome}) => place + failure(count, outcome)), "; ");
  const ongoing = failures.filter(({ago}) => ago < ONGOING), over = failures.filter(({ago}) => ago >= ONGOING);
  return [
    ongoing.length && ["Requests are failing.", `${listed(ongoing)}.`],
    over.length && [`Requests failed, ${when(Math.min(...over.map(({ago}) => ago)))}.`, `${listed(over)}.`, "warning"],
  ];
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
  const upstreams = workers ? rankedUpstreams(state) : [];
  const alerts = [
    ...processAlerts(state.status),
    ...upstreamAlerts(upstreams),
    ...failureAlerts(upstreams, state.history),
    fleetAlert(fleet),
  ].filter(Boolean);
  const urgent = alerts.filter(([, , kind]) => !kind);
  showAlerts(...urgent, ...alerts.filter(alert => !urgent.includes(alert)));
  show($("#summary"),
    urgent.length ? span("bad", draining ? "● Draining" : "● Needs attention")
      : span(alerts.length ? "" : "good", alerts.length ? `● Live, ${plural(alerts.length, "warning")}` : "● Live"),
    span(store.up ? "" : "bad", store.kind === "memory" ? "Memory store" : store.up ? "Redis connected" : "Redis away"),
    fleet.gateways.length > 1 && span("", `One of ${fleet.gateways.length} gateways`),
    span("", plural(workers, "worker")),
    span("", plural(connections, "connection")));
}
