// The bans, overrides and grants in force.

import {actionButton, endGrants, endOverride, unban} from "./actions.js";
import {$, h, heading, note, show, small, span} from "./dom.js";
import {ending, matches, whole} from "./format.js";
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

function draw(node, title, answer, command, search, itemsOf) {
  if (!answer) return;
  if (answer.failed) return show(node, heading(title), h("p", {class: "bad"}, `Cannot be read: ${answer.failed}`));
  const items = itemsOf(answer).slice(0, ROWS);
  show(node,
    heading(title, "across the fleet"),
    items.length ? h("ul", {}, ...items)
      : note(search && answer.total ? `Nothing here matches “${search}”.` : "None is in force."),
    answer.total > items.length && small(`${items.length} of ${whole(answer.total)}. ${command} lists them all.`));
}

export function showChanges({status, bans, overrides, search}) {
  const matching = rows => rows.filter(row => matches(search, row.who, row.client, row.limit, row.reason));
  draw($("#bans"), "Bans", bans, "gateway bans", search,
    ({bans}) => matching(bans).slice(0, ROWS).map(ban => banItem(ban, status.time)));
  draw($("#overrides"), "Overrides and grants", overrides, "gateway overrides", search,
    ({overrides, grants}) => overrideItems({overrides: matching(overrides), grants: matching(grants)}, status.time));
}
