// The bans, overrides and grants in force.

import {actionButton, banKey, endGrants, endOverride, unban} from "./actions.js";
import {$, h, heading, note, show, small, span} from "./dom.js";
import {ending, matches, sum, whole} from "./format.js";
import {subjectLink} from "./link.js";

const ROWS = 10;

const item = (key, title, details, action) => h("li", {class: "line", "data-key": JSON.stringify(key)},
  h("div", {}, ...title, small(details.filter(Boolean).join(" · "))), action);

const ineffective = problem => problem && span("bad", ` (no effect: ${problem})`);

export const banItem = ({who, type, limit, reason, until}, now) => item(["ban", who, limit],
  [subjectLink(who), span("bad", " is banned")],
  [ending(until, now), limit && `automatic, by ${limit}`, reason],
  actionButton("unban", "Unban", () => unban(who, type === "client")));

export const overrideItems = ({overrides, grants}, now) => [
  ...overrides.map(({client, limit, number, burst, reason, until, problem}) => item(["override", client, limit],
    [subjectLink(client), ` ${limit} is ${number}`, burst && `, burst ${burst}`, ineffective(problem)],
    [ending(until, now), reason],
    actionButton("clear", "End", () => endOverride(client, limit)))),
  ...grants.map(({client, limit, amount, parts, since, until, problem}) => item(["grant", client, limit, since],
    [subjectLink(client), ` ${limit} has ${amount} more`, ineffective(problem)],
    [ending(until, now), ...parts.length > 1 ? parts.map(part => `+${part.amount} ${part.reason}`) : [parts[0]?.reason]],
    actionButton("clear", "Take back", () => endGrants(client, limit)))),
];

// `lists` are the answer's lists by name, each with the function that draws its rows.
function draw(node, title, answer, command, search, lists, action) {
  if (!answer) return;
  const head = h("div", {class: "line"}, heading(title, "in force now"), action);
  if (answer.failed) return show(node, head, h("p", {class: "bad"}, `Cannot be read: ${answer.failed}`));
  const found = Object.entries(lists).map(([name, itemsOf]) =>
    [answer[name].filter(row => matches(search, row.who, row.client, row.limit, row.reason)), itemsOf]);
  const items = found.flatMap(([rows, itemsOf]) => itemsOf(rows.slice(0, ROWS)));
  const read = sum(Object.keys(lists).map(name => answer[name].length));
  const total = search ? sum(found.map(([rows]) => rows.length)) : answer.total;
  const remarks = [
    total > items.length && `${items.length} of ${whole(total)}${search ? " that match" : ""}.`,
    search && read < answer.total && `Only the newest ${whole(read)} of ${whole(answer.total)} were searched; Look up finds any.`,
  ].filter(Boolean);
  show(node, head,
    items.length ? h("ul", {}, ...items)
      : note(search && answer.total ? `Nothing here matches “${search}”.` : "None is in force."),
    remarks.length && small(`${remarks.join(" ")} ${command} lists them all.`));
}

export function showChanges({status: {time}, bans, overrides, search}) {
  draw($("#bans"), "Bans", bans, "gateway bans", search, {bans: rows => rows.map(ban => banItem(ban, time))},
    actionButton("ban", "Ban a key", () => banKey("")));
  draw($("#overrides"), "Overrides and grants", overrides, "gateway overrides", search, {
    overrides: overrides => overrideItems({overrides, grants: []}, time),
    grants: grants => overrideItems({overrides: [], grants}, time),
  });
}
