// Calls to the admin listener, and the token that they carry.

const TIMEOUT = 10_000;

export const hasToken = () => sessionStorage.getItem("token") !== null;
export const keepToken = token => sessionStorage.setItem("token", token);

// Out of the address bar at once, or the token would travel with a shared link or screenshot.
export function takeTokenFromLink() {
  const given = location.hash.match(/^#token=(.+)/)?.[1];
  if (!given) return;
  history.replaceState(null, "", location.pathname + location.search);
  // A token may hold "+" and "&", which mean something else in a query.
  keepToken(new URLSearchParams(`t=${given.replace(/[+&]/g, encodeURIComponent)}`).get("t"));
}

// As in path`usage/${who}`: each value stays one part of the URL, whatever it holds.
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

// crypto.randomUUID exists only on HTTPS and loopback.
export const newIdempotencyKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export async function api(path, method = "GET", body, headers = {}) {
  if (body) headers["Content-Type"] = "application/json";
  if (hasToken()) {
    // fetch takes one character for each byte, and the gateway compares UTF-8.
    const bytes = new TextEncoder().encode(sessionStorage.getItem("token"));
    headers.Authorization = `Bearer ${String.fromCharCode(...bytes)}`;
  }
  const response = await fetch(`api/${path}`,
    {method, headers, body: JSON.stringify(body), signal: AbortSignal.timeout(TIMEOUT)});
  if (response.ok) return response.json();
  const {message = `status ${response.status}`} = await response.json().catch(() => ({}));
  throw Object.assign(new Error(message), {status: response.status});
}

// For a part of the page that may fail alone, as those that need Redis do.
export const read = (path, headers) =>
  api(path, "GET", undefined, headers).catch(error => ({failed: error.message, status: error.status}));

// The text may be a key, which must not be in a URL, where proxies log it.
export const search = (path, text) => read(path, {Search: encodeURIComponent(text.toWellFormed())});
