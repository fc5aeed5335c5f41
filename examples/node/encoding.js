// How templates, format ids and hints are written. vectors.json has test vectors for each.

import { createHash } from "node:crypto";

/** Write each symbol most significant bit first, and pad the last byte with zeros. */
export function pack(symbols, symbolBits = 1) {
  const bytes = Buffer.alloc(Math.ceil((symbols.length * symbolBits) / 8));
  let at = 0;
  for (const symbol of symbols) {
    for (let bit = symbolBits - 1; bit >= 0; bit--, at++) {
      bytes[at >> 3] |= ((symbol >> bit) & 1) << (7 - (at & 7));
    }
  }
  return bytes;
}

/** JSON with sorted keys, no spaces, and only printable ASCII. */
function canonical(value) {
  if (Array.isArray(value)) return `[${value.map(canonical).join(",")}]`;
  if (typeof value === "object") {
    const keys = Object.keys(value).sort((a, b) => Buffer.compare(Buffer.from(a), Buffer.from(b)));
    return `{${keys.map((key) => `${canonical(key)}:${canonical(value[key])}`).join(",")}}`;
  }
  const escaped = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(value).replace(/[^ -~]/g, escaped);
}

/** The id of a format as JSON has it: all ten fields present, and `center` in hexadecimal. */
export function formatId(format) {
  return createHash("sha256").update(canonical(format)).digest("hex").slice(0, 32);
}

/** A band for each symbol, from margins that are larger for the more reliable symbols. */
export function hints(margins) {
  const count = margins.length;
  const ends = [
    ...[8, 16, 24, 32, 48, 64].filter((end) => end < count >> 1),
    ...[count >> 3, count >> 2].filter((end) => end > 64),
    count >> 1,
    count,
  ];
  const bands = Buffer.alloc(count);
  const ranked = [...margins.keys()].sort((a, b) => margins[b] - margins[a]);
  ranked.forEach((symbol, rank) => (bands[symbol] = ends.findIndex((end) => rank < end)));
  return bands;
}
