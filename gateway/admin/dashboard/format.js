// Numbers, times and errors, in words.

export const whole = new Intl.NumberFormat("en").format;
const compact = new Intl.NumberFormat("en", {notation: "compact", maximumFractionDigits: 1}).format;
export const brief = number => number > 0 && number < 0.05 ? "<0.1" : compact(number);
export const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
export const sum = numbers => numbers.reduce((total, number) => total + number, 0);

// Less than a cent must not read as nothing.
export const dollars = amount => amount.toLocaleString("en",
  {style: "currency", currency: "USD", maximumFractionDigits: amount < 0.01 ? 6 : 2});

// `allowance` is null for a tier that is unlimited.
export function usedOf(used, allowance, money) {
  const amount = money ? dollars : whole;
  return allowance === null ? `${amount(used)}, unlimited` : `${amount(used)} of ${amount(allowance)}`;
}

// In two units, so that 49 and 59 hours do not read alike.
export function duration(seconds) {
  const all = Math.max(0, Math.round(seconds));
  const [large, name, small, smallName] =
    [[86400, "d", 3600, "h"], [3600, "h", 60, "min"], [60, "min", 1, "s"]].find(([size]) => all >= size) ?? [1, "s", 1];
  const rounded = Math.round(all / small) * small, rest = rounded % large / small;
  return `${Math.floor(rounded / large)} ${name}${rest ? ` ${rest} ${smallName}` : ""}`;
}

// Times are seconds since 1970, and are shown in the browser's zone.
// `now` is the gateway's time, since the browser's clock may be wrong.
const dated = (time, options) => new Date(time * 1000).toLocaleDateString("en-GB", options).replace(",", "");
export const day = time => dated(time, {weekday: "short", day: "numeric"});
export const date = time => dated(time, {day: "numeric", month: "short", year: "numeric"});

export function clock(time, now, withSeconds = false) {
  const hour = new Date(time * 1000).toTimeString().slice(0, withSeconds ? 8 : 5);
  if (date(time) === date(now)) return hour;
  return `${Math.abs(time - now) < 180 * 86400 ? dated(time, {weekday: "short", day: "numeric", month: "short"}) : date(time)} ${hour}`;
}

export const period = (since, until, now, withSeconds = until - since < 120) =>
  `${clock(since, now, withSeconds)} – ${clock(until, since, withSeconds)}`;

export function ending(until, now) {
  const time = Date.parse(until) / 1000;
  return until ? `ends ${clock(time, now)}, in ${duration(time - now < 120 ? time - now : Math.round((time - now) / 60) * 60)}` : "no end";
}

export const gatewayNames = names => names.length > 2 ? `${names.length} gateways` : names.join(", ");

// What an answer of /api/top or /api/history covers.
export function scopeOf({since, until, only_this_gateway: alone}, {status, shownView: view}) {
  const time = view?.seconds ? `since ${clock(since, status.time)}` : period(since, until, status.time);
  const where = view?.gateway || (alone ? "this gateway only" : status.store.kind === "redis" && "all reporting gateways");
  return where ? `${time}, ${where}` : time;
}

const ERRORS = new Map(Object.entries({
  queue_full: "shed because the queue was full",
  queue_timeout: "shed after waiting too long in the queue",
  upstream_unavailable: "got 502 because the upstream did not answer properly",
  upstream_timeout: "got 504 because the upstream did not answer in time",
  store_unavailable: "got 503 because the limits could not be checked",
  overloaded: "turned away because the gateway was overloaded",
  internal_error: "got 500 because the gateway failed (see its log)",
}));

// `outcome` is one of the gateway's errors, or a status that the upstream itself sent.
export const failure = (count, outcome) =>
  `${whole(count)} ${ERRORS.get(outcome) ?? `got ${outcome} from the upstream`}`;

export const matches = (search, ...names) =>
  names.some(name => name?.toLowerCase().includes(search.toLowerCase()));
