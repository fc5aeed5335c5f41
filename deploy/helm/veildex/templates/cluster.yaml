{{- if .Values.cluster.enabled }}
# Gives each member its name. It has no metrics port, or each would be scraped twice.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-members
  labels: {{ include "veildex.selector" . }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # A leader is not ready until the others have reached it.
  ipFamilyPolicy: PreferDualStack
  selector: {{ include "veildex.selector" . }}
  ports:
    - {name: grpc, port: 7443, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}
  labels: {{ include "veildex.selector" . }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ include "veildex.selector" . }}
{{- end }}
