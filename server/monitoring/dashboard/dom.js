// Create DOM elements, and update those on the page in place.
// Text is only ever inserted as text nodes, so a client's name cannot become markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat());
  return node;
}

// Create an HTML element. A child is a node, a string, or an array of those.
export const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);

// Create an SVG element. A child is a node, a string, or an array of those.
export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Make the children of `parent` equal to `children`, changing only the nodes that differ, because
// a node that is replaced loses its selection, its focus and its tooltip. An old and a new node
// correspond if they have the same data-key, or else the same position.
export function setChildren(parent, children) {
  const keyOf = (node, index) => `${node.nodeName} ${node.dataset?.key ?? `at ${index}`}`;
  const existing = new Map([...parent.childNodes].map((node, index) => [keyOf(node, index), node]));
  const wanted = new Set(children.map(keyOf));
  for (const [key, node] of existing) if (!wanted.has(key)) node.remove();
  let next = parent.firstChild;
  children.forEach((child, index) => {
    const node = existing.get(keyOf(child, index)) ?? child;
    if (node !== child) copyInto(node, child);
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  });
}

// Give `target` the text, attributes and children of `source`.
function copyInto(target, source) {
  if (target.isEqualNode(source)) return;
  if (target.nodeType === Node.TEXT_NODE) {
    target.data = source.data;
    return;
  }
  for (const name of target.getAttributeNames()) {
    if (!source.hasAttribute(name)) target.removeAttribute(name);
  }
  for (const { name, value } of source.attributes) {
    // The content security policy forbids setting a style as an attribute.
    if (name === "style") target.style.cssText = value;
    else if (target.getAttribute(name) !== value) target.setAttribute(name, value);
  }
  // Once the reader has moved a slider, it no longer follows its attribute.
  if (target instanceof HTMLInputElement) target.value = source.value;
  setChildren(target, [...source.childNodes]);
}

// Show an element with this text, or hide it if the text is empty.
export function showText(node, text) {
  node.hidden = !text;
  setText(node, text || "");
}

// Set an element's text, without touching the element if the text is unchanged.
export const setText = (node, text) => setChildren(node, [document.createTextNode(text)]);
