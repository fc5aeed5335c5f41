apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
  labels: {{ include "veildex.selector" . }}
spec:
  {{- if .Values.cluster.enabled }}
  replicas: {{ int .Values.cluster.members }}
  serviceName: {{ .Release.Name }}-members
  podManagementPolicy: Parallel # After a full stop, any member may be the one with the last write.
  {{- else }}
  replicas: 1 # One process owns a data folder, and there is no replication.
  serviceName: {{ .Release.Name }}
  {{- end }}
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
      {{- if and .Values.cluster.enabled .Values.cluster.topologyKey }}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: {{ quote .Values.cluster.topologyKey }}
              labelSelector:
                matchLabels: {{ include "veildex.selector" . }}
      {{- end }}
      containers:
        - name: veildex
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          args:
            - serve
            {{- if .Values.tls.mutual }}
            - --tls-client-ca=/etc/veildex/tls/ca.crt
            {{- end }}
            {{- if .Values.cluster.enabled }}
            {{- include "veildex.memberArgs" . | nindent 12 }}
            {{- end }}
            {{- range $name, $value := .Values.settings }}
            - {{ printf "--%s=%v" (replace "_" "-" $name) $value | quote }}
            {{- end }}
          {{- if .Values.cluster.enabled }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          {{- end }}
          ports:
            - {name: grpc, containerPort: 7443}
            - {name: metrics, containerPort: 9464}
          # Kubernetes' own gRPC probe has no TLS. The first start compiles the kernels.
          startupProbe:
            httpGet: &health {path: /healthz, port: metrics, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 300
          {{- if .Values.cluster.enabled }}
          # Ready while it may serve reads. A member that waits for etcd or catches up is alive all the same.
          readinessProbe:
            httpGet: {path: /readyz, port: metrics, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          {{- else }}
          readinessProbe: {httpGet: *health, periodSeconds: 5, timeoutSeconds: 5}
          {{- end }}
          livenessProbe: {httpGet: *health, timeoutSeconds: 5, failureThreshold: 6}
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/veildex}
            - {name: tls, mountPath: /etc/veildex/tls, readOnly: true}
            {{- if .Values.cluster.enabled }}
            - {name: cluster, mountPath: /etc/veildex/cluster, readOnly: true}
            - {name: etcd, mountPath: /etc/veildex/etcd, readOnly: true}
            {{- end }}
      volumes:
        - name: tls
          secret:
            secretName: {{ required "tls.secret must name a TLS secret" .Values.tls.secret | quote }}
            defaultMode: 0440
        {{- if .Values.cluster.enabled }}
        - name: cluster
          secret:
            secretName: {{ required "cluster.secret must name a secret" .Values.cluster.secret | quote }}
            defaultMode: 0440
        - name: etcd
          secret:
            secretName: {{ required "cluster.etcd.secret must name a secret" .Values.cluster.etcd.secret | quote }}
            defaultMode: 0440
        {{- end }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.storage.size }}}
