// Making elements, and bringing those on the page up to date. Text only ever enters as text nodes,
// so a client's name cannot become markup.

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat());
  return node;
}
export const html = (tag, attributes, ...children) =>
  build(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Make `parent` look as if it held `fresh`, but touch only what differs: a node that is replaced
// loses its selection, its focus and its tooltip. Nodes pair up by data-key, or else by place.
export function update(parent, fresh) {
  const key = (node, place) => `${node.nodeName} ${node.dataset?.key ?? `at ${place}`}`;
  const old = new Map([...parent.childNodes].map((node, place) => [key(node, place), node]));
  const wanted = new Set(fresh.map(key));
  for (const [name, node] of old) if (!wanted.has(name)) node.remove();
  let next = parent.firstChild;
  fresh.forEach((model, place) => {
    const node = old.get(key(model, place)) ?? model;
    if (node !== model) copy(model, node);
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  });
}

function copy(model, node) {
  if (node.isEqualNode(model)) return;
  if (node.nodeType === Node.TEXT_NODE) {
    node.data = model.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!model.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    // The content security policy forbids setting a style as an attribute.
    if (name === "style") node.style.cssText = value;
    else if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  update(node, [...model.childNodes]);
}

export const write = (node, text) => update(node, [document.createTextNode(text)]);
