// One subject: its bans and allowances, and what can be done for it.

import {actionButton, ban, grant, marked, override, reset} from "./actions.js";
import {path, read} from "./api.js";
import {banItem, overrideItems} from "./changes.js";
import {$, button, h, meter, note, shadowTag, show, small, span} from "./dom.js";
import {duration, usedOf} from "./format.js";
import {subjectLink} from "./link.js";

const RANGE_OR_KEY_HASH = /^([\da-f]*[.:][\da-f.:]*\/\d+|sha256-[\da-f]{24}|sha256:[\da-f]{64})$/i;

let chosen = null;
let calls = 0;  // a slow answer must not cover a later one

export async function openSubject(who, state) {
  closeSubject();
  chosen = who;
  $("#subject").hidden = false;
  show($("#subject"), title(who), note("Looking it up…"));
  $("#subject").focus({preventScroll: true});
  $("#look-up").scrollIntoView();
  await refreshSubject(state);
}

export function closeSubject() {
  chosen = null;
  calls++;
  $("#subject").hidden = true;
  show($("#outcome"));
}

export async function refreshSubject(state) {
  if (chosen === null) return;
  const who = chosen, call = ++calls;
  const usage = await read(path`usage/${who}`);
  const {client} = usage;  // which a subject such as "acme|192.0.2.7" belongs to
  const changes = await Promise.all([
    read(path`bans?who=${marked(client ?? who, client)}`),
    client ? read(path`overrides?who=${client}`) : {overrides: [], grants: []},
  ]);
  if (call === calls) show($("#subject"), ...parts(who, usage, ...changes, state));
}

const title = (who, remark) =>
  h("div", {class: "line"}, h("h2", {}, who, " ", small(remark)), button("Close", closeSubject));

function parts(who, usage, bans, overrides, {status, top}) {
  const {client} = usage;
  // A 400 says only that this is nothing that could be banned, such as a header's value.
  const failed = usage.failed ?? overrides.failed ?? (bans.status !== 400 && bans.failed);
  const inForce = [
    ...(bans.bans ?? []).map(each => banItem(each, status.time)),
    ...overrides.failed ? [] : overrideItems(overrides, status.time),
  ];
  const limits = usage.known ? Object.entries(usage.limits).sort(([, a], [, b]) => urgency(b) - urgency(a)) : [];
  const canBan = client || (bans.status !== 400 && (usage.kind === "address" || RANGE_OR_KEY_HASH.test(who)));
  const keysBan = bans.bans?.find(each => each.who === who && !each.limit);
  const overrideOf = name => overrides.overrides?.find(each => each.limit === name);
  return [
    title(who, client && `tier ${usage.tier}`),
    failed && h("p", {class: "bad"}, `Could not look it up: ${failed}`),
    usage.known === false && note("No client of that name is listed, was seen lately or has used anything."),
    usage.known === false && bans.status === 400 && note(`It cannot be banned: ${bans.failed}`),
    ...refusedAs(who, top),
    who.includes("|") && h("p", {}, "Its parts:", ...who.split("|").flatMap(part => [" ", subjectLink(part)])),
    h("div", {class: "buttons"},
      canBan && actionButton("ban", client && client !== who ? "Ban its client" : "Ban", () => ban(client ?? who, client, bans.own), "bad"),
      client && who.startsWith(`${client}/`) && !who.includes("|") && actionButton("ban", "Ban this key", () => ban(who, false, keysBan), "bad"),
      limits.length && actionButton("reset", "Reset all", () => reset(who))),
    h("ul", {id: "in-force", "data-key": "in force"}, ...inForce),
    h("ul", {id: "usage", "data-key": "usage"}, ...limits.map(([name, limit]) =>
      allowance(who, client, name, limit, overrideOf(name)))),
    usage.known && !limits.length && note("No limit counts by this."),
    usage.not_covered?.length &&
      note(`Not shown or reset here, since they count by something else: ${usage.not_covered.join(", ")}.`),
  ];
}

// A client can be refused as something else, such as its address, while all of its own limits pass.
function refusedAs(who, top) {
  return Object.entries(top.limits).flatMap(([name, {refused}]) => refused
    .filter(({clients}) => clients?.includes(who))
    .map(({subject}) => h("p", {class: "bad", "data-key": `${name} ${subject}`},
      `Lately refused by ${name}, as `, subjectLink(subject))));
}

// The limits that refuse come first, then the fullest, then the shadows.
const urgency = ({shadow, retry_after_seconds: wait, used, limit}) =>
  shadow ? -1 : wait ? 2 : Math.min(1, limit ? used / limit : 0);

function allowance(who, client, name, limit, overridden) {
  const {shadow, policy, used, money, retry_after_seconds: wait, reset_seconds: untilWhole} = limit;
  const color = shadow ? "shadow" : "refused";
  return h("li", {class: "allowance", "data-key": name},
    h("div", {}, h("b", {}, name), " ", shadow && shadowTag(), " ", span("quiet", policy)),
    h("div", {},
      limit.limit !== null && meter(used, limit.limit, color), usedOf(used, limit.limit, money), " · ",
      wait ? span(color, `${shadow ? "would wait" : "waits"} ${duration(wait)}`) : "has room",
      used && untilWhole && h("small", {title: limit.resets_at}, `full again in ${duration(untilWhole)}`),
      limit.subjects?.length > 1 && small(`the most used of its ${limit.subjects.length} subjects`)),
    h("div", {class: "buttons"},
      client && limit.quota && !limit.unlimited && actionButton("grant", "Grant", () => grant(client, name, money)),
      client && actionButton("override", "Override", () => override(client, name, limit, overridden)),
      actionButton("reset", "Reset", () => reset(who, name))));
}
