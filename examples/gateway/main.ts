// Enrol one photograph and identify another, with a client generated from the gateway's OpenAPI document.
//
//   npm install
//   curl -o openapi.json http://127.0.0.1:8443/openapi.json
//   npx oazapfts --optimistic openapi.json api.ts
//   VEILDEX_TOKEN=... npx tsx main.ts http://127.0.0.1:8443 staff 007 enrol.jpg probe.jpg
import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";

import * as api from "./api.ts";

const [url, gallery, subject, reference, probe] = process.argv.slice(2);
api.defaults.baseUrl = url;
api.defaults.headers = { Authorization: `Bearer ${process.env.VEILDEX_TOKEN}` };

function face(path: string): api.Face {
  return { photograph: readFileSync(path, "base64") };
}

await api.enrol(gallery, subject, face(reference), { faces: "largest", idempotencyKey: randomUUID() });
const { match } = await api.identify(gallery, face(probe), { faces: "largest" });
console.log(match ? match.subject : "a stranger");
