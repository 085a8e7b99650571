// A card for each limit, with its rates and its chart.

import {chart} from "./chart.js";
import {$, h, shadowTag, show, small, span} from "./dom.js";
import {brief, matches, scopeOf, sum, whole} from "./format.js";

const CARDS = 12;
const OUTCOMES = [  // each with its class and its label
  ["allowed", "allowed", "allowed"],
  ["refused", "refused", "refused"],
  ["shadow_refused", "shadow", "would refuse"],
];

function card(name, limit, history) {
  const series = history.of("limits", name);
  // A limit that was a shadow and is now enforced, or the reverse, has both kinds of refusal.
  const unusual = limit.shadow ? "refused" : "shadow_refused";
  const outcomes = OUTCOMES.filter(([outcome]) => outcome !== unusual || series[outcome]);
  const figure = ([outcome, kind, label]) => {
    const rate = history.rate(series[outcome]), total = sum(series[outcome] ?? []);
    return h("p", {class: "row spread rate"},
      span(rate ? kind : "quiet", h("b", {}, brief(rate)), `/s ${label}`),
      small(`${(total < 1e4 ? whole : brief)(total)} in all`));
  };
  return h("article", {class: "card", "aria-label": name, "data-key": name},
    h("div", {},
      h("div", {class: "row spread"}, h("h3", {}, name), limit.shadow && shadowTag()),
      small(`${limit.policy} · per ${limit.per.join(" + ")}`)),
    h("div", {}, ...outcomes.map(figure)),
    chart(history, `Requests a second under ${name}`,
      outcomes.map(([outcome, kind, label]) => ({kind, label, values: history.rates(series[outcome])})), {labels: 3.2}));
}

export function showLimits(state) {
  const {status, history, search} = state, all = Object.keys(status.limits);
  const matching = all.filter(name => matches(search, name));
  const lately = (name, outcome) => sum(history.of("limits", name)[outcome] ?? []);
  const more = outcome => (a, b) => lately(b, outcome) - lately(a, outcome);
  const chosen = matching
    .toSorted(more("allowed")).sort(more("shadow_refused")).sort(more("refused")).slice(0, CARDS);
  // Those that refuse come first. Otherwise the file's order holds, so that cards keep their places.
  const refuses = name => lately(name, "refused") > 0;
  const drawn = matching.filter(name => chosen.includes(name)).sort((a, b) => refuses(b) - refuses(a));
  show($("#limits"), ...drawn.map(name => card(name, status.limits[name], history)));
  show($("#limits-note"),
    all.length ? `${scopeOf(history.answer, state)} · rates are ${history.isNow ? "the present ones" : "means"}` : "none is configured",
    chosen.length < all.length && ` · ${chosen.length} of ${all.length}`,
    chosen.length < matching.length && ", those that refuse most",
    matching.length < all.length && ` · filtered by “${search}”`);
}
