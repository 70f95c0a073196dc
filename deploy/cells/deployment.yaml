# `meganode cells serve`. A parent has no nodes, so this runs in another cluster, such as the one that hosts
# the parent's control plane. docs/operating/cells.md says how to make the Secret with the parent's kubeconfig.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: meganode-cells
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: meganode-cells
  template:
    metadata:
      labels:
        app.kubernetes.io/name: meganode-cells
    spec:
      # It needs nothing of the cluster that it runs in.
      automountServiceAccountToken: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: meganode-cells
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: cells
          # No image is published. Build one from deploy/Dockerfile, and name it in kustomization.yaml.
          image: meganode
          command: [meganode, cells, serve, --kubeconfig=/parent/kubeconfig, "--metrics-address=$(POD_IP):10261"]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          volumeMounts:
            - {name: parent, mountPath: /parent, readOnly: true}
            - {name: tmp, mountPath: /tmp}
          ports:
            - name: metrics
              containerPort: 10261
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 100m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
      volumes:
        - name: parent
          secret:
            secretName: meganode-cells-parent
        # Python's TLS reads keys only from files, so the cells' are written here for a moment.
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
