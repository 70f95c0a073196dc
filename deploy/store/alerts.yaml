# Prometheus alert rules for `meganode store`. Scrape it under a job whose name contains "meganode-store".
groups:
  - name: meganode-store
    rules:
      - alert: MeganodeStoreDown
        expr: up{job=~".*meganode-store.*"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The store at {{ $labels.instance }} does not answer.
          description: It stops when its journal cannot be written. Read the end of its log, and check the disk.

      - alert: MeganodeStoreRestarting
        expr: changes(process_start_time_seconds{job=~".*meganode-store.*"}[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: The store at {{ $labels.instance }} keeps restarting.
          description: A start that may have lost keys makes every client list again. Read its log.

      - alert: MeganodeStoreNoLeader
        expr: etcd_server_has_leader{job=~".*meganode-store.*"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The member at {{ $labels.instance }} knows of no leader.
          description: Check the engine that holds the journal, and this member's connection to it.

      - alert: MeganodeStoreNotReady
        expr: meganode_store_failed_checks{job=~".*meganode-store.*"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The member at {{ $labels.instance }} fails a check of its readiness.
          description: Its /readyz and its log give the cause.

      - alert: MeganodeStoreLeaderChanging
        expr: increase(etcd_server_leader_changes_seen_total{job=~".*meganode-store.*"}[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: The member at {{ $labels.instance }} keeps seeing new leaders.
          description: Each change loses the volatile keys. Look for a slow engine or a starved leader.

      - alert: MeganodeStoreStandbyBehind
        expr: min_over_time(meganode_store_journal_lag_entries[5m]) > 1000
        labels: {severity: warning}
        annotations:
          summary: The standby at {{ $labels.instance }} has stayed behind for five minutes.
          description: It cannot take over until it has caught up. Check its CPU and its link to the engine.

      - alert: MeganodeStoreQuotaNearlyFull
        expr: >-
          etcd_mvcc_db_total_size_in_bytes{job=~".*meganode-store.*"} / etcd_server_quota_backend_bytes > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with $labels.tenant }}Tenant {{ . }} of the{{ else }}The{{ end }} store at {{ $labels.instance }}
            has used {{ $value | humanizePercentage }} of its quota.
          description: Find the kind that grows in meganode_store_kind_live_bytes, or raise the quota.

      - alert: MeganodeStoreQuotaFull
        expr: >-
          etcd_mvcc_db_total_size_in_bytes{job=~".*meganode-store.*"} / etcd_server_quota_backend_bytes > 0.98
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ with $labels.tenant }}Tenant {{ . }} of the{{ else }}The{{ end }} store at {{ $labels.instance }}
            is full, or about to be.
          description: When full it refuses new objects. Heartbeats and deletions still work, so delete objects.

      - alert: MeganodeStoreSlowDisk
        expr: >-
          histogram_quantile(0.99,
            rate(etcd_disk_wal_fsync_duration_seconds_bucket{job=~".*meganode-store.*"}[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One journal sync in 100 at {{ $labels.instance }} takes over {{ $value | humanizeDuration }}.
          description: Every durable write waits for a sync. Give the data directory a disk of its own.

      - alert: MeganodeStoreSnapshotsFailing
        expr: increase(meganode_store_snapshot_failures_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: The store at {{ $labels.instance }} cannot write a snapshot.
          description: The journal grows until one succeeds, and the store stops when the disk is full. Free space.

      - alert: MeganodeStoreSaturated
        expr: rate(process_cpu_seconds_total{job=~".*meganode-store.*"}[5m]) > 0.85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The store at {{ $labels.instance }} is using most of its one core.
          description: Move the busiest kind to a store of its own with --etcd-servers-overrides.

      - alert: MeganodeStoreWatcherBehind
        expr: min_over_time(meganode_store_kind_watcher_lag_events[5m]) > 1000
        labels: {severity: warning}
        annotations:
          summary: >-
            A watcher of {{ $labels.kind }}{{ with $labels.tenant }} in tenant {{ . }}{{ end }}
            has stayed behind at {{ $labels.instance }} for five minutes.
          description: If history runs out, it must list again. Look for a starved kube-apiserver.

      - alert: MeganodeStoreRequestsFailing
        expr: >-
          sum by (job, instance, tenant) (rate(grpc_server_handled_total{job=~".*meganode-store.*", grpc_type="unary",
            grpc_code=~"Unknown|Internal|Unavailable|ResourceExhausted|DeadlineExceeded"}[5m]))
          / sum by (job, instance, tenant) (rate(grpc_server_handled_total{grpc_type="unary"}[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the calls{{ with $labels.tenant }} of tenant {{ . }}{{ end }}
            to {{ $labels.instance }} fail.
          description: grpc_server_handled_total shows which methods, and with which codes.

      - alert: MeganodeStoreTenantsFileInvalid
        expr: meganode_store_tenants_file_valid == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The tenants file of the store at {{ $labels.instance }} has a mistake.
          description: The store goes on with the last good one, but cannot restart. Its log names the place.

      - alert: MeganodeStoreTenantsNearCapacity
        expr: >-
          sum by (job, instance) (etcd_mvcc_db_total_size_in_bytes)
          / on (job, instance) meganode_store_tenants_capacity_bytes > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The tenants at {{ $labels.instance }} together hold {{ $value | humanizePercentage }}
            of --quota-backend-bytes.
          description: Only each tenant's own quota is enforced. Add memory, or move a tenant to another store.
