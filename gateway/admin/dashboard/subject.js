// The card of one subject: why it is refused, its bans and allowances, and what can be done for it.

import {account, readAccount} from "./account.js";
import {actionButton, ban, banKey, grant, marked, override, reset} from "./actions.js";
import {path, read, search} from "./api.js";
import {banItem, overrideItems} from "./changes.js";
import {$, button, h, meter, note, shadowTag, show, small, span} from "./dom.js";
import {clock, duration, plural, scopeOf, usedOf} from "./format.js";
import {subjectLink} from "./link.js";
import {refusals} from "./rankings.js";

const RANGE = /^[\da-f]*[.:][\da-f.:]*\/\d+$/i, HASH = /^(sha256-[\da-f]{24}|sha256:[\da-f]{64})$/i;
const MOST_CAUSES = 8;

let refresh = null;  // draws the open card
let opener = null;  // gets the focus back
let calls = 0;  // a slow answer must not cover a later one

async function open(name, draw, state) {
  if (!$("#subject").contains(document.activeElement)) opener = document.activeElement;
  closeSubject();
  refresh = draw;
  $("#subject").hidden = false;
  show($("#subject"), title(name), note("Looking it up…"));
  $("#subject").focus({preventScroll: true});
  $("#look-up").scrollIntoView();
  await refreshSubject(state);
}

export const openSubject = (who, state) => open(who, state => subjectCard(who, state), state);

// Typed text may be a key, so it goes into no URL until the gateway has said what it names.
export function lookUp(text, state) {
  let found;
  return open("Search", async state => {
    if (found?.kind !== "subject") found = await search("search", text);
    return found.kind === "subject" ? subjectCard(found.who, state) : searchCard(text, found, state);
  }, state);
}

export function closeSubject(returnsFocus = false) {
  if (returnsFocus && refresh) (opener?.isConnected ? opener : $("#search")).focus();
  refresh = null;
  calls++;
  $("#subject").hidden = true;
  show($("#outcome"));
}

export async function refreshSubject(state) {
  if (!refresh) return;
  const call = ++calls, parts = await refresh(state);
  if (call === calls) show($("#subject"), ...parts);
}

const title = (who, remark) =>
  h("div", {class: "line"}, h("h2", {}, who, " ", small(remark)), button("Close", () => closeSubject(true)));
const links = names => names.flatMap(name => [" ", subjectLink(name)]);
const failure = cause => h("p", {class: "bad"}, `Could not look it up: ${cause}`);

function searchCard(text, {failed, kind, who, client, suggestions, problem, banned}, {status, top}) {
  if (failed) return [title("Search"), failure(failed)];
  if (kind === "limit") {
    const {policy, per} = status.limits[who];
    return [title(who, "a limit"), note(`${policy}, per ${per.join(" + ")}. The lists below show only this limit.`)];
  }
  const banButton = label => h("div", {class: "buttons"}, actionButton("ban", label, () => banKey(text), "bad"));
  const keysBan = banned && h("ul", {id: "in-force"}, banItem(banned, status.time));
  if (kind === "key") {
    return [title("A key"), client ? h("p", {}, "It belongs to ", subjectLink(client), ".") : note("Its client is not known here."),
      keysBan || banButton("Ban this key")];
  }
  const listed = top?.search === text ? [...refusals(top), ...top.senders].flatMap(row => [row.subject, ...row.clients ?? []]) : [];
  const similar = [...new Set([...suggestions, ...listed.filter(name => name.toLowerCase().includes(text.toLowerCase()))])];
  return [
    title("Not found"),
    note(problem ?? "No client, key or limit of that name is listed, was seen lately or has used anything."),
    similar.length && h("p", {}, "Did you mean:", ...links(similar.slice(0, 5))),
    keysBan || (!problem && !similar.length && banButton("Ban it as a key")),
  ];
}

// A client can be refused as something else, such as its address, while all of its own limits pass.
async function causes(who, state) {
  const top = await search(`top?${state.query ?? ""}`, who);
  if (top.failed) return [note(`Its refusals cannot be read: ${top.failed}`)];
  const rows = refusals(top).filter(({subject, clients}) => subject === who || clients.includes(who)).slice(0, MOST_CAUSES);
  const items = await Promise.all(rows.map(async ({cause, subject, parts, count}) => {
    const isOther = subject !== who, isLimit = Object.hasOwn(state.status.limits, cause);
    const {bans = [], failed} = isOther && cause === "banned" ? await read(path`bans?who=${subject}`) : {};
    const words = cause === "banned" ? "a ban" : cause;
    return [
      h("li", {class: "line", "data-key": `${cause} ${subject}`},
        h("div", {}, span("bad", `Refused ${plural(count, "time")} by ${words}`),
          ...isOther ? [", as ", parts ? subject : subjectLink(subject)] : [],
          isOther && cause === "banned" && !failed && !bans.length && span("quiet", " (no longer banned)")),
        isOther && isLimit && state.status.limits[cause].kind !== "in_flight"
          && actionButton("reset", "Reset", () => reset(parts ? who : subject, cause))),
      ...bans.map(each => banItem(each, state.status.time)),
    ];
  }));
  const unsure = top.only_this_gateway || top.not_reporting.length || top.partial.some(each => /refused|shed|denied/.test(each));
  return [
    h("h3", {}, "Refusals ", small(scopeOf(top, state))),
    rows.length ? h("ul", {id: "causes", "data-key": "causes"}, ...items.flat())
      : note(unsure ? "None is among those recorded, but the record is not complete." : "None was recorded."),
  ];
}

