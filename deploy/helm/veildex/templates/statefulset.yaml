apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
  labels: {{ include "veildex.selector" . }}
spec:
  replicas: 1 # One process owns a data folder, and there is no replication.
  serviceName: {{ .Release.Name }}
  selector:
    matchLabels: {{ include "veildex.selector" . }}
  template:
    metadata:
      labels: {{ include "veildex.selector" . }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 300 # It erases what has been deleted before it exits.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: veildex
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          args:
            - serve
            {{- if .Values.tls.mutual }}
            - --tls-client-ca=/etc/veildex/tls/ca.crt
            {{- end }}
            {{- range $name, $value := .Values.settings }}
            - {{ printf "--%s=%v" (replace "_" "-" $name) $value | quote }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 7443}
            - {name: metrics, containerPort: 9464}
          # Kubernetes' own gRPC probe has no TLS. The first start compiles the kernels.
          startupProbe:
            httpGet: &health {path: /healthz, port: metrics, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe: {httpGet: *health, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: *health, timeoutSeconds: 5, failureThreshold: 6}
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/veildex}
            - {name: tls, mountPath: /etc/veildex/tls, readOnly: true}
      volumes:
        - name: tls
          secret:
            secretName: {{ required "tls.secret must name a TLS secret" .Values.tls.secret | quote }}
            defaultMode: 0440
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.storage.size }}}
