// Builds elements, and patches the page to match them. A string is only ever a text node or an attribute's value.

const SVG_TAGS = new Set(["svg", "g", "circle", "rect", "path", "text", "title"]);
// Control characters, and those that turn the direction of the text around them.
const UNPRINTABLE = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

export const byId = (id) => document.getElementById(id);

export function printable(text) {
  return String(text).replace(UNPRINTABLE, (char) => {
    const code = char.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  });
}

/** Builds an element: `h("p.note", {title}, "text", child)`. Attributes are optional. Null and false children are skipped. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) set(element, name, printable(value));
  }
  element.append(...nodesOf(rest));
  return element;
}

/** Sets an element's children. It changes only what differs, which keeps the focus, a selection and animations. */
export function render(id, ...children) {
  patchChildren(byId(id), nodesOf(children));
}

/** Calls `act` with the value of that data attribute, when an element that has one is pressed. */
export function onPress(name, act) {
  addEventListener("click", ({ target }) => {
    const pressed = target.closest(`[data-${name}]`);
    if (pressed) act(pressed.dataset[name], pressed);
  });
}

export function choice(name, value, label, isChosen) {
  return h("button", { type: "button", [`data-${name}`]: value, "aria-pressed": isChosen }, label);
}

function nodesOf(children) {
  const shown = children.flat(Infinity).filter((child) => child != null && child !== false);
  return shown.map((child) => (child instanceof Node ? child : document.createTextNode(printable(child))));
}

/** Sets an attribute. A style is set as a property, since the content security policy allows no style attribute. */
function set(element, name, value) {
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

function patchChildren(parent, wanted) {
  wanted.forEach((node, place) => {
    const present = parent.childNodes[place];
    if (!present) parent.append(node);
    else if (present.nodeName !== node.nodeName) present.replaceWith(node);
    else if (!present.isEqualNode(node)) patch(present, node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function patch(present, wanted) {
  if (present instanceof Text) {
    present.data = wanted.data;
    return;
  }
  for (const name of present.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) present.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (present.getAttribute(name) !== value) set(present, name, value);
  }
  patchChildren(present, [...wanted.childNodes]);
}
