// Every node is built here or from index.html, so no string is ever parsed as markup.

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

export function createButton(text, className, onclick) {
  return createElement("button", { type: "button", className, onclick }, text);
}

export function createIcon(name) {
  const [svg, use] = ["svg", "use"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  use.setAttribute("href", `#icon-${name}`);
  svg.ariaHidden = "true";
  svg.append(use);
  return svg;
}

/** Make `nodes` the children of `parent`. A node that stays keeps its focus and selection. */
export function setChildren(parent, nodes) {
  const kept = new Set(nodes);
  for (const child of [...parent.childNodes]) if (!kept.has(child)) child.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** Safari ends a composition before its last keydown, which then has only `keyCode` 229. */
export function isComposing(event) {
  return event.isComposing || event.keyCode === 229;
}
