// Rewriting a caption. Whatever is not asked for stays as it was typed.

const SEPARATORS = /[,，\n]/;
const same = (one, other) => one.trim().toLowerCase() === other.trim().toLowerCase();

export const tagsOf = (text) => (text ?? "").split(SEPARATORS).map((tag) => tag.trim()).filter(Boolean);

export const hasTag = (text, tag) => tagsOf(text).some((own) => same(own, tag));

export function replaced(text, find, by, wholeWords) {
  const edge = (letter, look) => (wholeWords && /[\p{L}\p{N}_]/u.test(letter) ? `(${look}[\\p{L}\\p{N}_])` : "");
  const literal = find.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&");
  return text.replace(new RegExp(edge(find.at(0), "?<!") + literal + edge(find.at(-1), "?!"), "gu"), () => by);
}

/** Each line gets them, as a line may be a caption of its own. */
export function withTags(text, tags, first) {
  const added = (line) => {
    const lacking = tagsOf(tags).filter((tag) => !hasTag(line, tag));
    const rest = line.replace(/^[\s,]+|[\s,]+$/g, "");
    return lacking.length ? (first ? [...lacking, rest] : [rest, ...lacking]).filter(Boolean).join(", ") : line;
  };
  return text.trim() ? text.replace(/^.*\S.*$/gm, added) : added("");
}

export function withoutTags(text, tags) {
  const removed = (line) => {
    const parts = line.split(/(?<=[,，])/);
    const kept = parts.filter((part) => !hasTag(tags, part.replace(/[,，]$/, "")));
    return kept.length < parts.length ? kept.join("").replace(/^\s+|[\s,，]+$/g, "") : line;
  };
  return text.replace(/^.+$/gm, removed);
}

/** Each with the number of items that have it. */
export function commonest(items, most) {
  const counts = new Map();
  for (const { caption } of items) {
    for (const tag of new Set(tagsOf(caption?.toLowerCase()))) counts.set(tag, (counts.get(tag) ?? 0) + 1);
  }
  return [...counts].sort((one, other) => other[1] - one[1]).slice(0, most);
}
