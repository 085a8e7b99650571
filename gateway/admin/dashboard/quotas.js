// The quotas nearest their end, and spend in dollars.

import {$, h, heading, meter, note, show, small, span, table} from "./dom.js";
import {dollars, plural, timeLeft, usedOf, whole} from "./format.js";
import {subjectLink} from "./link.js";

const rows = (quotas, now) => quotas.map(({subject, limit, used, allowance, money, period_end: end}) => [
  `${limit} ${subject}`,
  span("", subjectLink(subject), small(`${limit} · renews in ${timeLeft(end, now)}`)),
  span(allowance !== null && used >= allowance ? "bad" : "", usedOf(used, allowance, money),
    allowance !== null && small(meter(used, allowance), `${Math.floor(100 * used / (allowance || 1))}%`)),
]);

export function showQuotas({status, quotas}) {
  if (!quotas) return;
  const title = "Quotas nearest their end";
  if (quotas.failed) {
    show($("#spend"));
    return show($("#quotas"), heading(title), h("p", {class: "bad"}, `Cannot be read: ${quotas.failed}`));
  }
  const scope = quotas.complete ? "across the fleet" : `among the first ${whole(quotas.read)} only`;
  show($("#quotas"), ...quotas.nearest.length
    ? [heading(title, scope), table(["Client", "Used"], rows(quotas.nearest, status.time))] : []);
  show($("#spend"), ...quotas.spenders.length ? [
    heading("Spend", `this period, ${scope}`),
    ...Object.entries(quotas.spend).map(([limit, {used, subjects}]) =>
      note(h("b", {}, dollars(used)), ` under ${limit}, by ${plural(subjects, "client")}`)),
    table(["Client", "Spent"], rows(quotas.spenders, status.time)),
  ] : []);
}
