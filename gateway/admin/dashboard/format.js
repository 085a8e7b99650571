// Numbers, times and errors, in words.

export const whole = new Intl.NumberFormat("en").format;
export const brief = new Intl.NumberFormat("en", {notation: "compact", maximumFractionDigits: 1}).format;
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

export function duration(seconds) {
  const [size, unit] = [[86400, "days"], [3600, "h"], [60, "min"]]
    .find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.max(0, Math.round(seconds / size))} ${unit}`;
}

// `now` is the gateway's time in seconds, since the browser's clock may be wrong.
export const timeLeft = (until, now) => duration(Date.parse(until) / 1000 - now);
export const ending = (until, now) => until ? `ends in ${timeLeft(until, now)}` : "no end";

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
