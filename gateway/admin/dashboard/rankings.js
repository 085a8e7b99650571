// Who is refused, who would be by a shadow limit, and who and what is busiest.

import {$, heading, note, show, small, span, table} from "./dom.js";
import {scopeOf, whole} from "./format.js";
import {subjectLink} from "./link.js";

const ROWS = 10;

// `causes` has a list of rows for each limit or error.
const flat = (causes, measure) => causes.flatMap(([cause, rows]) =>
  rows.map(({[measure]: count, ...row}) => ({cause, clients: [], ...row, count})));
const heaviestFirst = rows => rows.sort((a, b) => b.count - a.count);
const byLimit = (top, list) => flat(Object.entries(top.limits).map(([name, lists]) => [name, lists[list]]), list);
const byError = (top, event) => flat(Object.entries(top[event]), event);

// Strangers are denied all day, with 401 and 404, and must not push a limit's refusals off.
export function refusals(top) {
  const denied = byError(top, "denied"), banned = denied.filter(({cause}) => cause === "banned");
  return [
    ...heaviestFirst([...byLimit(top, "refused"), ...byError(top, "shed"), ...banned]),
    ...heaviestFirst(denied.filter(row => !banned.includes(row))),
  ];
}

// A name may itself hold "|", and then only its parts say where a compound subject divides.
const named = ({subject, parts, clients = []}) => span("",
  ...parts ? parts.flatMap((part, index) => [index && " + ", subjectLink(part)]) : [subjectLink(subject)],
  clients.length && small("from", ...clients.flatMap(client => [" ", subjectLink(client)])));

export function showRankings(state) {
  const {status, top} = state, scope = scopeOf(top, state);
  const unseen = top.only_this_gateway ? " Other gateways and earlier runs are not covered."
    : top.not_reporting.length && !state.view.gateway ? " Some gateways do not report." : "";

  function draw(id, title, remark, headings, rows, measures, whenEmpty) {
    const partial = measures.some(measure => top.partial.includes(measure));
    const nothing = top.search ? `Nothing here matches “${top.search}”.`
      : top.gateways.length ? whenEmpty : "There is no record of this span.";
    show($(`#${id}`),
      heading(title, remark),
      rows.length ? table(headings, rows.slice(0, ROWS)) : note(nothing, unseen),
      partial && top.search && small("Only the leaders of each minute or hour are kept and searched, at most 100 in a list."));
  }
  const withCause = row => [`${row.cause} ${row.subject}`, named(row), span("cause", row.cause), whole(row.count)];

  draw("refused", "Most refused", scope, ["Subject", "By", "Refused"], refusals(top).map(withCause),
    ["refused", "shed", "denied"], unseen ? "No refusal was recorded." : "Nobody was refused.");

  const shadowed = heaviestFirst(byLimit(top, "shadow_refused"));
  if (shadowed.length || Object.values(status.limits).some(({shadow}) => shadow)) {
    draw("shadow", "Shadow limits", scope, ["Subject", "Limit", "Would refuse"], shadowed.map(withCause),
      ["shadow_refused"], "None would have refused anybody.");
  } else {
    show($("#shadow"));
  }

  const sampled = "estimated from a sample", none = "No request was recorded.";
  draw("busiest", "Busiest", sampled, ["Subject", "Requests"],
    top.senders.map(row => [row.subject, named(row), whole(row.requests)]), ["senders"], none);
  for (const [id, title, heading, cell] of [
    ["paths", "Paths", "Path", String], ["networks", "Networks", "Network", subjectLink], ["user_agents", "User agents", "User agent", String],
  ]) {
    draw(id, title, sampled, [heading, "Requests"],
      top[id].map(({value, requests}) => [value, cell(value), whole(requests)]), [id], none);
  }
}
