// Who is refused, who would be by a shadow limit, and who is busiest.

import {$, heading, note, show, small, span, table} from "./dom.js";
import {whole} from "./format.js";
import {subjectLink} from "./link.js";

const ROWS = 10;

// `causes` has a list of rows for each limit or error.
const flat = (causes, measure) => causes.flatMap(([cause, rows]) =>
  rows.map(({subject, clients = [], [measure]: count}) => ({cause, subject, clients, count})));
const heaviestFirst = rows => rows.sort((a, b) => b.count - a.count);

function draw(node, title, headings, rows, whenEmpty, {minutes, search}) {
  const cells = ({cause, subject, clients, count}) => [
    `${cause} ${subject}`,
    span("", subjectLink(subject),
      clients.length && small("from", ...clients.flatMap(client => [" ", subjectLink(client)]))),
    cause,
    whole(count),
  ];
  show(node,
    heading(title, `last ${minutes} minutes, on this gateway`),
    rows.length ? table(["Subject", ...headings], rows.slice(0, ROWS).map(cells))
      : note(search ? `Nothing here matches “${search}”.` : whenEmpty));
}

export function showRankings({status, top}) {
  const byLimit = (list, measure = list) =>
    flat(Object.entries(top.limits).map(([name, lists]) => [name, lists[list]]), measure);
  const byError = event => flat(Object.entries(top[event]), event);

  // Strangers are denied all day, with 401 and 404, and must not push a limit's refusals off.
  const refused = heaviestFirst([...byLimit("refused"), ...byError("shed")]);
  draw($("#refused"), "Most refused", ["By", "Refused"],
    [...refused, ...heaviestFirst(byError("denied"))], "Nobody was refused.", top);

  const shadowed = heaviestFirst(byLimit("shadow_refused"));
  if (shadowed.length || Object.values(status.limits).some(({shadow}) => shadow)) {
    draw($("#shadow"), "Shadow limits", ["Limit", "Would refuse"], shadowed, "Nobody would be refused.", top);
  } else {
    show($("#shadow"));
  }

  // One request meets several limits, so a subject is listed once, where it counts most.
  const seen = new Set();
  const busiest = heaviestFirst(byLimit("busiest", "requests"))
    .filter(({subject}) => !seen.has(subject) && seen.add(subject));
  draw($("#busiest"), "Busiest", ["Limit", "Requests"], busiest, "No requests.", top);
}
