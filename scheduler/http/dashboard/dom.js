// Building elements. Text only ever becomes a text node, so no name can become markup.

export function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// Leaves the content alone while the user has text in it selected, and is about to copy it.
export function fill(parent, ...children) {
  const selection = getSelection();
  if (!selection.isCollapsed && parent.contains(selection.anchorNode)) return;
  parent.replaceChildren(...children);
}

// A name of the user's, with its control characters written as JSON writes them.
export function userText(text, className = "") {
  const shown = text.replace(/[\0-\x1f]/g, (c) => JSON.stringify(c).slice(1, -1));
  return Object.assign(element("span", `clip ${className}`, shown), { title: text });
}

export function swatch(hue, ...children) {
  return element("span", hue, element("i"), ...children);
}

// `parts` maps each hue to its share of the whole.
export function bar(parts) {
  const pieces = Object.entries(parts).map(([hue, share]) => {
    const piece = element("i", hue);
    piece.style.flexBasis = `${100 * share}%`;
    return piece;
  });
  return element("div", "bar", ...pieces);
}

// Each column is [title, class, function from an item to the cell's content].
export function table(columns, items, { empty = "", rowClass = () => "" } = {}) {
  const head = element("tr", "", ...columns.map(([title, kind]) => element("th", kind, title)));
  const rows = items.map((item) =>
    element("tr", rowClass(item), ...columns.map(([, kind, of]) => element("td", kind, of(item)))),
  );
  if (!rows.length) {
    const cell = Object.assign(element("td", "quiet", empty), { colSpan: columns.length });
    rows.push(element("tr", "", cell));
  }
  return element("table", "", element("thead", "", head), element("tbody", "", ...rows));
}
