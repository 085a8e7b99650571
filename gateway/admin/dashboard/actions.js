// The changes that the page can make. Each asks first, in a dialog that names its subject.

import {api, newIdempotencyKey, path} from "./api.js";
import {$, announce, button, h, show, small, span} from "./dom.js";
import {clock} from "./format.js";

// Milliseconds. The second tap of a double tap may land where the dialog's button appears.
const ARMED_AFTER = 700;
const REASON = {name: "reason", label: "Reason", hint: "Optional. It goes in the audit trail."};
const lasting = value =>
  ({name: "for", label: "For how long", value, hint: "Such as 10min, 1h30m or 7d. Leave it empty for no end."});

let allowed = [];

// `actions` are those that the gateway says this token may take.
export function allow(actions) {
  if (allowed.some(action => !actions.includes(action))) $("#action").close();
  allowed = actions;
}

// Nothing at all, if the token may not take this action.
export const actionButton = (action, ...rest) => allowed.includes(action) && button(...rest);

function field({name, label, hint, value = "", required = false, type = "text"}) {
  const input = h("input", {name, value, type, autocapitalize: "off", autocomplete: "off"});
  input.required = required;
  return h("label", {}, span("", label), input, small(hint));
}

const sentence = text => text[0].toUpperCase() + text.slice(1) + (/[.?]$/.test(text) ? "" : ".");

// The gateway names a field as its API does.
const labelled = (message, fields) =>
  message.replace(/^(\w+): /, (start, name) => `${fields.find(each => each?.name === name)?.label ?? name}: `);

// `send` gets the fields that were filled in, and the function with which to call the gateway.
// After an error the dialog stays, with what was typed. Sending that again takes effect only once.
function ask({verb, what, effect, fields = [], send, done}) {
  const key = newIdempotencyKey(), change = (path, method, body) => api(path, method, body, {"Idempotency-Key": key});
  show($("#outcome"));
  show($("#action-error"));
  show($("#action-title"), `${verb} ${what}`);
  show($("#action-effect"), effect);
  show($("#confirm"), verb);
  $("#action-fields").replaceChildren(...fields.filter(Boolean).map(field));
  $("#confirm").disabled = true;
  $("#cancel").onclick = () => $("#action").close();
  // By the time that an answer comes, the dialog may be closed, or open for another action.
  const isOpen = () => $("#action").open && $("#action-form").onsubmit === submit;
  let armed = false;
  const arm = () => {
    if (!armed && isOpen()) $("#confirm").disabled = false;
    armed = true;
  };
  setTimeout(arm, ARMED_AFTER);
  $("#action-form").oninput = arm;
  const submit = async event => {
    event.preventDefault();
    const filled = [...new FormData(event.target)].map(([name, text]) => [name, text.trim()]);
    $("#confirm").disabled = true;  // a second click must not grant twice
    try {
      const answer = await send(Object.fromEntries(filled.filter(([, text]) => text)), change);
      if (isOpen()) $("#action").close();
      show($("#outcome"), span(answer.warning ? "" : "good", done), answer.warning && span("bad", ` ${sentence(answer.warning)}`));
      $("#outcome").scrollIntoView({block: "nearest"});
    } catch (error) {
      const text = error.status ? `That failed. ${sentence(labelled(error.message, fields))}`
        : `No answer came (${error.message}). It may have taken effect`
          + (isOpen() ? ". Sending the same again from here is safe." : ", so look before you try again.");
      show(isOpen() ? $("#action-error") : $("#outcome"), span("bad", text));
    }
    if (isOpen()) $("#confirm").disabled = false;
    announce("changed");
  };
  $("#action-form").onsubmit = submit;
  $("#action").showModal();
  if (!fields.length) $("#cancel").focus();  // so that Enter, pressed twice, changes nothing
}

// With "@" first, a client's name is never taken for an address or a key's hash.
export const marked = (who, isClient) => isClient ? `@${who}` : who;

const standing = ({until, reason}) =>
  `${until ? `until ${clock(Date.parse(until) / 1000, Date.now() / 1000)}` : "with no end"}${reason ? ` (${reason})` : ""}`;

// `earlier` is the ban or override that a new one would replace. Its end is not shortened by default.
const lastingAfter = (earlier, usual) => earlier?.until === null ? lasting("") : lasting(usual);

export const ban = (who, isClient, earlier) => ask({
  verb: earlier ? "Replace" : "Ban", what: earlier ? `the ban on ${who}` : who,
  effect: earlier ? `It is already banned, ${standing(earlier)}. A new ban replaces that one, even if it ends sooner.`
    : !isClient && who.startsWith("sha256-")
      ? "If this is the hash of a key, requests with that key get 403, across the fleet. Other values cannot be banned."
      : "Its requests get 403 on every route, across the fleet.",
  fields: [lastingAfter(earlier, "1h"), {...REASON, value: earlier?.reason}],
  send: (given, change) => change("bans", "POST", {who: marked(who, isClient), ...given}),
  done: `Banned ${who}.`,
});