// Why a ban on this subject would stop nobody, if it would not.
function futility(who, {client, limits = {}}, {limits: configured, key_sources: sources}) {
  const used = Object.keys(limits).filter(name => limits[name].used && configured[name]);
  const per = used.flatMap(name => configured[name].per.map(source => source.toLowerCase()));
  if (!client && HASH.test(who) && per.length && !sources.some(source => per.includes(source.toLowerCase()))) {
    return `This is the hash of ${per.join(", ")}. Only a key can be banned by its hash; ban the caller's address.`;
  }
  return client && client !== who && !who.includes("|") && !used.length
    && "No use of this key is on record. Check its id, or paste the key itself into the search.";
}

async function subjectCard(who, state) {
  const {status} = state, usage = await read(path`usage/${who}`);
  const {client} = usage;  // which a subject such as "acme|192.0.2.7" belongs to
  const [bans, overrides, refused, customer, known] = await Promise.all([
    read(path`bans?who=${marked(client ?? who, client)}`),
    client ? read(path`overrides?who=${client}`) : {overrides: [], grants: []},
    causes(who, state),
    client === who && readAccount(client, status),
    client ? search("search", client) : {},
  ]);
  // A 400 says only that this is nothing that could be banned, such as a header's value.
  const failed = usage.failed ?? overrides.failed ?? (bans.status !== 400 && bans.failed);
  const inForce = [
    ...(bans.bans ?? []).map(each => banItem(each, status.time)),
    ...overrides.failed ? [] : overrideItems(overrides, status.time),
  ];
  const limits = usage.known ? Object.entries(usage.limits).sort(([, a], [, b]) => urgency(b) - urgency(a)) : [];
  const isRange = RANGE.test(who), futile = !known.keys?.includes(who) && futility(who, usage, status);
  const canBan = client || (bans.status !== 400 && !futile && (usage.kind === "address" || isRange || HASH.test(who)));
  const isKey = client && who.startsWith(`${client}/`) && !who.includes("|");
  const keysBan = bans.bans?.find(each => each.who === who && !each.limit);
  const overrideOf = name => overrides.overrides?.find(each => each.limit === name);
  return [
    title(who, client ? `tier ${usage.tier}` : isRange && "a range"),
    failed && failure(failed),
    usage.known === false && !isRange && !HASH.test(who) && note("Nothing is in use under this name now."),
    usage.known === false && bans.status === 400 && note(`It cannot be banned: ${bans.failed}`),
    futile && note(futile),
    who !== client && who.includes("|") && h("p", {}, "Its parts:", ...links(who.split("|"))),
    h("div", {class: "buttons"},
      canBan && actionButton("ban", client && client !== who ? "Ban its client" : "Ban", () => ban(client ?? who, client, bans.own), "bad"),
      isKey && !futile && actionButton("ban", "Ban this key", () => ban(who, false, keysBan), "bad"),
      limits.length && actionButton("reset", "Reset all", () => reset(who))),
    h("ul", {id: "in-force", "data-key": "in force"}, ...inForce),
    !isRange && h("div", {class: "part", "data-key": "refusals"}, ...refused),
    limits.length && h("div", {class: "part", "data-key": "allowances"},
      h("h3", {}, "Allowances"),
      h("ul", {id: "usage"}, ...limits.map(([name, limit]) =>
        allowance(who, client, name, {...status.limits[name], configured: status.limits[name]?.policy, ...limit}, overrideOf(name), status.time)))),
    usage.known && !limits.length && note("No limit counts by this."),
    usage.known && usage.not_covered?.length &&
      note(`Not shown or reset here, since they count by something else: ${usage.not_covered.join(", ")}.`),
    customer && account(client, customer, known, bans.bans ?? [], status),
  ];
}

// The limits that refuse come first, then the fullest, then the shadows.
const urgency = ({shadow, retry_after_seconds: wait, used, limit}) =>
  shadow ? -1 : wait ? 2 : Math.min(1, limit ? used / limit : 0);

function allowance(who, client, name, limit, overridden, now) {
  const {shadow, policy, used, money, kind, retry_after_seconds: wait, reset_seconds: untilWhole} = limit;
  const color = shadow ? "shadow" : "refused";
  return h("li", {class: "allowance", "data-key": name},
    h("div", {}, h("b", {}, name), " ", shadow && shadowTag(), " ", span("quiet", policy)),
    h("div", {},
      limit.limit !== null && meter(used, limit.limit, color), usedOf(used, limit.limit, money), " · ",
      wait ? span(color, `${shadow ? "would wait" : "waits"} ${duration(wait)}`) : "has room",
      used && untilWhole && small(`full again: ${clock(Date.parse(limit.resets_at) / 1000, now, untilWhole < 120)}`),
      limit.subjects?.length > 1 && small(`the most used of its ${limit.subjects.length} subjects`)),
    h("div", {class: "buttons"},
      client && limit.quota && !limit.unlimited && actionButton("grant", "Grant", () => grant(client, name, money)),
      client && actionButton("override", "Override", () => override(client, name, limit, overridden)),
      kind !== "in_flight" && actionButton("reset", "Reset", () => reset(who, name))));
}
