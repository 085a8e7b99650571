// The part of a client's card that support needs: its plan, its keys, its periods and its breakdown.

import {actionButton, ban, endPlan, setPlan} from "./actions.js";
import {path, read} from "./api.js";
import {h, note, shadowTag, small, span, table} from "./dom.js";
import {dollars, ending, sum, usedOf, whole} from "./format.js";
import {subjectLink} from "./link.js";

const ROWS = 12;
const KEPT_FOR = 400 * 86400;  // seconds; no period is kept for longer
const SOURCES = {stored: "set by an operator", listing: "from the file", default: "by default", lookup: "from the lookup service"};

export async function readAccount(client, status) {
  const hasQuotas = Object.values(status.limits).some(({kind}) => kind === "quota");
  const since = new Date((status.time - KEPT_FOR) * 1000).toISOString().slice(0, 10);
  const rows = query => hasQuotas ? read(path`usage?client=${client}` + query) : {usage: []};
  const parts = [...new Set(Object.values(status.limits).flatMap(({breakdown}) => breakdown))];
  const [plan, open, final, ...splits] = await Promise.all([
    read(path`clients/${client}`), rows(""), rows(`&ended_since=${since}`), ...parts.map(name => rows(path`&by=${name}`))]);
  return {plan, open, final, splits: parts.map((name, index) => [name, splits[index]])};
}

const part = (id, title, remark, answer, content) => h("div", {id, class: "part", "data-key": id},
  h("h3", {}, title, " ", small(remark)),
  ...answer.failed ? [h("p", {class: "bad"}, `Cannot be read: ${answer.failed}`)] : content());

function plan(client, {tier, tier_from, tier_until, billing_day, billing_day_from}, now) {
  const source = from => SOURCES[from] ?? `from its ${from}`;
  return [
    h("p", {}, "Tier ", h("b", {}, tier), " ", small(source(tier_from), tier_until && `, ${ending(tier_until, now)}`)),
    h("p", {}, "Billing day ", h("b", {}, `${billing_day}`), " ", small(source(billing_day_from))),
    h("div", {class: "buttons"},
      actionButton("plan", "Change plan", () => setPlan(client, tier)),
      [tier_from, billing_day_from].includes("stored") && actionButton("clear_plan", "Clear plan", () => endPlan(client))),
  ];
}

function keys(subjects, bans) {
  const banned = new Set(bans.map(({who}) => who));
  return subjects.length ? [
    h("ul", {}, ...subjects.slice(0, ROWS).map(key => h("li", {class: "line", "data-key": key},
      h("div", {}, subjectLink(key), banned.has(key) && span("bad", " is banned")),
      !banned.has(key) && actionButton("ban", "Ban key", () => ban(key, false))))),
    subjects.length > ROWS && small(`${ROWS} of ${whole(subjects.length)}.`),
  ] : [note("None is listed, or was seen here lately.")];
}

function periods(client, rows) {
  const cells = ({limit, subject, tier, period_start: start, period_end: end, used, allowance, overage, late, final, money, shadow}) => {
    const amount = money ? dollars : whole;
    return [
      `${limit} ${subject} ${start}`,
      span("", `${start.slice(0, 10)} to ${end.slice(0, 10)} `, shadow && shadowTag(),
        small([limit, subject !== client && subject, `tier ${tier}`, final ? "final" : "open"].filter(Boolean).join(" · "))),
      span("", usedOf(used, allowance, money), small(overage > 0 && `${amount(overage)} over`, late && ` ${amount(late)} late`)),
    ];
  };
  rows.sort((a, b) => Date.parse(b.period_end) - Date.parse(a.period_end));
  return rows.length ? [
    table(["Period", "Used"], rows.slice(0, ROWS).map(cells)),
    rows.length > ROWS && small(`${ROWS} of ${whole(rows.length)}. gateway usage gives the rest.`),
  ] : [note("It has used no quota.")];
}

// The latest days come first; of anything else, the most used. A client's keys are added up.
function breakdown(name, rows, limits) {
  const own = rows.filter(({limit}) => limits[limit]?.breakdown.includes(name));
  const totals = [...Map.groupBy(own, row => `${row.limit} ${row[name]}`)]
    .map(([id, same]) => ({...same[0], id, used: sum(same.map(({used}) => used))}))
    .sort((a, b) => name === "day" ? b.day.localeCompare(a.day) : b.used - a.used);
  const cells = row => [row.id, row[name] || "(none)", span("cause", row.limit), (row.money ? dollars : whole)(row.used)];
  return totals.length ? [
    table([name, "Limit", "Used"], totals.slice(0, ROWS).map(cells)),
    totals.length > ROWS && small(`${ROWS} of ${whole(totals.length)}. gateway usage --by ${name} gives the rest.`),
  ] : [note("Nothing has been used.")];
}

export function account(client, answers, known, bans, status) {
  const {open, final, splits} = answers;
  return h("div", {id: "account", "data-key": "account"},
    part("plan", "Plan", "", answers.plan, () => plan(client, answers.plan.plan, status.time)),
    part("keys", "Keys", "listed, or seen here lately", known, () => keys(known.keys ?? [], bans)),
    part("periods", "Periods", "one that has just ended is listed once it is final", open.failed ? open : final,
      () => periods(client, [...open.usage, ...final.usage])),
    ...splits.map(([name, answer]) =>
      part(`by-${name}`, `By ${name}`, "this period", answer, () => breakdown(name, answer.usage, status.limits))));
}
