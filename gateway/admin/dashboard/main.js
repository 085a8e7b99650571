// Polls the gateway, and has each part of the page draw the latest answers.

import {allow} from "./actions.js";
import {showAlerts, showHealth} from "./alerts.js";
import {api, hasToken, keepToken, path, read, takeTokenFromLink} from "./api.js";
import {showChanges} from "./changes.js";
import {$, show, span} from "./dom.js";
import {History} from "./history.js";
import {showLimits} from "./limits.js";
import {showQuotas} from "./quotas.js";
import {showRankings} from "./rankings.js";
import {closeSubject, openSubject, refreshSubject} from "./subject.js";
import {showUpstreams} from "./upstreams.js";

// A lookup and the list of quotas scan the store, and an open page must not keep a large one busy.
const STORE_PATIENCE = 10;

const state = {search: ""};
let connected = false;

function draw() {
  if (!connected) return;
  $("#sign-in").hidden = true;
  $("main").hidden = false;
  $("main").classList.remove("stale");
  for (const part of [showHealth, showRankings, showUpstreams, showLimits, showChanges, showQuotas]) part(state);
}

function showToken({token, role, actions}) {
  allow(actions);
  show($("#signed-in"), token ? `Token ${token}, role ${role}` : "Read only, since no token is set");
}

function showFailure(error) {
  const locked = error.status === 401 || error.status === 403;
  const asking = error.status === 401, opening = asking && $("#sign-in").hidden;
  $("main").hidden = locked || !state.status;
  $("main").classList.add("stale");
  $("#sign-in").hidden = !asking;
  show($("#outcome"));
  if (locked) show($("#signed-in"));
  show($("#summary"), !locked && span("bad", "● Unreachable"));
  if (asking) {
    showAlerts();
    show($("#token-hint"), hasToken()
      ? span("bad", "The gateway did not accept that token.")
      : "Enter an [admin] token from the gateway's file. It is kept for this tab only.");
    if (opening) $("#token").focus();
  } else if (locked) {
    showAlerts(["No token is configured.",
      "Without one, the dashboard works on loopback only. Set token under [admin] and reload the gateway."]);
  } else {
    const age = state.status ? ` What you see is from ${new Date(state.status.time * 1000).toLocaleTimeString()}.` : "";
    showAlerts(["The gateway cannot be reached.", `Trying again (${error.message}).${age}`]);
  }
}

// Runs `step` again and again, never twice at once. The result asks for a run without delay.
// The pause is at least `patience` times as long as the step took.
function every(seconds, step, patience = 0) {
  let wanted, wake;
  (async () => {
    for (;;) {
      wanted = false;
      const started = performance.now();
      await step().catch(reportError);
      const pause = Math.max(seconds * 1000, patience * (performance.now() - started));
      if (!wanted) await new Promise(resolve => { wake = resolve; setTimeout(resolve, pause); });
    }
  })();
  return () => { wanted = true; wake?.(); };
}

takeTokenFromLink();

// What comes from the store is polled apart, so that a slow Redis cannot hold up the alerts.
const pollChanges = every(5, async () => {
  if (!connected) return;
  [state.bans, state.overrides] = await Promise.all([read("bans"), read("overrides"), refreshSubject(state)]);
  draw();
}, STORE_PATIENCE);
const pollQuotas = every(15, async () => {
  if (!connected) return;
  state.quotas = await read("quotas");
  draw();
}, STORE_PATIENCE);
const pollStore = () => { pollChanges(); pollQuotas(); };

const pollGateway = every(1.5, async () => {
  const {search} = state, wasUp = connected && state.status.store.up;
  try {
    const [status, history, top, token] =
      await Promise.all([api("status"), api("history"), api(path`top?search=${search}`), api("token")]);
    if (token.role !== state.token?.role) pollChanges();  // which draws the chosen subject's buttons
    showToken(state.token = token);
    Object.assign(state, {status, history: new History(history), top: {...top, search}});
  } catch (error) {
    connected = false;
    return showFailure(error);
  }
  const returned = !connected || (!wasUp && state.status.store.up);
  if (returned) show($("#action-error"));
  connected = true;
  if (returned) pollStore();
  draw();
});

$("#token-form").onsubmit = event => {
  event.preventDefault();
  keepToken($("#token").value.trim());
  event.target.reset();
  pollGateway();
};
$("#search").oninput = () => {
  state.search = $("#search").value.trim();
  closeSubject();  // or its buttons would seem to be for the name in the box
  pollGateway();
};
$("#look-up").onsubmit = event => {
  event.preventDefault();
  if (state.search) openSubject(state.search, state);
};
document.addEventListener("chosen", ({detail: who}) => openSubject(who, state));
document.addEventListener("changed", pollStore);
window.onhashchange = takeTokenFromLink;  // a new link pasted into this tab does not load the page again
