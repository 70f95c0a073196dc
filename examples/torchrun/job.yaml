# Three pods run the script in the ConfigMap `all-reduce`. The parent tells torchrun where the others are.
#
# The nodes of `meganode up --kubelets` have only busybox, so this borrows the machine's C library, and a
# PyTorch installed in /opt/torch. With an image that has PyTorch, leave out the three hostPath volumes.
apiVersion: batch/v1
kind: Job
metadata:
  name: all-reduce
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  template:
    spec:
      restartPolicy: Never
      nodeSelector: {meganode/real: "true"}
      containers:
        - name: torch
          image: localhost/busybox:meganode
          command: [/opt/torch/bin/torchrun, /script/all_reduce.py, "30"]
          volumeMounts:
            - {name: script, mountPath: /script}
            - {name: torch, mountPath: /opt/torch, readOnly: true}
            - {name: lib, mountPath: /lib, readOnly: true}
            - {name: lib64, mountPath: /lib64, readOnly: true}
      volumes:
        - {name: script, configMap: {name: all-reduce}}
        - {name: torch, hostPath: {path: /opt/torch, type: Directory}}
        - {name: lib, hostPath: {path: /lib, type: Directory}}
        - {name: lib64, hostPath: {path: /lib64, type: Directory}}
