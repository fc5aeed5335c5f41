apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
  labels: {{ include "gateway.selector" . }}
spec:
  replicas: {{ int .Values.replicas }}
  selector:
    matchLabels: {{ include "gateway.selector" . }}
  template:
    metadata:
      labels: {{ include "gateway.selector" . }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          args:
            - {{ join "," .Values.server.addresses | required "server.addresses must name the server" | printf "--server=%s" | quote }}
            - --tls-ca=/etc/veildex/server/ca.crt
            {{- if .Values.server.mutual }}
            - --client-certificate=/etc/veildex/server/tls.crt
            - --client-key=/etc/veildex/server/tls.key
            {{- end }}
            {{- range .Values.keys.files }}
            - {{ printf "--key=/etc/veildex/keys/%s" . | quote }}
            {{- end }}
            - --listen=[::]:8443
            - --tls-certificate=/etc/veildex/tls/tls.crt
            - --tls-key=/etc/veildex/tls/tls.key
            {{- range $name, $value := .Values.settings }}
            - {{ printf "--%s=%v" (replace "_" "-" $name) $value | quote }}
            {{- end }}
          ports:
            - {name: https, containerPort: 8443}
          # With the setting face_model, a start may have to download it.
          startupProbe:
            httpGet: &health {path: /healthz, port: https, scheme: HTTPS}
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
            - {name: models, mountPath: /var/cache/veildex}
            {{- range list "keys" "tls" "server" }}
            - {name: {{ . }}, mountPath: /etc/veildex/{{ . }}, readOnly: true}
            {{- end }}
      volumes:
        - name: models
          {{- if .Values.modelsClaim }}
          persistentVolumeClaim: {claimName: {{ quote .Values.modelsClaim }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- range $name := list "keys" "tls" "server" }}
        - name: {{ $name }}
          secret:
            secretName: {{ (index $.Values $name).secret | required (printf "%s.secret must name a secret" $name) | quote }}
            defaultMode: 0440
        {{- end }}
