apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{ include "veildex.selector" . }}
spec:
  ipFamilyPolicy: PreferDualStack
  selector: {{ include "veildex.selector" . }}
  ports:
    - {name: grpc, port: 7443, targetPort: grpc}
    - {name: metrics, port: 9464, targetPort: metrics}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}
spec:
  podSelector:
    matchLabels: {{ include "veildex.selector" . }}
  ingress:
    - ports: [{port: grpc}]
    - ports: [{port: metrics}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote .Values.metrics.namespace }}}
