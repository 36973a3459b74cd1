// Builds elements, and updates the page in place so that focus, selection and scrolling survive.
// Agents supply what the page shows, so every value is inserted as text and never as HTML.

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined && value !== null) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

export const element = (name, attributes, ...children) =>
  filled(document.createElement(name), attributes, children);

export const shape = (name, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);

export const byId = (id) => document.getElementById(id);

/** Makes the children of `parent` equal to `children`. Give each row of a list a `data-key`. */
export function update(parent, ...children) {
  const selection = getSelection();
  const range = selection.isCollapsed ? null : selection.getRangeAt(0);
  const isSelected = (node) => range?.intersectsNode(node) ?? false;
  patchChildren(parent, element("div", {}, children), isSelected);
}

const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function patch(node, wanted, isSelected) {
  if (node.isEqualNode(wanted)) return;
  if (node.nodeType === Node.TEXT_NODE) {
    if (isSelected(node)) node.parentNode.setAttribute("data-held", "");
    else node.data = wanted.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    // The reader decides whether a <details> is open.
    if (name !== "open" && !wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  patchChildren(node, wanted, isSelected);
}

function patchChildren(parent, wanted, isSelected) {
  parent.removeAttribute("data-held");
  const unused = Map.groupBy([...parent.childNodes], keyOf);
  const nodes = [...wanted.childNodes].map((child) => {
    const node = unused.get(keyOf(child))?.shift();
    if (node) patch(node, child, isSelected);
    return node ?? child;
  });
  for (const node of [...unused.values()].flat()) {
    if (!isSelected(node)) node.remove();
    else (node.setAttribute ? node : parent).setAttribute("data-held", "");
  }
  // Moving a node would end its focus or selection, and rows must not swap under the pointer.
  const isAimedAt = parent.matches("tbody:hover");
  const mustStay = (node) => isAimedAt || node.contains(document.activeElement) || isSelected(node);
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = node.nextSibling;
    else if (node.parentNode !== parent || !mustStay(node)) parent.insertBefore(node, next);
    else if (next?.compareDocumentPosition(node) & Node.DOCUMENT_POSITION_FOLLOWING) next = node.nextSibling;
  }
}
