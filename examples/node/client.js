// A small veildex client, built from the protos at run time.

import { randomUUID } from "node:crypto";
import path from "node:path";
import { promisify } from "node:util";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const TIMEOUT_MS = 30_000;
const MESSAGE_ROWS = 1000; // Even the widest templates and longest ids then fit in 4 MiB.

const definition = protoLoader.loadSync("veildex/v1/gallery.proto", {
  includeDirs: [path.join(import.meta.dirname, "../../protos")],
  keepCase: true,
  longs: Number,
  defaults: true,
});
const { GalleryService } = grpc.loadPackageDefinition(definition).veildex.v1;

const messageFormat = (format) => ({
  ...format,
  center: Buffer.from(format.center, "hex"),
  parts: format.parts.map(messageFormat),
});

export class Client {
  #stub;
  #metadata = new grpc.Metadata();

  /** Anywhere but on loopback, pass `grpc.credentials.createSsl(...)`. */
  constructor(address, token, credentials) {
    if (!credentials && !/^(127\.0\.0\.1|localhost|\[::1\]):\d+$/.test(address)) {
      throw new Error(`${address} is not a loopback address, and the token would travel in clear`);
    }
    const options = { "grpc.enable_http_proxy": 0 };
    this.#stub = new GalleryService(address, credentials ?? grpc.credentials.createInsecure(), options);
    this.#metadata.set("authorization", `Bearer ${token}`);
  }

  /** Any call that is not a stream, such as `call("GetGallery", { gallery: "staff" })`. */
  call(method, request) {
    const options = { deadline: Date.now() + TIMEOUT_MS };
    return promisify(this.#stub[method]).call(this.#stub, request, this.#metadata, options);
  }

  createGallery(gallery, format, threshold) {
    const request = { gallery, format: messageFormat(format), threshold, request_id: randomUUID() };
    return this.call("CreateGallery", request);
  }

  /** Enrol all the rows, each `{ subject, bits }`, or none. Resolves to their enrolment ids. */
  async enrol(gallery, format_id, rows) {
    const stream = this.#stub.Enrol(this.#metadata);
    stream.write({ gallery, request_id: randomUUID() });
    for (let first = 0; first < rows.length; first += MESSAGE_ROWS) {
      const some = rows.slice(first, first + MESSAGE_ROWS);
      const templates = { format_id, bits: Buffer.concat(some.map((row) => row.bits)) };
      stream.write({ rows: { subjects: some.map((row) => row.subject), templates } });
    }
    stream.end({ total_rows: rows.length }); // Without this count, nothing is enrolled.
    return (await stream.toArray()).flatMap((response) => response.enrolments);
  }

  /** `probe` is `{ format_id, bits, hints }`, and `options` are other fields of `Query`. */
  async identify(gallery, probe, options = {}) {
    const probes = [options.recall < 1 ? probe : { ...probe, hints: undefined }];
    return (await this.call("Identify", { query: { gallery, probes, ...options } })).result;
  }

  close() {
    this.#stub.close();
  }
}
