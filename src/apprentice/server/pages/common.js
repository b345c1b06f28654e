// Strings become text nodes and never markup, so nothing that a model or tool wrote can run.
export function el(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  for (const child of children.flat(2)) {
    if (child?.constructor === Object) Object.assign(node, child);
    else if (child) node.append(child);
  }
  return node;
}

export const find = (selector) => document.querySelector(selector);

export const number = (value, digits = 2) => value?.toFixed(digits).replace("-", "−") ?? "–";
export const signed = (value, digits) => (value > 0 ? "+" : "") + number(value, digits);
export const words = (name) => name.replaceAll("_", " ");
export const tone = (value) => (value > 0 ? "good" : value < 0 ? "bad" : "");

export async function call(path, options) {
  // Not the page's own address, which fetch refuses if it holds a password.
  const address = new URL(path, location.origin + location.pathname);
  const response = await fetch(address, options).catch(() => {
    throw new Error("The server does not answer. Has it been stopped?");
  });
  const body = await response.json();
  if (!response.ok) throw new Error(body.error.message);
  return body;
}

export function complain(error) {
  Object.assign(find("#problem"), { hidden: !error, textContent: error?.message ?? "" });
}

export async function keepUp(refresh, seconds) {
  await refresh().then(() => complain(null), complain);
  setTimeout(keepUp, seconds * 1000, refresh, seconds);
}

export function turn({ role, text, reasoning, calls = [] }, ...more) {
  const kind = ["system", "user", "assistant", "tool", "expert"].includes(role) ? role : "assistant";
  return el(
    `div.turn.${kind}`,
    el("div.role", role),
    reasoning && el("p.reasoning", reasoning),
    text && el("p", text),
    calls.map((one) => el("p.call", el("b", one.name), " ", one.text ?? JSON.stringify(one.arguments))),
    more,
  );
}

addEventListener("unhandledrejection", (event) => complain(event.reason));

export const GREY = "#8a93a0";
