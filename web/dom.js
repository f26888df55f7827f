// Text reaches the page through textContent alone, so a prompt or a file name is never read as markup.

export function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

export function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

/** Leaves an equal text alone, and with it the user's selection. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

export function button(text, title, onclick) {
  return Object.assign(element("button", "", text), { type: "button", title, onclick });
}

export const field = (type, label) => Object.assign(element("input"), { type, placeholder: label, ariaLabel: label });
