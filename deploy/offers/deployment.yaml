apiVersion: apps/v1
kind: Deployment
metadata:
  name: meganode-scheduler
  namespace: kube-system
spec:
  template:
    spec:
      containers:
        - name: scheduler
          # These follow the command, which deploy/shards replaces.
          args:
            - --offers-address=$(POD_IP):10262
            - --offers-cert-file=/etc/meganode-offers/tls.crt
            - --offers-key-file=/etc/meganode-offers/tls.key
            - --offers-ca-file=/etc/meganode-offers/ca.crt
          ports:
            - name: offers
              containerPort: 10262
          volumeMounts:
            - {name: offers-tls, mountPath: /etc/meganode-offers, readOnly: true}
      volumes:
        - name: offers-tls
          secret: {secretName: meganode-offers-tls}
