// Builds elements, and brings the page up to date with them.

export const $ = selector => document.querySelector(selector);

const SVG = new Set(["svg", "path", "line", "text"]);
const HANDLERS = ["onclick", "onpointerdown", "onpointermove", "onpointerup", "onpointercancel", "onpointerleave"];

// Tells main.js what the reader has chosen or changed.
export const announce = (name, detail) => document.dispatchEvent(new CustomEvent(name, {detail}));

// Strings become text nodes, so no name from outside is ever read as markup.
export function h(tag, attributes, ...children) {
  const node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) node[name] = value;
    else node.setAttribute(name, value);
  }
  node.append(...children.filter(Boolean));
  return node;
}

// Edits in place: replacing everything each time would drop focus, selections and clicks.
// An element with a data-key stays with that key, so focus never passes to another subject.
export function show(parent, ...children) {
  const focused = document.activeElement;
  update(parent, h("div", {}, ...children));
  if (focused !== document.activeElement && focused.isConnected) focused.focus({preventScroll: true});
}

const kindOf = node => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function update(parent, model) {
  const unused = [...parent.childNodes];
  const wanted = [...model.childNodes].map(fresh => {
    const index = unused.findIndex(old => kindOf(old) === kindOf(fresh));
    return index < 0 ? fresh : edit(unused.splice(index, 1)[0], fresh);
  });
  for (const old of unused) old.remove();
  wanted.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

function edit(old, fresh) {
  if (!old.tagName) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const {name, value} of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = fresh[name];
  update(old, fresh);
  return old;
}

export const span = (kind, ...children) => h("span", {class: kind}, ...children);
export const small = (...children) => h("small", {}, ...children);
export const note = (...children) => h("p", {class: "quiet"}, ...children);
export const heading = (title, remark) => h("h2", {}, title, " ", small(remark));
export const shadowTag = () => h("span", {class: "tag shadow", title: "Counted, never enforced"}, "shadow");
export const button = (label, onclick, kind = "") =>
  h("button", {type: "button", class: kind, "data-key": label, onclick}, label);

// Each row is its key and then its cells.
export function table(headings, rows) {
  return h("table", {},
    h("thead", {}, h("tr", {}, ...headings.map(text => h("th", {scope: "col"}, text)))),
    h("tbody", {}, ...rows.map(([key, ...cells]) =>
      h("tr", {"data-key": key}, ...cells.map(cell => h("td", {}, cell))))));
}

export function meter(used, size, fullKind = "refused") {
  const share = Math.min(1, used / (size || 1));
  return h("svg",
    {class: "meter", viewBox: "0 0 1 1", preserveAspectRatio: "none", "aria-hidden": true},
    h("path", {class: share < 0.9 ? "allowed" : fullKind, d: `M0 0H${share}V1H0Z`}));
}