export const banKey = key => ask({
  verb: "Ban", what: "a key",
  effect: "Requests with this key get 403, across the fleet. Its client's other keys still work. Only its hash is stored.",
  fields: [{name: "key", label: "Key or token", type: "password", required: true, value: key}, lasting(""), REASON],
  send: (given, change) => change("bans", "POST", given),
  done: "Banned the key.",
});

export const unban = (who, isClient) => ask({
  verb: "Unban", what: who,
  effect: "Its bans end, across the fleet. Its limits still apply.",
  async send(given, change) {
    const {remaining} = await change(path`bans/${marked(who, isClient)}`, "DELETE");
    return {warning: remaining.length > 0 && `It is still banned, as part of ${remaining.map(ban => ban.who).join(", ")}.`};
  },
  done: `Unbanned ${who}.`,
});

// Twice the present number, for the same period: the gateway refuses another.
const doubled = policy => policy.replace(/(, burst.*| in flight)$/, "").replace(/[\d.]+/, number => 2 * number);

export const override = (client, limit, {policy, configured, algorithm}, earlier) => ask({
  verb: "Override", what: `${limit} for ${client}`,
  effect: `It is now ${policy}. What has been used is kept.`
    + (earlier ? ` This replaces its override, which holds ${standing(earlier)}.` : ""),
  fields: [
    {name: "number", label: "New number", required: true,
     hint: `Such as ${doubled(policy === "unlimited" ? configured : policy)}, or unlimited.`},
    algorithm === "token_bucket" && {name: "burst", label: "Burst", hint: "Optional. How much may be used at once."},
    lastingAfter(earlier, "24h"), REASON,
  ],
  send: (given, change) => change(path`overrides/${limit}/${client}`, "PUT", given),
  done: `Overrode ${limit} for ${client}.`,
});

export const endOverride = (client, limit) => ask({
  verb: "End", what: `the override of ${limit} for ${client}`,
  effect: "The file's number applies again. What has been used is kept.",
  send: (given, change) => change(path`overrides/${limit}/${client}`, "DELETE"),
  done: `Ended the override of ${limit} for ${client}.`,
});

export const grant = (client, limit, money) => ask({
  verb: "Grant", what: `${client} more of ${limit}`,
  effect: "It is added to the allowance, for this period only.",
  fields: [
    {name: "units", label: money ? "Dollars" : "Units", required: true, hint: money ? "Such as $5." : "Such as 5000."},
    REASON,
  ],
  send: ({units, ...given}, change) => change("grants", "POST",
    {client, limit, units: money ? units.replace(/^\$?/, "$$") : units, ...given}),
  done: `Granted ${client} more of ${limit}.`,
});

export const endGrants = (client, limit) => ask({
  verb: "Take back", what: `the grants of ${limit} to ${client}`,
  effect: "All of this period's grants end. What has been used is kept.",
  send: (given, change) => change(path`overrides/${limit}/${client}?grants=1`, "DELETE"),
  done: `Took back the grants of ${limit} to ${client}.`,
});

export const setPlan = (client, tier) => ask({
  verb: "Change", what: `the plan of ${client}`,
  effect: "It wins over the file, the token and the lookup service, across the fleet. What is left empty stays as it is.",
  fields: [
    {name: "tier", label: "Tier", hint: `One that the file names. It is now ${tier}.`},
    {...lasting(""), label: "For how long the tier lasts"},
    {name: "billing_day", label: "Billing day", hint: "From 1 to 31. The open period keeps its end."},
    REASON,
  ],
  send: (given, change) => change(path`clients/${client}`, "PUT", given),
  done: `Changed the plan of ${client}.`,
});

export const endPlan = client => ask({
  verb: "Clear", what: `the plan of ${client}`,
  effect: "The file, its token or the lookup service gives its tier and billing day again.",
  send: (given, change) => change(path`clients/${client}`, "DELETE"),
  done: `Cleared the plan of ${client}.`,
});

const notCovered = names => names?.length && `This does not cover ${names.join(", ")}, which may still refuse it.`;

export function reset(who, limit) {
  const what = limit ? `${limit} for ${who}` : `the allowances of ${who}`;
  ask({
    verb: "Reset", what,
    effect: `${limit ? "The allowance becomes" : "All of them, quotas included, become"} full again,`
      + " across the fleet. This cannot be undone.",
    async send(given, change) {
      const usage = await change(limit ? path`usage/${who}?limit=${limit}` : path`usage/${who}`, "DELETE");
      const holding = [usage.banned && "A ban on it still holds, so it is still refused.", !limit && notCovered(usage.not_covered)];
      return {warning: holding.filter(Boolean).join(" ")};
    },
    done: `Reset ${what}.`,
  });
}
