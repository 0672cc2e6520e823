// Building the page. Text only ever becomes a text node, so nothing that users wrote is markup.

const SVG = new Set(["svg", "path", "line"]);
const HANDLERS = ["onclick", "oninput", "onchange", "onsubmit", "onpointermove", "onpointerleave"];

/** `h("a.link", {href}, "text", child)`. The attributes may be left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) element[name] = value;
    else if (isShown(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter(isShown));
  return element;
}

const isShown = (value) => value !== null && value !== undefined && value !== false;

const keyOf = (node) => node.dataset?.key;

/** Make an element like another with the fewest changes, so focus and selection survive. */
export function morph(old, fresh) {
  if (old.nodeName !== fresh.nodeName || keyOf(old) !== keyOf(fresh)) return old.replaceWith(fresh);
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  const isInUse = old === document.activeElement;
  const { value, checked, indeterminate } = fresh; // read now, as a select's options may be moved out of it
  morphAttributes(old, fresh);
  if (!(old.nodeName === "SELECT" && isInUse)) morphChildren(old, fresh);
  if (old.matches("[type=checkbox]")) Object.assign(old, { checked, indeterminate });
  else if (old.matches("input, select, textarea") && !isInUse) old.value = value;
}

function morphAttributes(old, fresh) {
  for (const { name } of [...old.attributes]) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = fresh[name];
}

/** Children are paired by `data-key`, and those without one by their order. */
function morphChildren(old, fresh) {
  const spare = Map.groupBy(old.childNodes, keyOf);
  const pairs = [...fresh.childNodes].map((child) => [spare.get(keyOf(child))?.shift(), child]);
  for (const child of [...spare.values()].flat()) child.remove();
  let next = old.firstChild;
  for (const [before, after] of pairs) {
    if (before === next) next = next.nextSibling;
    else old.insertBefore(before ?? after, next);
    if (before) morph(before, after);
  }
}
