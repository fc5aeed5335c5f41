# From the repository's root: docker build -f deploy/Dockerfile -t veildex:0.1.0 .
FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY client client
COPY server server
COPY tools tools
RUN python -m venv /opt/veildex && /opt/veildex/bin/pip install --no-cache-dir '.[cluster]'

FROM python:3.11-slim
COPY --from=build /opt/veildex /opt/veildex
RUN install -d -o 10001 -g 10001 -m 0700 /var/lib/veildex
# The kernels are compiled for the host's CPU at the first start, and kept on the volume.
# [::] serves IPv4 and IPv6, or IPv4 alone on a host without IPv6.
ENV PATH=/opt/veildex/bin:$PATH \
    NUMBA_CACHE_DIR=/var/lib/veildex/kernels \
    OPENBLAS_NUM_THREADS=1 \
    GRPC_VERBOSITY=NONE \
    VEILDEX_DATA=/var/lib/veildex/data \
    VEILDEX_SERVE_LISTEN=[::]:7443 \
    VEILDEX_SERVE_METRICS_LISTEN=[::]:9464 \
    VEILDEX_SERVE_TLS_CERTIFICATE=/etc/veildex/tls/tls.crt \
    VEILDEX_SERVE_TLS_KEY=/etc/veildex/tls/tls.key
USER 10001:10001
VOLUME /var/lib/veildex
EXPOSE 7443 9464
# The certificate need not name 127.0.0.1, and the check sends nothing secret.
HEALTHCHECK --interval=15s --timeout=5s --start-period=180s CMD ["python", "-c", "import http.client as h, ssl; c = h.HTTPSConnection('127.0.0.1', 9464, context=ssl._create_unverified_context()); c.request('GET', '/healthz'); assert c.getresponse().status == 200"]
ENTRYPOINT ["veildex"]
CMD ["serve"]
