// Make a gallery from one file of `veildex protect`, and identify the rows of another.
//
//   VEILDEX_SERVER=127.0.0.1:7443 VEILDEX_TOKEN=... node main.js GALLERY THRESHOLD FACES PROBES [RECALL]

import { readFileSync } from "node:fs";

import { Client } from "./client.js";
import { formatId } from "./encoding.js";

function readTemplates(file) {
  const [{ format }, ...lines] = readFileSync(file, "utf8").trim().split("\n").map((line) => JSON.parse(line));
  if (lines.pop()?.rows !== lines.length) throw new Error(`${file} is cut short`);
  const rows = lines.map(({ subject, format_id, template, hints }) => ({
    subject,
    format_id,
    bits: Buffer.from(template, "hex"),
    hints: hints && Buffer.from(hints, "hex"),
  }));
  return { format, rows };
}

const [gallery, threshold, facesFile, probesFile, recall = 1] = process.argv.slice(2);
const client = new Client(process.env.VEILDEX_SERVER, process.env.VEILDEX_TOKEN);
try {
  const [faces, probes] = [facesFile, probesFile].map(readTemplates);
  await client.createGallery(gallery, faces.format, Number(threshold));
  await client.enrol(gallery, formatId(faces.format), faces.rows);
  for (const { subject, ...probe } of probes.rows) {
    const [match] = (await client.identify(gallery, probe, { recall: Number(recall) })).candidates;
    console.log(JSON.stringify({ probe: subject, match: match?.subject ?? null, distance: match?.distance }));
  }
} catch (error) {
  console.error(error.metadata?.get("veildex-error")[0] ?? error.name, error.details ?? error.message);
  process.exitCode = 1;
} finally {
  client.close();
}
