// The quotas nearest their end, and spend in dollars.

import {$, h, heading, meter, note, shadowTag, show, small, span, table} from "./dom.js";
import {dollars, ending, matches, plural, usedOf, whole} from "./format.js";
import {subjectLink} from "./link.js";

// The first few are always listed, and the others only if they are nearly used up.
const ALWAYS = 3, NEARLY = 0.75;

const row = ({subject, limit, period_end: end}, now, figure) => [
  `${limit} ${subject}`,
  span("", subjectLink(subject), small(`${limit} · ${ending(end, now)}`)),
  figure,
];

// `counted` is what stands against the allowance. `used` also has what a reset forgave.
const share = ({counted, allowance, money}, color) => span(counted >= allowance ? color : "",
  usedOf(counted, allowance, money),
  small(meter(counted, allowance, color), `${allowance ? Math.floor(100 * counted / allowance) : 100}%`));

export function showQuotas({status, quotas, search}) {
  if (!quotas) return;
  const title = "Quotas nearest their end";
  if (quotas.failed) {
    show($("#spend"));
    show($("#shadow-quotas"));
    return show($("#quotas"), heading(title), h("p", {class: "bad"}, `Cannot be read: ${quotas.failed}`));
  }
  const scope = quotas.complete ? "across the fleet" : `among the first ${whole(quotas.read)} only`;
  const [leaders, shadow, spenders] = [quotas.nearest, quotas.shadow, quotas.spenders]
    .map(rows => rows.filter(({subject, limit}) => matches(search, subject, limit)));
  const nearest = leaders.filter((each, rank) => rank < ALWAYS || each.counted >= NEARLY * each.allowance);
  show($("#quotas"), ...nearest.length
    ? [heading(title, scope), table(["Subject", "Used"], nearest.map(each => row(each, status.time, share(each, "refused"))))]
    : []);
  show($("#shadow-quotas"), ...shadow.length ? [
    h("div", {class: "row spread"}, heading("Shadow quotas", "counted, never enforced"), shadowTag()),
    table(["Subject", "Used"], shadow.map(each => row(each, status.time, share(each, "shadow")))),
  ] : []);
  show($("#spend"), ...spenders.length ? [
    heading("Spend", `this period, ${scope}`),
    ...Object.entries(quotas.spend).map(([limit, {used, subjects}]) =>
      note(`${limit}: `, h("b", {}, dollars(used)), ` spent by ${plural(subjects, "subject")}`)),
    table(["Subject", "Spent"], spenders.map(each => row(each, status.time, dollars(each.used)))),
  ] : []);
}
