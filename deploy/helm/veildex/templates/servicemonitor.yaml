{{- if .Values.metrics.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson .Values.metrics.labels }}
spec:
  jobLabel: app.kubernetes.io/name # The alerts expect job="veildex".
  selector:
    matchLabels: {{ include "veildex.selector" . }}
  endpoints:
    - port: metrics
      scheme: https
      tlsConfig:
        serverName: {{ .Release.Name }}.{{ .Release.Namespace }}.svc
        ca:
          secret: {name: {{ quote .Values.tls.secret }}, key: ca.crt}
{{- end }}
