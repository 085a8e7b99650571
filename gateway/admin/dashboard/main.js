// Polls the gateway, and has each part of the page draw the latest answers.

import {allow} from "./actions.js";
import {showAlerts, showHealth} from "./alerts.js";
import {api, hasToken, keepToken, read, search, takeTokenFromLink} from "./api.js";
import {showChanges} from "./changes.js";
import {$, show, span} from "./dom.js";
import {clock} from "./format.js";
import {History, RECENT} from "./history.js";
import {showLimits} from "./limits.js";
import {showQuotas} from "./quotas.js";
import {showRankings} from "./rankings.js";
import {closeSubject, lookUp, openSubject, refreshSubject} from "./subject.js";
import {showChoices, showTimeline} from "./timeline.js";
import {showUpstreams} from "./upstreams.js";

// What is slow to answer is asked less often: an open page must not keep a gateway or its store busy.
const PATIENCE = 10;
const MOST_CHANGES = 10_000;  // that a search of bans or overrides looks at

// The view is the last `seconds`, or from `since` to `until`; of one gateway, or of all.
const state = {search: "", view: {seconds: RECENT, gateway: ""}};
let connected = false;

function draw() {
  if (!connected) return;
  $("#sign-in").hidden = true;
  $("main").hidden = false;
  $("main").classList.toggle("stale", Boolean(state.history) && state.shownView !== state.view);
  const parts = [showHealth, showChoices, showChanges, showQuotas];
  if (state.history) parts.push(showTimeline, showRankings, showUpstreams, showLimits);
  for (const part of parts) part(state);
}

function queryOf({seconds, since, until, gateway}) {
  const moment = time => new Date(time * 1000).toISOString();
  return new URLSearchParams({...seconds ? {since: `${seconds}s`} : {since: moment(since), until: moment(until)}, ...gateway && {gateway}});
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
    const age = state.status ? ` What you see is from ${clock(state.status.time, state.status.time, true)}.` : "";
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
  const most = state.search ? `?max=${MOST_CHANGES}` : "";
  [state.bans, state.overrides] = await Promise.all([read(`bans${most}`), read(`overrides${most}`), refreshSubject(state)]);
  draw();
}, PATIENCE);
const pollQuotas = every(15, async () => {
  if (!connected) return;
  state.quotas = await read("quotas");
  draw();
}, PATIENCE);
const pollHistory = every(2, async () => {
  if (!connected) return;
  const {view, search: text} = state, query = queryOf(view), recentQuery = queryOf({seconds: RECENT});
  const answers = await Promise.all(
    [search(`top?${query}`, text), read(`history?${query}`), `${query}` !== `${recentQuery}` && read(`history?${recentQuery}`)]);
  const [top, history, recent] = answers, failed = answers.find(answer => answer.failed);
  state.historyFailure = failed?.failed;
  if (!failed) {
    const now = (recent || history).until;
    Object.assign(state, {top: {...top, search: text}, history: new History(history, now), shownView: view, query});
    state.recent = new History(recent || history, now);
  }
  draw();
}, PATIENCE / 3);
const pollStore = () => { pollChanges(); pollQuotas(); pollHistory(); };

const pollGateway = every(1.5, async () => {
  const wasUp = connected && state.status.store.up;
  try {
    const [status, token] = await Promise.all([api("status"), api("token")]);
    if (token.role !== state.token?.role) pollChanges();  // which draws the chosen subject's buttons
    showToken(state.token = token);
    state.status = status;
  } catch (error) {
    connected = false;
    return showFailure(error);
  }
  const returned = !connected || wasUp !== state.status.store.up;
  if (returned) show($("#action-error"));
  connected = true;
  if (returned) pollStore();
  draw();
});

function changeView(view) {
  state.view = view;
  draw();
  pollHistory();
}

$("#token-form").onsubmit = event => {
  event.preventDefault();
  keepToken($("#token").value.trim());
  event.target.reset();
  pollGateway();
};
$("#search").oninput = () => {
  state.search = $("#search").value.trim();
  closeSubject();  // or its buttons would seem to be for the name in the box
  pollHistory();
  pollChanges();
};
$("#look-up").onsubmit = event => {
  event.preventDefault();
  if (state.search) lookUp(state.search, state);
};
$("#gateway").onchange = ({target}) => changeView({...state.view, gateway: target.value});
document.addEventListener("span", ({detail}) => changeView({...detail, gateway: state.view.gateway}));
document.addEventListener("chosen", ({detail: who}) => openSubject(who, state));
document.addEventListener("changed", pollStore);
document.addEventListener("keydown", ({key}) => {
  if (key === "Escape" && !$("#action").open) closeSubject(true);
});
window.onhashchange = takeTokenFromLink;  // a new link pasted into this tab does not load the page again
