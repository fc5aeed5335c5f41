import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import test from "node:test";

import { formatId, hints, pack } from "./encoding.js";

const vectors = JSON.parse(readFileSync(new URL("vectors.json", import.meta.url), "utf8"));

test("symbols are packed most significant bit first", () => {
  for (const { symbols, symbol_bits, template } of vectors.packing) {
    assert.equal(pack(symbols, symbol_bits).toString("hex"), template);
  }
});

test("a format's id is a digest of its canonical JSON", () => {
  for (const { format, format_id } of vectors.formats) assert.equal(formatId(format), format_id);
});

test("hints rank the symbols in bands", () => {
  for (const { margins, bands } of vectors.hints) assert.deepEqual([...hints(margins)], bands);
  for (const { symbols, sizes } of vectors.band_sizes) {
    const bands = hints(Array.from({ length: symbols }, (_, index) => -index));
    assert.deepEqual([...bands], sizes.flatMap((size, band) => Array(size).fill(band)));
  }
});
