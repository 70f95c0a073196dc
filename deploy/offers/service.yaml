# It covers every replica. A parent that reaches one that does not lead dials again.
apiVersion: v1
kind: Service
metadata:
  name: meganode-offers
  namespace: kube-system
spec:
  selector:
    app.kubernetes.io/name: meganode-scheduler
  ports:
    - {name: offers, port: 10262, targetPort: offers}
